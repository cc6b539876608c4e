"""Each weight keeps the products that it has been checked for, since checking and binding outlast a small product.

Clients rebuild, copy and pickle the objects that hold a weight, so its products hang on the tensor of its scales, and
go when that does. There is one for each use, such as a direction, and it serves every number of rows.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

# It is as distinct as `id`, which is ten times slower in a process with an audit hook.
_identity = object.__hash__
# An attribute would be pickled with the tensor, and torch's own weak dictionary takes a microsecond.
_attached: dict[int, tuple[object, dict[Hashable, tuple[object, Any]]]] = {}


def recall(scales: Tensor, use: Hashable, operands: Sequence[Tensor | None], settings: object) -> tuple[Any, object]:
    """What was prepared under the same facts, or None, and those facts.

    They are everything that the checks and a prepared product depend on. Clients edit all of it in place.
    """
    facts = settings, [t if t is None else (t.data_ptr(), t.numel(), t.dtype, t.is_contiguous()) for t in operands]
    try:
        known, product = _attached[_identity(scales)][1][use]
    except KeyError:
        return None, facts
    return product if known == facts else None, facts


def remember(scales: Tensor, use: Hashable, facts: object, product: object) -> None:
    key, forget = _identity(scales), _attached.pop
    if key not in _attached:
        _attached[key] = weakref.ref(scales, lambda _: forget(key, None)), {}
    _attached[key][1][use] = facts, product
