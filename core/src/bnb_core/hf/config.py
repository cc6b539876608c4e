"""What a user passes to `from_pretrained`, and which weights it picks."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..functional.four_bit import DEFAULT_BLOCKSIZE
from ..models.layer_formats import Format, FourBit
from ..models.layer_search import expert_projections, find_experts, find_layers, matches
from ..models.methods import check_method
from ..ops.checks import check_choice
from .description import METHOD, VERSION, Plan, as_json, check_version, from_options, marked_plan, to_options

_NAMED: dict[str, dict[str, Any]] = {
    "nf4": {"bits": 4, "quant_type": "nf4"},
    "fp4": {"bits": 4, "quant_type": "fp4"},
    "int8": {"bits": 8},
}


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """Quantizes a transformers model while it loads, one tensor at a time. The options are `bnb_core.quantize`'s.

    `formats` maps patterns, which match as those of `skip` do, to "nf4", "fp4", "int8" or a dictionary of options.
    The first that matches counts, and the options that it leaves out are those given here. `method` is "nearest"
    or "search", and applies to all that gets 4 bits.
    """

    # A saved model's own description, which takes the place of the options: one of the entries of `description`.
    modules: dict[str, Any] | None = None
    plain: dict[str, Any] | None = None

    def __init__(
        self,
        *,
        bits: int = 4,
        method: str = "nearest",
        quant_type: str = "nf4",
        blocksize: int = DEFAULT_BLOCKSIZE,
        compress_statistics: bool = True,
        compute_dtype: torch.dtype | str | None = None,
        quant_storage: torch.dtype | str = torch.uint8,
        threshold: float = 6.0,
        skip: str | Iterable[str] = (),
        quantize_head: bool = False,
        formats: Mapping[str, str | Mapping[str, Any]] | None = None,
    ) -> None:
        self.quant_method: Any = METHOD
        self.bits, self.threshold = bits, threshold
        self.quant_type, self.blocksize, self.compress_statistics = quant_type, blocksize, compress_statistics
        self.compute_dtype, self.quant_storage = compute_dtype, quant_storage
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.quantize_head = quantize_head
        self.formats = dict(formats or {})
        self.method = method
        default, forms = self._forms()
        if method == "calibrated":
            raise ValueError("Calibrating needs the whole model; load it, and pass that method to bnb_core.quantize")
        check_method(method, 4 if any(isinstance(each, FourBit) for each in (default, *forms.values())) else 8, None)

    def _forms(self) -> tuple[Format, dict[str, Format]]:
        """The default format, and that of each pattern."""
        not_options = "quant_method", "method", "skip", "quantize_head", "formats", "modules", "plain"
        default = from_options({name: value for name, value in vars(self).items() if name not in not_options})
        forms = {}
        for pattern, options in self.formats.items():
            if not isinstance(options, Mapping):
                check_choice(f"The format of {pattern!r}, if it is no dictionary of options,", options, _NAMED)
                options = _NAMED[options]
            inherited = to_options(default) if options.get("bits", self.bits) == self.bits else {}
            forms[pattern] = from_options({**inherited, **options})
        return default, forms

    def to_dict(self) -> dict[str, Any]:
        entry = {"quant_method": METHOD, "version": VERSION}
        if self.modules is not None or self.plain is not None:
            return entry | ({"plain": self.plain} if self.modules is None else {"modules": self.modules})
        default, forms = self._forms()
        # A list, because config.json sorts its keys and the order counts.
        formats = [[pattern, to_options(form)] for pattern, form in forms.items()]
        choice = {"method": self.method, "skip": self.skip, "quantize_head": self.quantize_head, "formats": formats}
        return entry | as_json(to_options(default)) | choice

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        check_version(config_dict)
        options = {name: value for name, value in config_dict.items() if name not in ("quant_method", "version")}
        saved: dict[str, Any] = {name: options.pop(name) for name in ("modules", "plain") if name in options}
        config = cls(**options)
        vars(config).update(saved)
        unused = config.update(**kwargs)  # type: ignore[no-untyped-call]
        return (config, unused) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationConfig) and self.to_dict() == other.to_dict()

    def plan(self, model: nn.Module) -> Plan:
        """The weights of an unquantized model that are to be quantized, with their formats."""
        if self.modules is not None:
            return marked_plan(model, self.modules)
        default, forms = self._forms()
        # While a model loads, its ties are only declared.
        tied = {name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
        groups = find_layers(model, self.skip, self.quantize_head, default.bits)
        layers = [f"{name}.weight" for names in groups for name in names]
        stacks = {
            name: [f"{name}.{stack}" for stack in expert_projections(model.get_submodule(name))]
            for names in find_experts(model, self.skip)
            for name in names
        }
        keys = [*layers, *(key for pair in stacks.values() for key in pair)]
        if unused := [pattern for pattern in forms if not any(matches(key, pattern) for key in keys)]:
            warnings.warn(f"No layer to quantize matches {unused} in formats; see model.named_modules()", stacklevel=2)

        def choices(key: str) -> list[Format]:
            return [*(form for pattern, form in forms.items() if matches(key, pattern)), default]

        plan = {key: choices(key)[0] for key in layers if key not in tied}
        for pair in stacks.values():
            possible = {key: [form for form in choices(key) if isinstance(form, FourBit)] for key in pair}
            if all(possible.values()):
                plan |= {key: found[0] for key, found in possible.items()}
        if refused := [key for pair in stacks.values() for key in pair if plan.get(key) != choices(key)[0]]:
            outcome = "get 4 bits" if refused[0] in plan else "stay unquantized"
            warnings.warn(f"Fused experts, such as {refused[0]!r}, cannot be int8, so they {outcome}", stacklevel=2)
        return plan
