"""Raw addresses on an NVIDIA GPU: whose they are, and launches that take them without making tensors.

A launch here takes addresses that are multiples of `ALIGNMENT`, and then a stream. It does nothing and returns None
unless `Addresses.admit` has seen them all and its GPU is the current one. Otherwise it returns a function that records
it for replay.
"""

import functools
from collections.abc import Callable
from ctypes import addressof, c_int, c_uint64, c_void_p
from types import SimpleNamespace

import torch
from torch import Tensor

from ..._torch.private import current_device, current_stream
from ...plugins.cuda import driver
from ...plugins.cuda.table.codec import DEQUANTIZE_THREADS, SCALES
from ...plugins.cuda.table.matmul4 import HOPPER, WEIGHT
from .backend import CudaBackend
from .codec import CODEBOOKS, dequantize_grid, pack_bias
from .matmul4.launch import Form
from .runtime.gpu import TYPE_NAMES
from .runtime.launcher import Replay as Replay

Record = Callable[[], Replay | None]
Launch = Callable[..., Record | None]
ALIGNMENT = 16
_MOST_ADDRESSES = 1 << 16

# CUpointer_attribute and CUmemorytype
_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9
_DEVICE_MEMORY = 2
_ATTRIBUTES = (c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)
_pack_scales = SCALES.packer("absmax", "codes", "codebook", "offset_pointer", "block_shift", "group_shift")


def gpu_of(address: int) -> int | None:
    """The index of the GPU whose memory holds an address. CUDA must have been initialised."""
    kind, index = c_int(), c_int()
    results = (c_void_p * 2)(addressof(kind), addressof(index))
    driver.call("cuPointerGetAttributes", 2, _ATTRIBUTES, results, c_uint64(address))
    return index.value if kind.value == _DEVICE_MEMORY else None


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


class Addresses:
    """Binds one backend's launches. Asking the driver about an address takes as long as a launch, so it asks once."""

    def __init__(self, backend: CudaBackend) -> None:
        self._gpu, self._known = backend.gpu, set[int]()
        # Hopper's kernels would need a tensor map for each new address. And the scales are usually the result of the
        # kernel just before, so a product must not start until that has ended.
        self._matmul4 = backend.limited(without=[HOPPER], dependent_launch=False).matmul4

    def admit(self, addresses: tuple[int, ...]) -> bool:
        """Whether the launches will take all of these."""
        if len(self._known) > _MOST_ADDRESSES:
            self._known.clear()
        for address in set(addresses) - self._known:
            if address % ALIGNMENT or not address or gpu_of(address) != self._gpu.index:
                return False
            self._known.add(address)
        return True

    def dequantize_8bit(self, dtype: torch.dtype, blocksize: int, count: int) -> Launch:
        kernel = self._gpu.kernel(f"dequantize_8bit_{TYPE_NAMES[dtype]}")
        known, index, grid, shift = self._known, self._gpu.index, dequantize_grid(count), blocksize.bit_length() - 1
        fixed = {"n": count, "block_shift": shift}
        run = kernel.bind_open(DEQUANTIZE_THREADS, **fixed, codebook=..., codes=..., absmax=..., out=...)
        record = kernel.recorder("codebook", "codes", "absmax", "out")

        def launch(codebook: int, codes: int, absmax: int, out: int, stream: int) -> Record | None:
            if codebook in known and codes in known and absmax in known and out in known and current_device() == index:
                run(grid, stream, codebook, codes, absmax, out)
                return record
            return None

        return launch

    def dequantize_nf4(self, dtype: torch.dtype, blocksize: int, count: int) -> Launch:
        kernel, fixed = self._gpu.kernel(f"dequantize_4bit_{TYPE_NAMES[dtype]}"), CODEBOOKS["nf4"]
        run = kernel.bind_open(DEQUANTIZE_THREADS, n=count, first=0, codebook=fixed, packed=..., scales=..., out=...)
        known, index, grid, shift = self._known, self._gpu.index, dequantize_grid(count), blocksize.bit_length() - 1
        record = kernel.recorder("packed", "scales", "out")

        def launch(packed: int, absmax: int, out: int, stream: int) -> Record | None:
            if packed in known and absmax in known and out in known and current_device() == index:
                run(grid, stream, packed, _pack_scales(absmax, 0, 0, 0, shift, 0), out)
                return record
            return None

        return launch

    def multiply(self, dtype: torch.dtype, blocksize: int, n: int, k: int) -> Launch:
        """This one also needs the stream to be torch's current one."""
        granule = 64 if (k | blocksize) % 64 == 0 else 32 if k % 32 == 0 else 0
        form = Form(dtype, 1, n, k, granule, "nf4", True)
        bound = self._matmul4.launch_for(form, torch.Size((1, k)))
        run, add, known, index = bound.multiply, bound.add, self._known, self._gpu.index
        assert run is not None, "a weight with a codebook always has a kernel"
        kernel = self._gpu.kernel(self._matmul4.choose(form, 1, True).kernel)
        # Partial sums are allocated anew for each product, so one that has them cannot be replayed.
        record: Record = (lambda: None) if add else kernel.recorder("x", "packed", "weight", "starts", "out")

        @functools.lru_cache(1024)
        def fields(absmax: int, codebook: int) -> bytes:
            scales = _pack_scales(absmax, 0, 0, 0, blocksize.bit_length() - 1, 0)
            return WEIGHT.pack(scales=scales, bias=pack_bias(None), custom_codebook=codebook)

        def launch(x: int, packed: int, absmax: int, codebook: int, out: int, stream: int) -> Record | None:
            if not (x in known and packed in known and absmax in known and codebook in known and out in known):
                return None
            if current_device() != index or current_stream(index) != stream:
                return None
            if add is None:
                run(x, packed, fields(absmax, codebook), 0, out)
            else:
                sums, weight = (
                    torch.empty(bound.partial_sums, dtype=torch.float32, device=index),
                    fields(absmax, codebook),
                )
                run(x, packed, weight, 0, sums.data_ptr())
                add(sums.data_ptr(), weight, out)
            return record

        return launch
