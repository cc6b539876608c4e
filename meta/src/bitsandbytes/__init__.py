"""The API of bitsandbytes on bnb-core, an independent implementation."""

import bnb_core
from bnb_core.functional import MatmulLtState as MatmulLtState
from bnb_core.functional import matmul as matmul
from bnb_core.functional import matmul_4bit as matmul_4bit

from . import _operators as _operators
from . import autograd as autograd
from . import cextension as cextension
from . import functional as functional
from . import nn as nn
from . import optim as optim
from . import utils as utils
from ._version import version_for
from .nn import modules as modules
from .optim import adam as adam  # type: ignore[attr-defined]

__version__ = version_for(bnb_core.__version__)

# transformers and accelerate read these. Devices without kernels run the core's reference path.
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda", "hpu", "mps", "npu", "xpu"}
