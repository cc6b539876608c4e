"""What transformers calls to load and to save a quantized model."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from .._torch.devices import default_kind
from .._torch.hooks import add_state_dict_hook
from ..models.dequantization import dequantize
from . import checkpoint
from .config import QuantizationConfig
from .description import METHOD, plain_plan, quantized_layers
from .placing import Placing, pattern_for
from .records import update_record

OLDEST_TO_LOAD = "5.17"


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Stays with the model as its `hf_quantizer`, where its config describes the model as it is."""

    quantization_config: Any
    _placing: Placing | None = None
    _device_map: Any = None

    # Loading

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """This is called again with the map that transformers has made of "auto"."""
        if Version(transformers.__version__) < Version(OLDEST_TO_LOAD):
            raise ImportError(
                f"bnb_core.hf loads models with transformers {OLDEST_TO_LOAD} or later, but this is "
                f"{transformers.__version__}. Upgrade it, or load the model as it is and call bnb_core.quantize"
            )
        self._device_map = device_map
        if self._placing is not None:
            self._leave_out_disk(self._placing)

    def update_device_map(self, device_map: Any) -> Any:
        """As with `BitsAndBytesConfig`, a model goes to the GPU if there is one."""
        if device_map is None:
            kind = default_kind()
            self._device_map = {"": kind if kind == "cpu" else getattr(torch, kind).current_device()}
        return self._device_map

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        return {device: size * 0.9 for device, size in max_memory.items()}  # room for the tensor being quantized

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        config: QuantizationConfig = self.quantization_config
        self._undo: list[Callable[[], object]] = []
        if not self.pre_quantized:
            self._placing = Placing(model, config.plan(model), search=config.method == "search")
        elif not checkpoint_files:
            raise ValueError("A quantized model is loaded from its files, not from state_dict=; pass its folder")
        else:
            groups = _saved_weights(model, checkpoint_files)
            stored = {key for key, group in groups.items() if checkpoint.is_quantized(group)}
            plan = config.plan(model) if config.plain is None else plain_plan(model, config.plain, stored)
            self._placing = Placing(model, plan)
            self._placing.read(groups)
            self._hide(model, [checkpoint.full_key(key, suffix) for key in plan for suffix in groups[key]])
        self._leave_out_disk(self._placing)
        if _is_parallel(model):
            from .parallel import load_in_shares

            self._undo.append(load_in_shares(self._placing).remove)

    def _hide(self, model: Any, keys: list[str]) -> None:
        """Keep transformers from loading, or reporting, the tensors that have been read here."""
        assert self._placing is not None
        planned = list(self._placing.plan)
        # accelerate cannot dispatch weights without data. For tensor parallelism, transformers needs their shapes.
        for key in () if _is_parallel(model) else planned:
            self._placing.stand_in(key)

        def drop(module: nn.Module, state_dict: dict[str, Any], *rest: object) -> None:
            for key in planned:
                state_dict.pop(key, None)

        ignored, prefix = model._keys_to_ignore_on_load_unexpected, f"{model.base_model_prefix}."
        pattern = pattern_for(key.removeprefix(prefix) for key in keys)
        model._keys_to_ignore_on_load_unexpected = {*(ignored or ()), pattern}
        self._undo += [
            add_state_dict_hook(model, drop).remove,
            lambda: setattr(model, "_keys_to_ignore_on_load_unexpected", ignored),
        ]

    def _device(self, key: str) -> Any:
        """That of the longest name in the map that the key is under."""
        return self._device_map[max((name for name in self._device_map if _is_under(key, name)), key=len)]

    def _leave_out_disk(self, placing: Placing) -> None:
        if not isinstance(self._device_map, Mapping) or "disk" not in self._device_map.values():
            return
        if not (keys := [key for key in placing.plan if self._device(key) == "disk"]):
            return
        if self.pre_quantized:
            raise ValueError(
                f"device_map puts {keys[0]} on the disk, where quantized weights cannot stay. Raise max_memory, or "
                'map it to "cpu"'
            )
        warnings.warn(f"{len(keys)} weights on the disk, such as {keys[0]!r}, stay unquantized", stacklevel=2)
        for key in keys:
            del placing.plan[key]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._placing is not None and param_name in self._placing.plan

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._placing is not None and param_name in self._placing.plan:
            return self._placing.stored_bytes(param_name) / param.numel()
        return param.element_size()

    def get_quantize_ops(self) -> "Quantizer":
        return self

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **kwargs: Any) -> dict[str, Tensor]:
        """Take the weights to quantize out of one step of loading, which can also yield others."""
        assert self._placing is not None
        for key in [key for key in input_dict if key in self._placing.plan]:
            weight = input_dict.pop(key)
            self._placing.quantize(key, weight[0] if isinstance(weight, list) else weight)
            missing_keys.discard(key)
        return input_dict

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        placing, self._placing = self._placing, None
        assert placing is not None
        while self._undo:
            self._undo.pop()()
        placing.finish({key: self._device(key) for key in placing.plan} if self.pre_quantized else None)
        update_record(model)
        return model

    # The loaded model

    def is_serializable(self, safe_serialization: object = None) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """This lets the Trainer take a model without adapters, whose unquantized parameters it then trains."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize(model, dtype)

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        update_record(model)
        is_plain = not isinstance(self.quantization_config, QuantizationConfig)
        tensors = model.state_dict()
        if any(hasattr(module, "share") for module in model.modules()):
            from .parallel import gathered

            tensors = gathered(model, tensors)
        tensors = checkpoint.saved_tensors(model, tensors, is_plain)
        _keep_packed_weights_whole(model, [key for key, _, _ in quantized_layers(model)], is_plain)
        return tensors, {}


def _is_parallel(model: Any) -> bool:
    config = getattr(model.config, "distributed_config", None)
    return any((getattr(config, f"{kind}_size", None) or 1) > 1 for kind in ("tp", "ep", "dp", "fsdp", "pp"))


def _is_under(key: str, name: str) -> bool:
    return name in ("", key) or key.startswith(f"{name}.")


def _saved_weights(model: Any, files: Any) -> dict[str, dict[str, Tensor]]:
    """The tensors of a checkpoint, by the names of the model's weights."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    own, ignored, groups = model.state_dict(), model._keys_to_ignore_on_load_unexpected or (), {}
    for key, group in checkpoint.by_weight(checkpoint.read_files(files)).items():
        renamed, _ = rename_source_key(key, renamings, [], model.base_model_prefix, own)
        key = key if key in own and renamed not in own else renamed
        if key in own or not any(re.search(pattern, key) for pattern in ignored):
            groups[key] = group
    return groups


def _keep_packed_weights_whole(model: Any, keys: list[str], is_plain: bool) -> None:
    """transformers saves weights in the layout of a model's first release, by cutting and joining them.

    That would ruin packed ones, so those steps are dropped. A marked checkpoint keeps the model's own names.
    """
    if Version(transformers.__version__).major < 5:
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightConverter

    if (steps := getattr(model, "_weight_conversions", None)) is None:
        steps = [
            each for each in get_model_conversion_mapping(model, add_legacy=False) if type(each) is not PrefixChange
        ]

    def is_harmless(step: Any) -> bool:
        if not isinstance(step, WeightConverter):
            return True
        if any(hasattr(operation, "hf_quantizer") for operation in step.operations):
            return False
        back = step.reverse_transform()
        return all(back.rename_source_key(key)[1] is None for key in keys)

    model._weight_conversions = [step for step in steps if is_plain and is_harmless(step)]
