"""Quantized layers and their weights."""

from .embedding import Embedding as Embedding
from .embedding import StableEmbedding as StableEmbedding
from .embedding4 import Embedding4bit as Embedding4bit
from .embedding4 import EmbeddingFP4 as EmbeddingFP4
from .embedding4 import EmbeddingNF4 as EmbeddingNF4
from .embedding8 import Embedding8bit as Embedding8bit
from .experts4 import Experts4bit as Experts4bit
from .experts4 import GroupedLinear4bit as GroupedLinear4bit
from .int8_params import Int8Params as Int8Params
from .linear4 import Linear4bit as Linear4bit
from .linear4 import LinearFP4 as LinearFP4
from .linear4 import LinearNF4 as LinearNF4
from .linear8 import Linear8bitLt as Linear8bitLt
from .module4 import fix_4bit_weight_quant_state_from_module as fix_4bit_weight_quant_state_from_module
from .params4 import Params4bit as Params4bit
from .saved8 import maybe_rearrange_weight as maybe_rearrange_weight
