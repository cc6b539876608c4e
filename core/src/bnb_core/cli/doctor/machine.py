"""What this machine has. Asks the driver itself, so that the answer does not depend on torch working."""

import contextlib
import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...plugins.cuda import driver
from ...plugins.cuda.versions import CudaVersion


@dataclass(frozen=True)
class Torch:
    """`error` says why torch cannot be imported. `other_gpus` has the device and the name of each of AMD or Intel.

    `other_build` names a build for those, such as "ROCm 6.4".
    """

    version: str | None = None
    cuda: str | None = None
    error: str | None = None
    other_gpus: tuple[tuple[str, str], ...] = ()
    other_build: str | None = None


@dataclass(frozen=True)
class Card:
    name: str
    capability: int | None


@dataclass(frozen=True)
class Driver:
    """`error` says why the driver shows no GPU."""

    cuda: CudaVersion | None = None
    cards: tuple[Card, ...] = ()
    error: str | None = None


def _other_build(build: dict[str, Any]) -> str | None:
    return f"ROCm {build['hip']}" if build.get("hip") else "XPU" if build.get("xpu") else None


def _name(module: Any, index: int) -> str:
    """ROCm gives many cards one name, so the architecture follows."""
    properties = module.get_device_properties(index)
    return ", ".join(filter(None, [properties.name, getattr(properties, "gcnArchName", None)]))


def probe_torch() -> Torch:
    try:
        import torch

        kinds = {"cuda": torch.cuda, "xpu": torch.xpu} if torch.version.hip else {"xpu": torch.xpu}
        others = tuple(
            (f"{kind}:{index}", _name(module, index))
            for kind, module in kinds.items()
            for index in range(module.device_count())
        )
        return Torch(str(torch.__version__), torch.version.cuda, None, others, _other_build(vars(torch.version)))
    except Exception as error:
        build = {}
        # Its version file can still say which plugin it would need.
        with contextlib.suppress(Exception):
            if (spec := importlib.util.find_spec("torch")) and spec.origin:
                build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
        reason = f"{type(error).__name__}: {error}"
        return Torch(build.get("__version__"), build.get("cuda"), reason, (), _other_build(build))


def probe_driver() -> Driver:
    version = None
    try:
        version = driver.version()
        devices = [driver.Device(index) for index in range(driver.device_count())]
        return Driver(version, tuple(Card(device.name, device.capability) for device in devices))
    except (OSError, driver.DriverError) as error:
        return Driver(version, error=str(error))
