"""Quantization and products as functions of tensors."""

from ..codebooks import create_dynamic_map as create_dynamic_map
from ..codebooks import create_fp8_map as create_fp8_map
from ..codebooks import create_linear_map as create_linear_map
from ..codebooks import create_normal_map as create_normal_map
from ..codebooks import get_4bit_type as get_4bit_type
from .blockwise import dequantize_blockwise as dequantize_blockwise
from .blockwise import quantize_blockwise as quantize_blockwise
from .four_bit import dequantize_4bit as dequantize_4bit
from .four_bit import dequantize_fp4 as dequantize_fp4
from .four_bit import dequantize_nf4 as dequantize_nf4
from .four_bit import quantize_4bit as quantize_4bit
from .four_bit import quantize_fp4 as quantize_fp4
from .four_bit import quantize_nf4 as quantize_nf4
from .int8 import int8_double_quant as int8_double_quant
from .int8 import int8_linear_matmul as int8_linear_matmul
from .int8 import int8_mm_dequant as int8_mm_dequant
from .int8 import int8_vectorwise_dequant as int8_vectorwise_dequant
from .int8 import int8_vectorwise_quant as int8_vectorwise_quant
from .int8_matmul import MatMul8bitLt as MatMul8bitLt
from .int8_matmul import matmul as matmul
from .int8_state import MatmulLtState as MatmulLtState
from .matmul4 import MatMul4Bit as MatMul4Bit
from .matmul4 import gemv_4bit as gemv_4bit
from .matmul4 import matmul_4bit as matmul_4bit
from .quant_state import QuantState as QuantState
