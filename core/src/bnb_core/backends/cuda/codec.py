"""Launches the kernels that quantize and dequantize blocks."""

import functools
import math
import struct

import torch
from torch import Tensor, float32, uint8

from ...formats.four_bit_types import FOUR_BIT_TYPES, FourBitType
from ...formats.scale_search import candidates
from ...formats.scales import NAN_CODE, Nested, Scales
from ...formats.sizes import ceil_div
from ...formats.weight4 import Weight4
from ...plugins.cuda.table.codec import BIAS, DEQUANTIZE_THREADS, GROUPS_PER_THREAD, QUANTIZE_THREADS, SCALES
from ...plugins.cuda.table.scale_search import CTAS_PER_MULTIPROCESSOR
from .runtime.gpu import TYPE_NAMES, Gpu
from .runtime.launcher import Argument, Grid, allocator

_QUANTIZE_SPAN = QUANTIZE_THREADS * GROUPS_PER_THREAD * 8
_DEQUANTIZE_SPAN = DEQUANTIZE_THREADS * GROUPS_PER_THREAD * 8


def _search_arguments(kind: FourBitType) -> dict[str, Argument]:
    thresholds = (*kind.thresholds, *[math.inf] * (16 - len(kind.thresholds)))
    codes = (*kind.codes, *[0] * (16 - len(kind.codes)))
    return {
        "thresholds": struct.pack("16f", *thresholds),
        "codes": struct.pack("16I", *codes),
        "sign_magnitude": kind.sign_magnitude,
    }


# These travel as kernel arguments, so nothing is copied to the device and a graph can capture the launch.
CODEBOOKS = {name: struct.pack("16f", *kind.values) for name, kind in FOUR_BIT_TYPES.items()}
_SEARCHES = {name: _search_arguments(kind) for name, kind in FOUR_BIT_TYPES.items()}
_pack_scales = SCALES.packer("absmax", "codes", "codebook", "offset_pointer", "block_shift", "group_shift")
_pack_bias = BIAS.packer("values", "is_f32", "is_f16")


def pack_scales(scales: Scales) -> bytes:
    blocksize, absmax, codes, codebook, offset, group = scales
    block_shift = blocksize.bit_length() - 1
    if codes is None or codebook is None or offset is None:
        return _pack_scales(absmax.data_ptr(), 0, 0, 0, block_shift, 0)
    return _pack_scales(
        absmax.data_ptr(), codes.data_ptr(), codebook.data_ptr(), offset.data_ptr(), block_shift, group.bit_length() - 1
    )


def pack_bias(bias: Tensor | None) -> bytes:
    if bias is None:
        return _pack_bias(0, False, False)
    return _pack_bias(bias.data_ptr(), bias.dtype is torch.float32, bias.dtype is torch.float16)


def _quantize(gpu: Gpu, kernel: str, x: Tensor, blocksize: int, most_ctas: int, more: dict[str, Argument]) -> Tensor:
    """Returns each block's absmax. `more` has the arguments that are particular to the kernel."""
    n, block_shift = x.numel(), blocksize.bit_length() - 1
    absmax = allocator(gpu.index, float32, ceil_div(n, blocksize))(x)
    if n:
        more["x"], more["absmax"], more["n"], more["block_shift"] = x.data_ptr(), absmax.data_ptr(), n, block_shift
        gpu.kernel(kernel).launch((min(ceil_div(n, _QUANTIZE_SPAN), most_ctas), 1, 1), QUANTIZE_THREADS, 0, more)
    return absmax


def quantize_4bit(gpu: Gpu, x: Tensor, blocksize: int, quant_type: str) -> tuple[Tensor, Tensor]:
    packed = allocator(gpu.index, uint8, (x.numel() + 1) // 2)(x)
    kernel, more = f"quantize_4bit_{TYPE_NAMES[x.dtype]}", {**_SEARCHES[quant_type], "packed": packed.data_ptr()}
    return packed, _quantize(gpu, kernel, x, blocksize, 32 * gpu.multiprocessors, more)


def search_4bit(gpu: Gpu, x: Tensor, blocksize: int, quant_type: str) -> tuple[Tensor, Tensor]:
    packed, (ratios, inverses, _) = allocator(gpu.index, uint8, (x.numel() + 1) // 2)(x), candidates(quant_type)
    more = {
        **_SEARCHES[quant_type],
        "packed": packed.data_ptr(),
        "errors": _errors(quant_type, x.device).data_ptr(),
        "ratios": ratios.tobytes(),
        "inverses": inverses.tobytes(),
    }
    kernel = f"search_4bit_{TYPE_NAMES[x.dtype]}"
    return packed, _quantize(gpu, kernel, x, blocksize, CTAS_PER_MULTIPROCESSOR * gpu.multiprocessors, more)


@functools.cache
def _errors(quant_type: str, device: torch.device) -> Tensor:
    """Too large for a kernel's arguments, so the first search on a device cannot be captured in a graph."""
    return torch.tensor(candidates(quant_type).errors.view("int16"), device=device)


def _quantize_by_codebook(
    gpu: Gpu, kernel: str, x: Tensor, codebook: Tensor, blocksize: int, more: dict[str, Argument]
) -> tuple[Tensor, Tensor]:
    codes = allocator(gpu.index, uint8, *x.shape)(x)
    more["codes"], more["codebook"] = codes.data_ptr(), codebook.data_ptr()
    # Each CTA first builds a search table, so there are only as many as fit at once.
    return codes, _quantize(gpu, kernel, x, blocksize, 2 * gpu.multiprocessors, more)


def quantize_8bit(gpu: Gpu, x: Tensor, book: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    return _quantize_by_codebook(gpu, f"quantize_8bit_{TYPE_NAMES[x.dtype]}", x, book, blocksize, {})


def quantize_scales(gpu: Gpu, scales: Tensor, book: Tensor, group: int) -> Nested:
    """Needs at least one scale."""
    mean, offset = scales.mean(), allocator(gpu.index, float32)(scales)
    own = allocator(gpu.index, float32, *book.shape)(book)
    more: dict[str, Argument] = {"mean": mean.data_ptr(), "nan_code": NAN_CODE}
    more["offset_out"], more["codebook_out"] = offset.data_ptr(), own.data_ptr()
    return Nested(*_quantize_by_codebook(gpu, "quantize_scales", scales, book, group, more), own, offset)


def dequantize_grid(n: int) -> Grid:
    return ceil_div(n, _DEQUANTIZE_SPAN), 1, 1


def dequantize_4bit(gpu: Gpu, weight: Weight4, out: Tensor, first: int = 0) -> None:
    """Fill `out` with the elements from `first` on, which is a multiple of 8. It takes no explicit codebook."""
    if n := out.numel():
        arguments: dict[str, Argument] = {
            "packed": weight.packed.data_ptr(),
            "out": out.data_ptr(),
            "first": first,
            "n": n,
            "scales": pack_scales(weight.scales),
            "codebook": CODEBOOKS[weight.quant_type],
        }
        kernel = gpu.kernel(f"dequantize_4bit_{TYPE_NAMES[out.dtype]}")
        kernel.launch(dequantize_grid(n), DEQUANTIZE_THREADS, 0, arguments)


def dequantize_8bit(gpu: Gpu, codes: Tensor, scales: Scales, book: Tensor, out: Tensor) -> None:
    if n := out.numel():
        absmax = scales.absmax if scales.codes is None else scales.plain()
        arguments: dict[str, Argument] = {
            "codes": codes.data_ptr(),
            "out": out.data_ptr(),
            "n": n,
            "absmax": absmax.data_ptr(),
            "block_shift": scales.blocksize.bit_length() - 1,
            "codebook": book.data_ptr(),
        }
        kernel = gpu.kernel(f"dequantize_8bit_{TYPE_NAMES[out.dtype]}")
        kernel.launch(dequantize_grid(n), DEQUANTIZE_THREADS, 0, arguments)
