"""Makes transformers' `generate` fast. Its own loop still runs, so all that it does between two steps stays as it is.

Each call records its decoding step anew, from the model as it is then, and keeps neither that nor its cache afterwards.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ..forwards import serving
from .inspection import kind_obstacle, runs_callbacks, state_obstacle
from .replay import can_capture
from .session import Decoder, Session

__all__ = ["Decoder", "can_generate", "decoder_of", "model_obstacle", "speed_up"]

_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"
# Options under which transformers does not take one token at a time for the same sequences. `disable_compile` is not
# heeded: trl's trainers always set it, to avoid transformers' own compilation for each new length.
_OTHER_LOOPS = (
    "assistant_model", "assistant_early_exit", "custom_generate", "dola_layers", "penalty_alpha",
    "prompt_lookup_num_tokens", "synced_gpus", "token_healing", "use_mtp",
)  # fmt: skip


def can_generate(module: nn.Module) -> bool:
    """Whether it is a model of transformers with a `generate`."""
    return hasattr(type(module), "generate") and hasattr(type(module), "config_class")


def decoder_of(model: nn.Module) -> Decoder | None:
    return getattr(vars(model).get("generate"), "decoder", None)


def model_obstacle(model: Any, decoder: Decoder) -> str | None:
    """Why no call is faster. Without a graph, a compiled step would take the host as long as an ordinary one."""
    if not decoder.cuda_graphs:
        return "cuda_graphs=False was passed"
    if not can_capture(model.device):
        return "that needs an NVIDIA GPU with a plugin, and torch 2.8"
    return kind_obstacle(model)


def speed_up(model: Any, compiler: str | None, cuda_graphs: bool) -> None:
    """Give a model that `can_generate` another `generate`, unless something else has."""
    function = getattr(vars(model).get("generate"), "__func__", None)
    if "generate" not in vars(model) or function is type(model).generate:  # a pickle leaves the latter
        model.generate = MethodType(_generate(type(model).generate, Decoder(compiler, cuda_graphs)), model)


def _generate(original: Callable[..., Any], decoder: Decoder) -> Callable[..., Any]:
    names = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)

        def option(name: str) -> Any:
            configs = given.get("generation_config"), model.generation_config
            values = given.get(name), *(getattr(each, name, None) for each in configs)
            return next((each for each in values if each is not None), None)

        if obstacle := model_obstacle(model, decoder) or _call_obstacle(option):
            decoder.tokens, decoder.recordings, decoder.obstacle = 0, 0, obstacle
            return type(model).generate(model, *args, **kwargs)
        # A static cache is a request for speed. It stays if the caller gets to see it.
        is_static = option("cache_implementation") == "static" and not option("return_dict_in_generate")
        if is_static and not option("compile_config") and not state_obstacle(model):
            kwargs["cache_implementation"] = "dynamic"
        has_callbacks = runs_callbacks(model) or any(_is_users(given.get(name)) for name in _CALLBACKS)
        session = Session(model, decoder, option("max_new_tokens"), has_callbacks)
        criteria = [*(given.get("stopping_criteria") or ()), session]
        if "stopping_criteria" in names[: len(args)]:
            args = tuple(
                criteria if name == "stopping_criteria" else arg for name, arg in zip(names, args, strict=False)
            )
        else:
            kwargs["stopping_criteria"] = criteria
        token = serving.set(session.serve)
        try:
            output = type(model).generate(model, *args, **kwargs)
        finally:
            serving.reset(token)
            session.close()
        if not session.has_begun:
            decoder.obstacle = "something else has replaced its forward, as a device_map of several devices does"
        return output

    vars(generate)["decoder"] = decoder
    return generate


def _is_users(callback: Any) -> bool:
    """Whether it may change the model. Watching for that takes as long as a short step."""
    if type(callback).__name__ in ("list", "LogitsProcessorList", "StoppingCriteriaList"):
        return any(map(_is_users, callback))
    is_known = type(callback).__module__.startswith("transformers.")
    # One of transformers' own may still have been handed a function.
    return callback is not None and (not is_known or any(map(inspect.isroutine, vars(callback).values())))


def _call_obstacle(option: Callable[[str], Any]) -> str | None:
    if (option("num_beams") or 1) > 1:
        return "it is a beam search"
    if option("cache_implementation") == "paged":
        return "it uses continuous batching"
    return next((f"{name} is set" for name in _OTHER_LOOPS if option(name)), None)
