"""What is kept from one optimizer step to the next, so that its tensors need not be checked again."""

from collections.abc import Sequence
from itertools import repeat
from operator import is_

from torch import Tensor

from .._torch.forms import same_forms_as
from ..backends.reference.optim import Step
from ..formats.optimizer_step import BOOK_KEYS, Addresses, Batch
from .checks import check_memory

# It is as distinct as `id`, which is ten times slower in a process with an audit hook.
identity = object.__hash__


class Plan:
    """A backend's step, and the forms of the batch that was checked for it. It holds no tensor.

    With many small parameters `locate` is most of a step's time, so its loops are `map`s.
    """

    def __init__(self, step: Step, key: object, batch: Batch) -> None:
        self.step, self.key, self.size = step, key, len(batch.params)
        columns = {"param": batch.params, "grad": batch.grads, **batch.state}
        self._same_forms = {name: same_forms_as(_once_each(name, column)) for name, column in columns.items()}
        self._seen: dict[str, tuple[list[int], list[int]]] = {}

    def locate(self, batch: Batch, just_checked: bool = False) -> Addresses:
        """Where the tensors lie now. Empty if one has another form, so that the batch needs a new plan."""
        addresses = {}
        for name, title, column in (("param", "A parameter", batch.params), ("grad", "A gradient", batch.grads)):
            if not (just_checked or self._same_forms[name](column)):
                return {}
            addresses[name] = _with_memory(title, column, list(map(Tensor.data_ptr, column)))
        for name, column in batch.state.items():
            tensors = column[:1] if name in BOOK_KEYS and all(map(is_, column, repeat(column[0]))) else column
            found = list(map(Tensor.data_ptr, tensors)), list(map(identity, tensors))
            # The same object at the same address is the buffer that was checked.
            if found != self._seen.get(name):
                if not (just_checked or self._same_forms[name](_once_each(name, tensors, found[1]))):
                    return {}
                self._seen[name] = _with_memory(name, tensors, found[0]), found[1]
            addresses[name] = self._seen[name][0] if tensors is column else found[0] * len(column)
        return addresses


def _with_memory(name: str, tensors: Sequence[Tensor], addresses: list[int]) -> list[int]:
    for tensor in () if all(addresses) else tensors:
        check_memory(name, tensor)
    return addresses


def _once_each(name: str, tensors: Sequence[Tensor], identities: list[int] | None = None) -> Sequence[Tensor]:
    """Codebooks repeat, which the quick comparison of forms refuses."""
    if name not in BOOK_KEYS:
        return tensors
    return list(dict(zip(identities or map(identity, tensors), tensors, strict=True)).values())
