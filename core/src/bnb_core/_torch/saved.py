"""What a node of autograd has saved for its backward."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def keep_elsewhere(node: Any, place: int, fetch: Callable[[], Tensor]) -> None:
    """Have a custom function's node let go of `saved_tensors[place]`, and call `fetch` whenever it needs that."""
    node._raw_saved_tensors[place].register_hooks(lambda tensor: None, lambda packed: fetch())
