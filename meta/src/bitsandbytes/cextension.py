"""What bitsandbytes says of its native library."""

import torch

from . import _lib

lib = _lib
HIP_ENVIRONMENT = torch.version.hip is not None


def __getattr__(name: str) -> str:
    """These two are found when asked for, since looking for a GPU at import would make forking unsafe."""
    if name == "BNB_BACKEND":
        if torch.cuda.is_available():
            return "ROCm" if HIP_ENVIRONMENT else "CUDA"
        return "XPU" if torch.xpu.is_available() else "CPU"
    if name == "ROCM_GPU_ARCH":
        if HIP_ENVIRONMENT and torch.cuda.is_available():
            return str(torch.cuda.get_device_properties(0).gcnArchName).partition(":")[0]
        return "unknown"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
