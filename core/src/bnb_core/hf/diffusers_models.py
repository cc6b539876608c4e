"""Quantized models of diffusers, which has no registry of quantizers."""

import json
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers.quantizers.base import DiffusersQuantizer
from huggingface_hub import snapshot_download
from torch.types import Device

from ..models.dequantization import dequantize
from ..models.layer_search import matches
from . import checkpoint
from .description import METHOD, check_version, is_plain, marked_plan, plain_plan
from .placing import Placing
from .records import update_record

_WEIGHTS = "diffusion_pytorch_model"


class Quantizer(DiffusersQuantizer):
    """Lets diffusers save and dequantize a model that is quantized already."""

    is_serializable = is_trainable = is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model

    def dequantize(self, model: Any) -> Any:
        return dequantize(model)


def load(
    model_class: Any,
    name_or_path: Any,
    *,
    subfolder: str = "",
    dtype: torch.dtype | None = None,
    device: Device = "cpu",
    **hub_options: Any,
) -> Any:
    folder = Path(name_or_path)
    if not folder.is_dir():
        patterns = [str(Path(subfolder, pattern)) for pattern in ("config.json", f"{_WEIGHTS}*")]
        folder = Path(snapshot_download(str(name_or_path), allow_patterns=patterns, **hub_options))
    folder /= subfolder
    config = dict(model_class.load_config(folder))
    entry = config.pop("quantization_config", None) or {}
    if not is_plain(entry) and entry.get("quant_method") != METHOD:
        raise ValueError(
            f"{name_or_path} was not quantized by bitsandbytes or bnb-core; use diffusers' from_pretrained"
        )
    check_version(entry)
    with init_empty_weights():
        model = model_class.from_config(config)
    tensors = checkpoint.read_files(_files(folder))
    groups = checkpoint.by_weight(tensors)
    stored = {key for key, group in groups.items() if checkpoint.is_quantized(group)}
    plan = plain_plan(model, entry, stored) if is_plain(entry) else marked_plan(model, entry["modules"])
    placing = Placing(model, plan)
    placing.read(groups)

    def placed(key: str) -> torch.Tensor:
        stays = not tensors[key].is_floating_point() or any(matches(key, p) for p in model._keep_in_fp32_modules or ())
        return tensors[key].to(device, None if stays else dtype, copy=True)

    result = model.load_state_dict({key: placed(key) for key in groups if key not in plan}, strict=False, assign=True)
    if missing := [key for key in result.missing_keys if key not in plan]:
        raise ValueError(f"The checkpoint lacks {missing[0]}. It is incomplete, or config.json describes another model")
    placing.finish(dict.fromkeys(plan, device))
    update_record(model.to(device).eval())
    return model


def _files(folder: Path) -> list[Path]:
    for suffix in "safetensors", "bin":
        if (index := folder / f"{_WEIGHTS}.{suffix}.index.json").exists():
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        if (file := folder / f"{_WEIGHTS}.{suffix}").exists():
            return [file]
    raise FileNotFoundError(f"{folder} has no {_WEIGHTS}.safetensors; pass the folder that save_pretrained wrote")
