"""What an int8 product remembers between calls."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops.int8 import OutlierList


class _Columns:
    """Outlier columns, which kernels leave on the GPU until somebody asks."""

    def __get__(self, state: object, owner: type) -> Tensor | None:
        stored: Tensor | OutlierList | None = None if state is None else vars(state).get("idx")
        return stored.columns() if isinstance(stored, OutlierList) else stored

    def __set__(self, state: object, columns: Tensor | OutlierList | None) -> None:
        if not is_compiling():  # compiled calls record none, and torch 2.8 cannot trace `vars`
            vars(state)["idx"] = columns


def _same(left: Any, right: Any) -> bool:
    if not isinstance(left, Tensor) or not isinstance(right, Tensor):
        return not isinstance(left, Tensor) and not isinstance(right, Tensor) and bool(left == right)
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    return left.is_meta or torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)


@dataclasses.dataclass(eq=False)
class MatmulLtState:
    """The settings of `matmul`, and the quantized weight that it used last.

    `CB` holds the weight's codes and `SCB` their scales. `idx` lists the outlier columns of the last
    eager call; reading it waits for the GPU. With `has_fp16_weights`, a floating-point weight is
    quantized anew in every call. The other attributes exist for code written against bitsandbytes,
    and have no effect.
    """

    force_no_igemmlt: bool = False
    CB: Tensor | None = None
    SB: Any = None
    SCB: Tensor | None = None
    SBt: Any = None
    CBt: Tensor | None = None
    subB: Tensor | None = None
    outlier_pool: Any = None
    idx: _Columns = _Columns()

    threshold = 0.0
    has_fp16_weights = True
    is_training = True
    has_accumulated_gradients = False
    use_pool = False

    def reset_grads(self) -> None:
        """Forget the quantized weight, so that the next call takes it from its argument."""
        self.CB = self.SB = self.SCB = self.SBt = self.CBt = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MatmulLtState):
            return NotImplemented
        names = "threshold", "has_fp16_weights", *(field.name for field in dataclasses.fields(self))
        return all(_same(getattr(self, name), getattr(other, name)) for name in names)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "idx": self.idx}

    def __getattr__(self, name: str) -> None:
        if name not in ("CxB", "CxBt", "formatB", "_tile_indices"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        warnings.warn(f"MatmulLtState.{name} is deprecated and always None", FutureWarning, stacklevel=2)
