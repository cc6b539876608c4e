"""Registers the core's operators a second time, as `torch.ops.bitsandbytes.*`."""

import torch

from bnb_core.ops.library import OPERATORS

# The core has more than bitsandbytes does.
_NAMES = {
    "quantize_4bit", "dequantize_4bit", "gemv_4bit", "gemm_4bit",
    "quantize_blockwise", "dequantize_blockwise",
    "int8_vectorwise_quant", "int8_vectorwise_dequant", "int8_double_quant",
    "int8_linear_matmul", "int8_mm_dequant", "int8_scaled_mm", "int8_mixed_scaled_mm",
    "optimizer_update_32bit", "optimizer_update_8bit_blockwise",
}  # fmt: skip

_library = torch.library.Library("bitsandbytes", "DEF")
for _operator in OPERATORS:
    if _operator.schema.partition("(")[0].removesuffix(".out") in _NAMES:
        _operator.register(_library)
