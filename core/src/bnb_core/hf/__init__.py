"""Quantized models in transformers, peft and diffusers. Importing this registers `QuantizationConfig`."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .config import QuantizationConfig as QuantizationConfig
    from .loading import from_pretrained as from_pretrained
    from .lora import get_peft_model as get_peft_model
    from .lora import load_peft_model as load_peft_model
    from .merging import merge as merge

# Each public name, its module, and the library that it needs. A user of diffusers may have neither.
_LAZY = {
    "QuantizationConfig": ("config", "transformers"),
    "from_pretrained": ("loading", "safetensors"),
    "get_peft_model": ("lora", "peft"),
    "load_peft_model": ("lora", "peft"),
    "merge": ("merging", "peft"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, library = _LAZY[name]
    if not find_spec(library):
        raise ImportError(f"bnb_core.hf.{name} needs {library}. Run: pip install {library}")
    return getattr(importlib.import_module(f".{module}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


if find_spec("transformers"):
    importlib.import_module(".quantizer", __name__)
