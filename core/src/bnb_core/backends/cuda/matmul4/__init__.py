"""The 4-bit product on an NVIDIA GPU."""
