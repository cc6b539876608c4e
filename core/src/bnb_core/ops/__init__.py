"""Operators: each checks its arguments, then hands them to the device's backend.

Importing this package registers them as `torch.ops.bnb_core.*`.
"""

from .._released.paths import keep_old_names
from . import blockwise as blockwise
from . import four_bit as four_bit
from . import gather as gather
from . import int8 as int8
from . import lora as lora
from . import matmul4 as matmul4
from . import matmul8 as matmul8
from . import optim as optim

keep_old_names(__name__)
