"""Quantized layers and their weights."""

from .int8_params import Int8Params as Int8Params
from .linear4 import Linear4bit as Linear4bit
from .linear4 import LinearFP4 as LinearFP4
from .linear4 import LinearNF4 as LinearNF4
from .linear8 import Linear8bitLt as Linear8bitLt
from .linear8 import maybe_rearrange_weight as maybe_rearrange_weight
from .module4 import fix_4bit_weight_quant_state_from_module as fix_4bit_weight_quant_state_from_module
from .params4 import Params4bit as Params4bit
