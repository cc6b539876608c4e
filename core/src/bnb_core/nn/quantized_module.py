"""What every module with a quantized `weight` shares."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .saved import load_module


class QuantizedModule(nn.Module):
    """Saves and loads `weight` through the two methods of a `Holder`, which each format supplies."""

    weight: Tensor

    def _saved_beside(self, name: str) -> dict[str, Tensor]:
        raise NotImplementedError

    def _load_weight(self, name: str, saved: dict[str, Any], assign: bool) -> list[str]:
        raise NotImplementedError

    def _sync_with_weight(self) -> None:
        """Bring the module's own record of the scales up to date. Hooks write to the weight alone."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._saved_beside("weight").items():
            destination[prefix + key] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        holders = {"weight": self} if "weight" in self._parameters else {}
        load_module(self, holders, super()._load_from_state_dict, *args, **kwargs)
        self._sync_with_weight()

    def _warn_unquantized(self, x: Tensor) -> None:
        """A call quantizes nothing for good: that would free memory which a captured graph or another module reads."""
        if x.is_meta or is_compiling():
            return
        advice = (
            "yet; call .to(device) on it, even on a CPU"
            if hasattr(self.weight, "_quantize")
            else "because its weight is a plain tensor, which another module may share. Use torch's layer here, or "
            "give this one a Params4bit or Int8Params of its own"
        )
        warnings.warn(f"This {type(self).__name__} is not quantized {advice}", stacklevel=5)
