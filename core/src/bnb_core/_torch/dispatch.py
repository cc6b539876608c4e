"""Whether anything in torch is watching operators, and how to get past autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.nn import Parameter
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

# An autograd function that serves one level of `torch.func`, and spends no microseconds looking for the others.
PlainFunction = torch.autograd.function._SingleLevelFunction
below_autograd = torch._C._AutoDispatchBelowAutograd
# False for a batch of gradients (`is_grads_batched`), and for a tensor that has outlived a transform of `torch.func`.
has_storage = torch._C._has_storage
# The tensor inside one that `torch.func.vjp` wrapped, once that has returned. Any other tensor as it is.
unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer would miss a kernel that bypassed the dispatcher."""
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    if modes := _len_torch_function_stack():
        # `torch.set_default_device` is a mode too, and a common one, but it looks only at factory functions.
        return not all(type(torch._C._get_function_stack_at(at)) is DeviceContext for at in range(modes))
    return _is_tracing()


def check_not_stacked(weight: Tensor) -> None:
    """Refuse a batch of weights where a module is about to decode them all by its own scales."""
    functorch = torch._C._functorch
    while not torch.compiler.is_compiling() and functorch.is_functorch_wrapped_tensor(weight):
        if functorch.is_batchedtensor(weight):
            raise ValueError(
                "vmap cannot run over a stack of quantized weights, since their scales are not parameters and so were "
                "not stacked with them; call each model in turn, or map only over floating-point parameters"
            )
        weight = functorch.get_unwrapped(weight)


def traceable(value: Any) -> Any:
    """A quantized parameter as a plain tensor, since `make_fx` refuses other classes. Anything else as it is."""
    kind = type(value)
    if kind is Parameter or not issubclass(kind, Parameter) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return value
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return value.view_as(value)


def has_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def apply_in_dispatcher(apply: Callable[..., Any], run: Callable[..., Tensor], *args: Any) -> Any:
    """`apply(run, *args)`, of a `PlainFunction`, for an operator's autograd kernel, where `run` dispatches further.

    torch would refuse inside `torch.func.grad` or `jvp`. Each of those reaches the kernel in its turn, so the function
    serves one of them, and leaves differentiation on for the rest.
    """
    if not _are_functorch_transforms_active():
        return apply(run, *args)

    def run_for_the_rest(*args: Any) -> Tensor:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return run(*args)

    with enable_single_level_autograd_function():
        return apply(run_for_the_rest, *args)


def register_vmap(name: str, rule: Callable[..., Any], library: torch.library.Library) -> None:
    """Give an operator a rule for `vmap`. torch 2.4 takes none, and loops."""
    if hasattr(torch.library, "register_vmap"):
        torch.library.register_vmap(name, rule, lib=library)


def saves_on_cpu() -> bool:
    """Whether `torch.autograd.graph.save_on_cpu` packs the tensors that are saved now. False before torch 2.8."""
    hooks = _top_hooks(False) if _top_hooks else None
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("save_on_cpu.")


def has_saving_hooks() -> bool:
    """Whether hooks pack the tensors that are saved now, as those of a checkpoint do. False before torch 2.8."""
    return _top_hooks is not None and _top_hooks(False) is not None


_top_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def arguments_of(operator: Any) -> list[Any]:
    """The arguments of an operator's schema, each with a `name`, a `type` and a `default_value`."""
    return list(operator._schema.arguments)


def version_of(tensor: Tensor) -> int:
    """A number that every change in place raises."""
    return tensor._version
