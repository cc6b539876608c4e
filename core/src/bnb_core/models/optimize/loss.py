"""The loss of transformers' causal language models, through their `loss_function`, and the head that feeds it."""

import copy
import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._torch.autocast import autocast_dtype
from ..._torch.compiler import Compiled, Compiler
from ..._torch.deferred import deferred_linear
from ..._torch.dispatch import is_watched
from ..._torch.hooks import is_managed_by_fsdp
from ...ops.cross_entropy import Scorer, score, summed_cross_entropy
from .forwards import installed, is_hooked, replacement

_CAUSAL = "transformers.loss.loss_utils", "ForCausalLMLoss"
# The head whose result goes to the loss in this call.
to_defer: ContextVar[nn.Module | None] = ContextVar("to_defer", default=None)


def head_of(module: Any) -> nn.Module | None:
    """The output layer, if this is a model of transformers that has one."""
    is_model = isinstance(getattr(type(module), "loss_function", None), property)
    return module.get_output_embeddings() if is_model else None


def is_causal_loss(function: Any) -> bool:
    return (getattr(function, "__module__", None), getattr(function, "__name__", None)) == _CAUSAL


class CausalLoss:
    """Takes the arguments of `original`, and returns its value."""

    def __init__(self, original: Any, compiler: Compiler | None) -> None:
        self.original, self._compiler = original, compiler
        # Whether the last forward with labels and gradients went without it, as T5's does.
        self.was_passed_over = False

    @functools.cached_property
    def scorer(self) -> Scorer:
        return score if self._compiler is None else Compiled(score, self._compiler)

    def __call__(
        self, logits: Tensor, labels: Tensor, vocab_size: int, num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100, shift_labels: Tensor | None = None, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if is_compiling() or is_watched() or logits.shape[-1] != vocab_size or hasattr(logits, "device_mesh"):
            return self.original(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        self.was_passed_over = False
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        total = summed_cross_entropy(logits, shift_labels, ignore_index, self.scorer)
        count = (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CausalLoss":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.original,)  # a pickle holds the original


def head_obstacle(model: Any) -> str | None:
    """Why the model's head computes all its logits before the loss."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or any(each.requires_grad for each in head.parameters()):
        return "the head is not a frozen nn.Linear"
    if is_hooked(head) or is_managed_by_fsdp(head) or type(head.weight) is not nn.Parameter:
        return "the head has hooks, or is sharded"
    if not installed(model):
        return "something else has replaced the model's forward"
    return None if installed(head) else "the head was replaced later"


@replacement
def head_forward(head: nn.Linear, x: Tensor) -> Tensor:
    if not is_compiling() and to_defer.get() is head and x.requires_grad and torch.is_grad_enabled():
        dtype = autocast_dtype(x) or (x.dtype if x.dtype is head.weight.dtype else None)
        if dtype and x.device == head.weight.device and not is_watched():
            # A detached parameter keeps its values when the model is cast or moved.
            bias = None if head.bias is None else head.bias.detach().to(dtype)
            return deferred_linear(x.to(dtype), head.weight.detach().to(dtype), bias)
    return type(head).forward(head, x)
