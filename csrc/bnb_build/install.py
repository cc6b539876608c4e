"""Build the plugins that fit this machine, for its CPU and its GPUs alone, and install them into this environment."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bnb_core.cli.doctor.machine import Driver, probe_driver, probe_torch
from bnb_core.plugins.cuda.advice import OFFERED, obstacle
from bnb_core.plugins.cuda.remedy import PIN_VARIABLE
from bnb_core.plugins.cuda.versions import plugin_name, rank, toolkit_of

from .cpu.platforms import PLATFORMS
from .cpu.plugin import this_platform

_WITHOUT_CUDA = "12.8"
_WITHOUT_GPU = "90"


def fitting(torch_cuda: str | None, driver: Driver) -> tuple[str, str]:
    """The plugin's name and architectures. If none fits, it is the nearest, about which the doctor says why."""
    pin = toolkit_of(os.environ.get(PIN_VARIABLE, ""))
    toolkits = [pin] if pin in OFFERED else rank(torch_cuda or _WITHOUT_CUDA, OFFERED) or [_WITHOUT_CUDA]

    def served(toolkit: str) -> list[int]:
        capabilities = (card.capability for card in driver.cards)
        return [each for each in capabilities if each and not obstacle(toolkit, each, driver.cuda)]

    toolkit = max(toolkits, key=lambda toolkit: len(served(toolkit)))
    archs = sorted({OFFERED[toolkit].target_for(capability).arch for capability in served(toolkit)})
    return plugin_name(toolkit), " ".join(archs) or _WITHOUT_GPU


def main() -> int:
    if this_platform() not in PLATFORMS:
        print(f"There are no CPU kernels for {this_platform()}, so the reference will serve the CPU.")
    elif status := _install("cpu"):
        return status
    driver, torch = probe_driver(), probe_torch()
    if torch.other_build:
        return _install("triton")
    if not (driver.cards or os.environ.get(PIN_VARIABLE) or os.environ.get("BNB_CUDA_ARCHS")):
        print(f"There is no NVIDIA GPU, so no CUDA plugin is built. To build one all the same, set {PIN_VARIABLE}.")
        return 0
    name, archs = fitting(torch.cuda, driver)
    os.environ.setdefault("BNB_CUDA_ARCHS", archs)
    return _install(name)


def _install(name: str) -> int:
    source = Path(__file__).parents[2] / "plugins" / name
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, str(source)]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--force-reinstall"]
        return subprocess.call(build) or subprocess.call([*install, *Path(folder).glob("*.whl")])


if __name__ == "__main__":
    sys.exit(main())
