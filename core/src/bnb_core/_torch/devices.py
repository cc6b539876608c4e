"""GPUs of any maker. Only later releases of torch have `torch.accelerator`."""

import ctypes

import torch
from torch import Tensor


def default_kind() -> str:
    """The type of device to use when the user names none. ROCm calls its devices "cuda" too."""
    return "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """A vector over memory that it does not own. Nothing checks that the address is on `device`."""
    # Intel's addresses have the highest bit set, and this function takes a signed number.
    storage = torch._C._construct_storage_from_data_pointer(ctypes.c_int64(address).value, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
