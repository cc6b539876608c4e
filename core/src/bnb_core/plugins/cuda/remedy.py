"""What to do when no plugin can be used."""

import sys
from collections.abc import Mapping

from ..errors import Cause
from .advice import OFFERED, install_command, obstacle, recommend
from .versions import CudaVersion, plugin_name, toolkit_of

PIN_VARIABLE = "BNB_CUDA_VERSION"


def _set(variable: str, value: str) -> str:
    return f"set {variable}={value}" if sys.platform == "win32" else f"export {variable}={value}"


def remedy(
    pin: str,
    torch_cuda: str | None,
    capability: int | None,
    driver: CudaVersion | None,
    causes: Mapping[str, Cause | None],
) -> tuple[str, str | None]:
    """Advice, and the command that it ends with, if any. `causes` says why each eligible installed toolkit failed."""
    if pin:
        unpin = f"set {PIN_VARIABLE}=" if sys.platform == "win32" else f"unset {PIN_VARIABLE}"
        toolkit = toolkit_of(pin)
        if toolkit is None:
            return _run("Write it as 128, 12.8 or cu128, or let bnb-core choose", unpin)
        if toolkit in OFFERED and not obstacle(toolkit, capability, driver):
            return _install(toolkit, causes)
        update = "Update the NVIDIA driver, or let" if causes.get(toolkit) is Cause.DRIVER_TOO_OLD else "Let"
        return _run(f"{update} bnb-core choose a plugin", unpin)

    assert torch_cuda is not None
    if toolkit := recommend(torch_cuda, capability, driver):
        return _install(toolkit, causes)
    if toolkit := recommend(torch_cuda, capability):
        if causes.get(toolkit) is Cause.DRIVER_TOO_OLD:
            return "Update the NVIDIA driver.", None
        advice, command = _install(toolkit, causes)
        blocked = obstacle(toolkit, capability, driver)
        return f"bnb-{plugin_name(toolkit)} fits, but {blocked}. Update the NVIDIA driver first. {advice}", command
    for toolkit in reversed(OFFERED):
        if not obstacle(toolkit, capability, driver):
            name = plugin_name(toolkit)
            command = f"{install_command(name)} && {_set(PIN_VARIABLE, name)}"
            return _run(f"bnb-{name}, of another CUDA major, would run here. Install and pin it", command)
    if any(not obstacle(toolkit, capability, None) for toolkit in OFFERED):
        return "The driver is too old for every plugin with code for this GPU. Update the NVIDIA driver.", None
    return f"No plugin has code for sm_{capability}: use another GPU, or keep to the reference path.", None


def _install(toolkit: str, causes: Mapping[str, Cause | None]) -> tuple[str, str]:
    name = plugin_name(toolkit)
    command = install_command(name, again=toolkit in causes)
    where = ", in a clone of bnb-core" if command.endswith(f"./plugins/{name}") else ""
    if causes.get(toolkit) is Cause.NO_DECOMPRESSOR:
        rebuild = f"{_set('BNB_COMPRESS_MODE', 'speed')} && {command}"
        return _run(f"Use a Python with lzma, or build bnb-{name} from source without xz{where}", rebuild)
    if causes.get(toolkit) in (Cause.NO_CODE, Cause.DRIVER_TOO_OLD):
        return _run(f"Install the default build of bnb-{name}{where}", command)
    return _run(f"{'Reinstall' if toolkit in causes else 'Install'} bnb-{name}{where}", command)


def _run(advice: str, command: str) -> tuple[str, str]:
    return f"{advice}: {command}", command
