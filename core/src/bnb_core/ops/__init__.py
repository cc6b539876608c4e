"""Operators: each checks its arguments, then runs a kernel or the reference.

Importing this package registers them as `torch.ops.bnb_core.*`.
"""

from . import blockwise as blockwise
from . import four_bit as four_bit
from . import gather as gather
from . import grouped as grouped
from . import int8 as int8
from . import matmul4 as matmul4
from . import optim as optim
