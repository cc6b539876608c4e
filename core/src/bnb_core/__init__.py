"""k-bit quantization for PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING

from . import plugins as plugins
from ._released.paths import OldPaths, old_name
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from . import backends as backends
    from . import functional as functional
    from . import nn as nn
    from . import ops as ops
    from . import optim as optim
    from .formats.weight4 import Weight4 as Weight4
    from .functional import MatmulLtState as MatmulLtState
    from .functional import matmul as matmul
    from .functional import matmul_4bit as matmul_4bit
    from .models.conversion import quantize as quantize
    from .models.dequantization import dequantize as dequantize
    from .models.evaluation import evaluate as evaluate
    from .models.explain import explain as explain
    from .models.optimize import optimize as optimize
    from .models.sharding import shard as shard

# Whatever needs torch loads on first use, so that `plugins` and the doctor work where torch is broken.
# Each public name, and the module that it is or comes from:
_LAZY = {
    "Weight4": "formats.weight4",
    "MatmulLtState": "functional",
    "backends": "backends",
    "dequantize": "models.dequantization",
    "evaluate": "models.evaluation",
    "explain": "models.explain",
    "functional": "functional",
    "matmul": "functional",
    "matmul_4bit": "functional",
    "nn": "nn",
    "ops": "ops",
    "optim": "optim",
    "optimize": "models.optimize",
    "quantize": "models.conversion",
    "shard": "models.sharding",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        return old_name(__name__, name)
    module = importlib.import_module(f".{_LAZY[name]}", __name__)
    value = globals()[name] = module if _LAZY[name] == name else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


sys.meta_path.append(OldPaths())
plugins.discover()
if sys.modules.get("torch"):
    importlib.import_module(".ops", __name__)  # registers torch.ops.bnb_core
