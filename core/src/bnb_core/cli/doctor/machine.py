"""What this machine has. Asks the driver itself, so that the answer does not depend on torch working."""

import contextlib
import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

from ...plugins.cuda import driver
from ...plugins.cuda.versions import CudaVersion


@dataclass(frozen=True)
class Torch:
    """`error` says why torch cannot be imported. `other_gpus` has the device and the name of each of AMD or Intel."""

    version: str | None = None
    cuda: str | None = None
    error: str | None = None
    other_gpus: tuple[tuple[str, str], ...] = ()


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


def probe_torch() -> Torch:
    try:
        import torch

        kinds = {"cuda": torch.cuda, "xpu": torch.xpu} if torch.version.hip else {"xpu": torch.xpu}
        others = tuple(
            (f"{kind}:{index}", module.get_device_name(index))
            for kind, module in kinds.items()
            for index in range(module.device_count())
        )
        return Torch(str(torch.__version__), torch.version.cuda, other_gpus=others)
    except Exception as error:
        build = {}
        # Its version file can still say which plugin it would need.
        with contextlib.suppress(Exception):
            if (spec := importlib.util.find_spec("torch")) and spec.origin:
                build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
        return Torch(build.get("__version__"), build.get("cuda"), f"{type(error).__name__}: {error}")


def probe_driver() -> Driver:
    version = None
    try:
        version = driver.version()
        devices = [driver.Device(index) for index in range(driver.device_count())]
        return Driver(version, tuple(Card(device.name, device.capability) for device in devices))
    except (OSError, driver.DriverError) as error:
        return Driver(version, error=str(error))
