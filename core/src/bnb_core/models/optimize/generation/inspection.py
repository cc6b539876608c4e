"""Looks at a whole model: whether its step can be recorded, and whether it has changed since."""

from typing import Any

from torch import Tensor, nn

from ...._torch.decoding import version_of
from ...._torch.dispatch import is_watched
from ...._torch.hooks import forward_hooks, has_global_hooks, is_managed_by_fsdp
from ...._torch.private import plain_tensors
from ..forwards import has_foreign_forward, installed

# transformers leaves these on a model. They do nothing in a call without gradients that asks only for logits.
_IDLE_HOOKS = "make_inputs_require_grad", "output_capturing_hook"
# Their modules keep no state in Python from one token to the next. The second holds the code that comes with a model.
_LIBRARIES = "transformers", "transformers_modules", "torch", "peft", "bnb_core", "bitsandbytes"
_CONTAINERS = dict, list, set


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Five times as fast as `modules`, which also makes their names."""
    found = [model]
    for module in found:
        found += [each for each in module._modules.values() if each is not None]
    return found


def kind_obstacle(model: Any) -> str | None:
    """Why no call of `generate` is faster for this model of transformers."""
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if type(model).generate.__module__ != "transformers.generation.utils":  # it would see our stopping criterion
        return "its class has a generate of its own"
    if not getattr(model, "_can_compile_fullgraph", False):
        return "transformers does not declare its step free of Python's decisions"
    if (attention := model.config.get_text_config(decoder=True)._attn_implementation) not in ("sdpa", "eager"):
        return f"its attention is {attention}; load it with attn_implementation='sdpa'"
    return None if installed(model) or has_foreign_forward(model) else "its forward was replaced"


def state_obstacle(model: nn.Module) -> str | None:
    """Why a step of the model, as it is now, must run its Python for each token."""
    if is_watched() or has_global_hooks():
        return "it ran under one of torch's modes, or with a global hook"
    if is_managed_by_fsdp(model) or getattr(model, "_tp_size", None):
        return "it is sharded"
    modules = modules_in(model)
    for kind in dict.fromkeys(type(each) for each in modules):
        if (getattr(kind.forward, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
            return f"the forward of {kind.__name__} is not transformers' or peft's, and may have to run for each token"
    for module in modules[1:]:
        if has_foreign_forward(module) or _has_hooks(module):
            return f"a {type(module).__name__} in it has hooks, is offloaded, or runs a kernel from the hub"
        if module.training and (module.p if isinstance(module, nn.Dropout) else _draws_or_checkpoints(module)):
            return "it drops out or checkpoints, as in training; call eval() first"
    return None


def runs_callbacks(model: nn.Module) -> bool:
    """Whether someone's code was attached to the model itself, and runs between its steps. peft's changes nothing."""
    prepare = vars(model).get("prepare_inputs_for_generation")
    source = getattr(prepare, "__module__", None) or ""
    return _has_hooks(model) or not (prepare is None or source.startswith(("peft.", "transformers.")))


def _has_hooks(module: nn.Module) -> bool:
    hooks = forward_hooks(module)
    return bool(hooks) and not all(getattr(each, "__name__", "").startswith(_IDLE_HOOKS) for each in hooks)


def _draws_or_checkpoints(module: nn.Module) -> bool:
    """Many of transformers' modules hold only the rate of their dropout, or of a router's jitter."""
    space = vars(module)
    rates = (each for name, each in space.items() if type(each) is float and ("drop" in name or "jitter" in name))
    return bool(space.get("gradient_checkpointing")) or any(rates)


def layer_number(block: nn.Module) -> int | None:
    """The layer of the cache that a block uses, if it names just one."""
    numbers = {vars(each).get("layer_idx") for each in modules_in(block)} - {None}
    return numbers.pop() if len(numbers) == 1 else None


class Snapshot:
    """A model's attributes and the places of its tensors, which it keeps alive. Comparing takes about a millisecond."""

    def __init__(self, model: nn.Module) -> None:
        spaces = [vars(each) for each in modules_in(model)]
        spaces += [vars(each) for each in (*_states(spaces), *_configs(spaces))]
        inner = [each for space in spaces for name, each in space.items() if _is_read(name, each)]
        self._live: list[Any] = [*spaces, *inner]
        self._copies = [each.copy() for each in self._live]
        dicts = [each for each in self._live if isinstance(each, dict)]
        self._tensors = [each for space in dicts for each in space.values() if isinstance(each, Tensor)]
        with plain_tensors():
            self._memory = [each.untyped_storage() for each in self._tensors]
        self._places = self._places_now()

    def _places_now(self) -> list[tuple[int, int]]:
        with plain_tensors():
            return [(each.data_ptr(), version_of(each)) for each in self._tensors]

    def is_current(self) -> bool:
        try:
            return self._live == self._copies and self._places == self._places_now()
        except RuntimeError:  # it compared a tensor with the one that replaced it
            return False


def _states(spaces: list[dict[str, Any]]) -> list[Any]:
    """Those of 4-bit weights."""
    with plain_tensors():
        states = [getattr(each, "quant_state", None) for space in spaces for each in space["_parameters"].values()]
    return [each for state in states if state is not None for each in (state, state.state2) if each is not None]


def _configs(spaces: list[dict[str, Any]]) -> list[Any]:
    """Those of transformers, which many modules share."""
    configs = {id(each): each for space in spaces if (each := space.get("config")) is not None}
    return [each for each in configs.values() if hasattr(each, "__dict__")]


def _is_read(name: str, value: Any) -> bool:
    """Whether it is a container that a forward may read."""
    return isinstance(value, _CONTAINERS) and ("hook" not in name or name in ("_forward_hooks", "_forward_pre_hooks"))
