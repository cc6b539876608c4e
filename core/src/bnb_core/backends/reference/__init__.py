"""Every operation in plain PyTorch: the path for devices without kernels, and what kernels are tested against."""
