"""One call of `generate`. It serves the model's calls for a single token, and hands all others to the model's class."""

import functools
import logging
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch.attention import avoiding_cudnn
from ...._torch.autocast import without_cached_casts
from ...._torch.decoding import without_host
from .blocks import Blocks, NotCompiledError
from .cache import FixedCache, cache_obstacle, fixed
from .inspection import Snapshot, layer_number, state_obstacle
from .replay import Replayer
from .span import COUNTERS, MASK, TOKENS, Arguments, Span, form_of

# A span has room for as many tokens as fit in so many bytes of cache, within these bounds.
ROOM_BYTES, LEAST_ROOM, MOST_ROOM = 512 << 20, 64, 512
# After so many changes to the cache or the model in one call, recording costs more than it saves.
MOST_CHANGES = 4
# Up to here, cuDNN's attention saves less than it takes to plan for a new length.
_SHORT_PROMPT = 8192
_CACHES = "cache", "past_key_values"
_CONSTANT_OUTPUTS = ("rope_deltas",)
_CONSTANTS = type(None), bool, int
# Compiling waits for the whole GPU, which no thread may do while another captures.
_recording = threading.Lock()
_log = logging.getLogger("bnb_core")


class Decoder:
    """What a model keeps between calls. That is compiled code alone: no tensor, and nothing that can go stale."""

    def __init__(self, compiler: str | None, cuda_graphs: bool) -> None:
        self.blocks, self.cuda_graphs = Blocks(compiler), cuda_graphs
        # The kinds of step that have run outside a capture.
        self.warm: set[object] = set()
        # Of the last call: how many tokens took the fast path, how many steps it recorded, and why it left that path.
        self.tokens = self.recordings = 0
        self.obstacle: str | None = None


class Session:
    """`most_tokens` is the number to expect, and `has_callbacks` says that the user's code runs between them."""

    def __init__(self, model: Any, decoder: Decoder, most_tokens: int | None, has_callbacks: bool) -> None:
        self._model, self._decoder, self._left, self._has_callbacks = model, decoder, most_tokens, has_callbacks
        self._cache: Any = None  # the one that the prompt filled
        self._output: type | None = None
        self._constants: Arguments = {}  # what the prompt's call returned, and each step returns again
        self._span: Span | None = None
        self._snapshot: Snapshot | None = None
        # While a step runs its Python: its cache, and whether blocks may be compiled.
        self._inside: tuple[FixedCache, bool] | None = None
        self._changes, self._is_off = 0, False
        self._layer_number = functools.cache(layer_number)
        decoder.tokens, decoder.recordings, decoder.obstacle = 0, 0, None

    @property
    def has_begun(self) -> bool:
        """Whether a call of the model has reached it."""
        return self._output is not None

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: Any) -> Tensor:
        """As a stopping criterion, it hears of each token before the host waits for it. It stops nothing."""
        if self._span and self._left != 0:
            self._span.run_ahead(input_ids[:, -1:])
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def serve(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """A call without gradients, of the model or of a part."""
        if self._inside and not hasattr(module, "config_class"):
            own, may_compile = self._inside
            return self._decoder.blocks.run(module, args, kwargs, own, self._layer_number(module), may_compile)
        if module is not self._model or self._is_off or self._inside:
            return type(module).forward(module, *args, **kwargs)
        name = next((each for each in _CACHES if kwargs.get(each) is not None), _CACHES[0])
        cache, tokens = kwargs.get(name), kwargs.get(TOKENS)
        if self._output and cache is self._cache and not args and tokens is not None and tokens.shape[1:] == (1,):
            arguments = {each: value for each, value in kwargs.items() if each != name}
            if span := self._span_for(arguments, name):
                self._decoder.tokens += 1
                self._left = self._left - 1 if self._left else None
                return self._output(logits=span.logits(arguments), **{name: cache}, **self._constants)
        if self._span:  # it may change the cache
            self._span.replayer.wait()
        with avoiding_cudnn(tokens is not None and tokens.numel() <= _SHORT_PROMPT):
            output = type(module).forward(module, *args, **kwargs)
        if self._output is None:
            self._begin(output, cache, name)
        return output

    def _begin(self, output: Any, cache: Any, name: str) -> None:
        self._output, self._cache = type(output), cache
        self._left = self._left and self._left - 1
        self._constants = {each: output[each] for each in _CONSTANT_OUTPUTS if each in output}
        if obstacle := cache_obstacle(cache):
            self._leave(obstacle)
        elif more := ", ".join(sorted({*output.keys()} & {"attentions", "hidden_states"})):
            self._leave(f"the model also returns {more}")

    def _leave(self, obstacle: str) -> None:
        _log.debug("generate takes the ordinary path, since %s", obstacle)
        self._decoder.obstacle, self._is_off = obstacle, True
        self.close()

    def close(self) -> None:
        if self._span:
            self._span.replayer.close()
        self._span = self._snapshot = None

    def _span_for(self, arguments: Arguments, name: str) -> Span | None:
        mask, span = arguments.get(MASK), self._span
        wanted = len(arguments[TOKENS]), self._cache.get_seq_length() + 1
        if mask is not None and getattr(mask, "shape", None) != wanted:
            self._leave("the attention mask is not one row for each sequence")
            return None
        if span:
            is_current = span.cache.is_current(self._cache) and span.form == form_of(arguments)
            if not (is_current and (self._snapshot is None or self._snapshot.is_current())):
                self._changes += 1
            elif span.has_room:
                return span
            self.close()
        with _recording:
            obstacle = self._obstacle(arguments) or self._open(arguments, name)
        if obstacle:
            self._leave(obstacle)
        return self._span

    def _obstacle(self, arguments: Arguments) -> str | None:
        if self._changes > MOST_CHANGES:
            return "the cache or the model keeps changing between tokens"
        for name, value in arguments.items():
            if type(value) not in _CONSTANTS and not (type(value) is Tensor and name in (TOKENS, MASK, *COUNTERS)):
                return f"each step is passed {name}"
        if obstacle := cache_obstacle(self._cache) or state_obstacle(self._model):
            return obstacle
        device = arguments[TOKENS].device
        if any(layer.keys.device != device for layer in self._cache.layers):
            return "the model and its input are not all on one device"
        return None

    def _room(self, arguments: Arguments) -> int:
        size = sum(each[:, :, :1].nbytes for layer in self._cache.layers for each in (layer.keys, layer.values))
        room = min(max(ROOM_BYTES // max(size, 1), LEAST_ROOM), MOST_ROOM, self._left or MOST_ROOM)
        # A step that starts on a guess must not look beyond a table of positions. Padding takes none of them.
        positions = getattr(self._model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
        left: int = positions - self._cache.get_seq_length()
        if left <= 0 and (position_ids := arguments.get("position_ids")) is not None:
            left = positions - int(position_ids.max())
        return min(room, left) if left > 0 else room

    def _open(self, arguments: Arguments, name: str) -> str | None:
        """Record a step, or say why that failed."""
        decoder, tokens = self._decoder, arguments[TOKENS]
        cache = fixed(self._cache, self._room(arguments))
        self._layer_number.cache_clear()
        span = self._span = Span(arguments, cache, Replayer(tokens.device))

        def step(may_compile: bool) -> Tensor:
            self._inside = cache, may_compile
            for slot in cache.slots:
                slot.updates = 0
            try:
                with avoiding_cudnn(), without_cached_casts(), without_host():
                    output = type(self._model).forward(self._model, **span.arguments, **{name: cache})
            finally:
                self._inside = None
            if any(slot.updates != 1 for slot in cache.slots):
                raise RuntimeError("a step does not store one token in each layer of the cache")
            new = {each for each, value in output.items() if value is not self._constants.get(each)}
            if more := ", ".join(sorted(new - {"logits", name})):
                raise RuntimeError(f"the model also returns {more}")
            logits: Tensor = output.logits
            return logits

        kind = len(tokens), tokens.device, cache.slots[0].keys.dtype, id(self._model)
        try:
            try:
                if kind not in decoder.warm:
                    raise NotCompiledError
                span.replayer.record(functools.partial(step, False))
            except NotCompiledError:
                span.replayer.warm_up(functools.partial(step, True))
                decoder.warm.add(kind)
                span.replayer.record(functools.partial(step, False))
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # if the input is at fault, the ordinary path raises too
            _log.debug("A decoding step was not recorded", exc_info=True)
            return f"a step failed with a cache of fixed size: {type(error).__name__}: {error}".splitlines()[0]
        decoder.recordings += 1
        self._snapshot = Snapshot(self._model) if self._has_callbacks else None
        return None
