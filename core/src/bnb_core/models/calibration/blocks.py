"""Takes a model's blocks in turn, watches the inputs of their layers, and rounds their weights."""

import contextlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.trees import tensors_in
from ...formats.scale_search import LARGEST
from ...formats.sizes import ceil_div
from ...functional.four_bit import dequantize_4bit
from ...functional.quant_state import QuantState
from ..batches import Batch, evaluating
from ..layer_search import dense_weights
from ..methods import Format, Rounded
from ..replay import Arrived, Replay, Source, moving_to, substituted
from .moments import FEWEST_TOKENS, ExpertMoments, LayerMoments, Routed
from .rounding import choose_codes, choose_scales

# A block's layers are rounded in at most this many stages, each of which sees the errors of those before it.
# A stage costs two runs up to its layers. Four suit a transformer: attention's inputs and output, and the MLP's.
_STAGES = 4

# The arguments of each call of some modules, which come in the order of their first calls.
_Calls = dict[nn.Module, list[tuple[Any, ...]]]
# Layers that get the very same inputs.
_Group = list[nn.Module]
# Both go by a module and the name of one of its weights.
FormatOf = Callable[[nn.Module, str], Format]
States = Mapping[tuple[nn.Module, str], QuantState]


@contextlib.contextmanager
def _watching(modules: Iterable[nn.Module], enough: Mapping[nn.Module, int] | None = None) -> Iterator[_Calls]:
    """Collects calls. Once each module has had `enough` of them, the model's run is abandoned."""
    calls: _Calls = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        args = inspect.signature(module.forward).bind(*args, **kwargs).args if kwargs else args
        calls.setdefault(module, []).append(args)
        if enough and all(len(calls.get(each, ())) >= count for each, count in enough.items()):
            raise Arrived(None)

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


def _stages(calls: _Calls, layers: Sequence[nn.Module]) -> list[list[_Group]]:
    groups: dict[object, _Group] = defaultdict(list)
    for module in dict.fromkeys([*calls, *layers]):
        inputs = tuple(id(args[0]) for args in calls.get(module, ()))
        groups[inputs if inputs and "weight" in module._parameters else module].append(module)
    ordered, size = list(groups.values()), ceil_div(len(groups), _STAGES) or 1
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def _first(result: Any) -> Tensor:
    return next(iter(tensors_in(result)), torch.empty(0)).float()


class _Calibration:
    """Two streams of activations: the original model's, and those of the model with all that is rounded so far."""

    def __init__(self, replay: Replay, form: FormatOf, states: States) -> None:
        self._replay, self._form, self._states = replay, form, states
        self._original, self._quantized = replay.new_stream(), replay.new_stream()
        self._decoded: dict[int, Tensor] = {}
        self.searched: set[nn.Module] = set()

    def block(self, block: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, Rounded]:
        """Round the `layers` of the next block, and take both streams past it."""
        replay, results = self._replay, {}
        with replay.resident(block):
            stages, counts = self._plan(block, layers)
            for stage in stages:
                seen = self._observe(block, stage, counts, last=stage is stages[-1])
                for group in stage:
                    results.update({module: self._round(module, seen[group[0]]) for module in group})
                del seen
            for index in range(len(replay.batches) if replay.skips else 0):
                if not stages:
                    replay.run(self._original, index, block, finish=True)
                with self._rounded(block):
                    replay.run(self._quantized, index, block, finish=True)
        self._decoded.clear()
        return results

    def _plan(self, block: nn.Module, layers: Sequence[nn.Module]) -> tuple[list[list[_Group]], dict[nn.Module, int]]:
        """From the first batch: the stages, and how many calls to await for each layer."""
        with _watching(layers) as calls:
            if not self._replay.verify(self._original, block):
                calls.clear()
                self._replay.run(self._original, 0, block)
        return _stages(calls, layers), {layer: len(calls.get(layer, ())) or 1 for layer in layers}

    def _is_added(self, layer: nn.Module, block: nn.Module) -> bool:
        """Whether the block's result is that of `layer` plus something else, as at the end of a residual branch."""
        if layer is block or "weight" not in layer._parameters or not self._replay.skips:
            return False
        outputs: list[Tensor] = []

        def result(factor: int) -> Tensor:
            def scale(module: nn.Module, args: Any, output: Tensor) -> Tensor:
                outputs.append(output)
                return output * factor

            with layer.register_forward_hook(scale):
                return _first(self._replay.run(self._original, 0, block))

        twice, once = result(2), result(1)
        if len(outputs) != 2 or not twice.shape == once.shape == outputs[0].shape:
            return False
        return bool((twice - once - outputs[0]).abs().median() < outputs[0].abs().median() / 8)

    def _rounded(self, block: nn.Module) -> contextlib.AbstractContextManager[None]:
        return substituted(block, lambda tensor: self._decoded.get(id(tensor), tensor))

    def _observe(
        self, block: nn.Module, stage: Sequence[_Group], counts: Mapping[nn.Module, int], last: bool
    ) -> dict[nn.Module, LayerMoments | Routed]:
        """The inputs of each group's first layer. The `last` stage also takes the original stream past the block."""
        layers = [group[0] for group in stage]
        replay, enough = self._replay, {layer: counts[layer] for layer in layers}
        seen = {
            layer: LayerMoments(dense_weights(layer)["weight"]) if "weight" in layer._parameters else Routed()
            for layer in layers
        }
        closes = last and sum(map(len, stage)) == 1 and self._is_added(layers[0], block)
        for index, batch in enumerate(replay.batches):
            with _watching(layers, None if last else enough) as originals:
                wanted = replay.run(self._original, index, block, finish=last) if replay.skips else None
            with _watching(layers, None if closes else enough) as calls, self._rounded(block):
                result = replay.run(self._quantized, index, block)
            for layer, arguments in calls.items():
                sums, twins = seen[layer], originals.get(layer, [])
                for number, args in enumerate(arguments):
                    if isinstance(sums, Routed):
                        sums.add(*map(batch.without_padding, args))
                    else:
                        y = batch.without_padding(twins[number][0]) if len(twins) == len(arguments) else None
                        is_whole = closes and len(arguments) == len(twins) == 1
                        shortfall = batch.without_padding(_first(wanted) - _first(result)) if is_whole else None
                        sums.add(batch.without_padding(args[0]), y, shortfall)
        return seen

    def _round(self, module: nn.Module, seen: LayerMoments | Routed) -> Rounded:
        rounded = {}
        for name, weight in dense_weights(module).items():
            form = self._form(module, name)
            # The widest scale that is tried must still decode to float16. This is also false for NaN.
            usable = weight.numel() and weight.abs().max() < LARGEST / 2
            if usable and (isinstance(seen, Routed) or seen.is_informative):
                moments = ExpertMoments(seen, module, name) if isinstance(seen, Routed) else seen
                target = weight if isinstance(seen, Routed) else seen.corrected(weight.float())
                state = self._states.get((module, name)) or choose_scales(target, weight.dtype, moments, form)
                state.to(weight.device)
                rounded[name] = choose_codes(target, state, moments, form.quant_storage), state
            else:
                rounded[name] = form.search(weight)
                self.searched.add(module)
            parameter, decoded = module.get_parameter(name), dequantize_4bit(*rounded[name]).to(weight.dtype)
            self._decoded[id(parameter)] = decoded if weight.stride() == parameter.stride() else decoded.mT
            if (home := self._replay.home) is not None:
                rounded[name][1].to(home)
                rounded[name] = rounded[name][0].to(home), rounded[name][1]
        return rounded


@torch.no_grad()
def calibrate(
    model: nn.Module,
    layers: Sequence[nn.Module],
    form: FormatOf,
    batches: Sequence[Batch],
    device: torch.device | None = None,
    source: Source = lambda tensor: tensor,
    states: States | None = None,
) -> Iterator[tuple[nn.Module, Rounded]]:
    """Each of `layers`, which are linear ones or fused experts, with its rounded weights. The model is not changed.

    One block at a time is read from `source` and computes on `device`, or where it is. A layer in a block that the
    first batch does not reach gets the search. A weight that is in `states` keeps those scales.
    """
    if not (pending := dict.fromkeys(layers, True)):
        return
    with evaluating(model), substituted(model, moving_to(device), but=set(layers)):
        replay = Replay(model, layers, batches, device, source)
        calibration = _Calibration(replay, form, states or {})
        for block in replay.blocks:
            yield from calibration.block(block, [each for each in block.modules() if pending.pop(each, False)]).items()
        for layer in pending:
            with replay.resident(layer):
                rounded = {name: form(layer, name).search(each) for name, each in dense_weights(layer).items()}
            yield layer, rounded
    if searched := calibration.searched | pending.keys():
        example = next(name for name, module in model.named_modules() if module in searched) or "the layer"
        warnings.warn(
            f"{len(searched)} of {len(layers)} layers, such as {example!r}, got the search instead of calibration: "
            f"they saw fewer than {FEWEST_TOKENS} tokens, or only zeros, or values out of range. More data may help.",
            stacklevel=1,
        )
