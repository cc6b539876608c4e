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
_TITLES = {"param": "A parameter", "grad": "A gradient"}


class Plan:
    """A backend's step, and the forms of the batch that was checked for it. It holds no tensor.

    With many small parameters `locate` is most of a step's time, so its loops are `map`s.
    """

    def __init__(self, step: Step, key: object, batch: Batch) -> None:
        self.step, self.key, self.size = step, key, len(batch.params)
        columns = {"param": batch.params, "grad": batch.grads, **batch.state}
        # Parameters share their codebooks until the state is copied, and the quick comparison of forms refuses repeats.
        self._repeating = {name for name in columns.keys() & BOOK_KEYS if len(_once_each(columns[name])) < self.size}
        self._same_forms = {
            name: same_forms_as(_once_each(column) if name in self._repeating else column)
            for name, column in columns.items()
        }
        # A list that has not changed is handed out again, so a backend compares it with its last one at once.
        self._addresses: dict[str, list[int]] = {}

    def locate(self, batch: Batch, just_checked: bool = False) -> Addresses:
        """Where the tensors lie now. Empty if one has another form, so that the batch needs a new plan."""
        for name, column in {"param": batch.params, "grad": batch.grads, **batch.state}.items():
            distinct = _once_each(column) if name in self._repeating else column
            if not (just_checked or self._same_forms[name](distinct)):
                return {}
            found = [column[0].data_ptr()] * len(column) if len(distinct) == 1 else list(map(Tensor.data_ptr, column))
            if found != self._addresses.get(name):
                for tensor in () if all(found) else distinct:
                    check_memory(_TITLES.get(name, name), tensor)
                self._addresses[name] = found
        return self._addresses.copy()


def _once_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if all(map(is_, tensors, repeat(tensors[0]))):
        return tensors[:1]
    return list(dict(zip(map(identity, tensors), tensors, strict=True)).values())
