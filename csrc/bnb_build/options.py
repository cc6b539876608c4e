"""A plugin's build options, from its pyproject.toml and the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bnb_core.plugins.cuda.support import Support
from bnb_core.plugins.cuda.versions import parse

from .errors import BuildError

COMPRESS_MODES = ("none", "speed", "balance", "size")
COMPRESSORS = ("host", "toolkit")

_KEYS = {"path", "toolkit", "lowest-driver", "archs", "compress-mode", "compressor"}
_FIRST_TOOLKIT_WITH_MODES = (12, 8)
# The first driver that can unpack nvFatbin's `balance` and `size`, and the CUDA version that it supports.
_FIRST_DRIVER_WITH_MODES = (550, "12.4")


@dataclass(frozen=True)
class Options:
    support: Support
    compressor: str
    compress_mode: str

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Options:
        """`config` is the hook's table in pyproject.toml. The environment supersedes it."""
        if unknown := config.keys() - _KEYS:
            raise BuildError(f"Unknown build option {min(unknown)!r}. The options are: {', '.join(sorted(_KEYS))}.")
        default = Support.of(config)
        toolkit, driver = default.toolkit, (default.lowest_driver, default.lowest_driver_cuda)
        mode = _choice("BNB_COMPRESS_MODE", "compress-mode", config, COMPRESS_MODES, default="size")
        compressor = _choice("BNB_COMPRESSOR", "compressor", config, COMPRESSORS, default="host")
        if compressor == "toolkit":
            if parse(toolkit) < _FIRST_TOOLKIT_WITH_MODES:
                raise BuildError(
                    f"CUDA {toolkit} has no compress-mode option, which came with 12.8. Use the host compressor."
                )
            if mode in ("balance", "size"):
                driver = max(driver, _FIRST_DRIVER_WITH_MODES)
        return cls(Support(toolkit, _archs(default.archs), *driver), compressor, mode)


def _choice(variable: str, key: str, config: Mapping[str, Any], choices: Sequence[str], default: str) -> str:
    value = (os.environ.get(variable, "").strip() or str(config.get(key, default))).lower()
    if value not in choices:
        raise BuildError(f"{key} ({variable}) is {value!r}, but must be one of: {', '.join(choices)}.")
    return value


def _archs(offered: Sequence[str]) -> tuple[str, ...]:
    """The subset that BNB_CUDA_ARCHS names. `90`, `90a`, `sm_90` and `9.0` all mean the plugin's own Hopper target."""
    if not offered:
        raise BuildError("archs is empty. List at least one architecture, such as 80.")
    by_number = {arch.removesuffix("a"): arch for arch in offered}
    chosen = set()
    for word in re.findall(r"[^\s,;]+", os.environ.get("BNB_CUDA_ARCHS", "")):
        number = word.lower().removeprefix("sm_").removesuffix("a").replace(".", "")
        if number not in by_number:
            raise BuildError(f"BNB_CUDA_ARCHS names {word!r}, but must be a subset of: {' '.join(offered)}.")
        chosen.add(by_number[number])
    return tuple(arch for arch in offered if arch in chosen or not chosen)
