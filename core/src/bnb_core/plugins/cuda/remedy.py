"""What to do when no plugin can be used."""

import sys
from collections.abc import Mapping

from ..errors import Cause
from .advice import OFFERED, install_command, obstacle, recommend
from .support import Support
from .versions import CudaVersion, parse, plugin_name, rank, toolkit_of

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
        keep = _older_torch(torch_cuda, capability, driver)
        if causes.get(toolkit) is Cause.DRIVER_TOO_OLD:
            return f"Update the NVIDIA driver{keep}.", None
        advice, command = _install(toolkit, causes)
        blocked = obstacle(toolkit, capability, driver)
        fits = f"bnb-{plugin_name(toolkit)} fits, but {blocked}."
        return f"{fits} Update the NVIDIA driver first{keep}. {advice}", command
    for toolkit in reversed(OFFERED):
        if not obstacle(toolkit, capability, driver):
            name = plugin_name(toolkit)
            command = f"{install_command(name)} && {_set(PIN_VARIABLE, name)}"
            return _run(f"bnb-{name}, of another CUDA major, would run here. Install and pin it", command)
    if any(not obstacle(toolkit, capability, None) for toolkit in OFFERED):
        return "The driver is too old for every plugin with code for this GPU. Update the NVIDIA driver.", None
    return f"No plugin has code for sm_{capability}: use another GPU, or keep to the reference path.", None


def _older_torch(torch_cuda: str, capability: int | None, driver: CudaVersion | None) -> str:
    """The way out for one who cannot update the driver, if there is one."""
    for toolkit in reversed(OFFERED):
        major = parse(toolkit)[0]
        if major < parse(torch_cuda)[0] and not obstacle(toolkit, capability, driver):
            return f" (or keep it, and install a torch built for CUDA {major} with bnb-{plugin_name(toolkit)})"
    return ""


def native_code(chosen: str, capability: int, driver: CudaVersion | None, usable: list[Support]) -> str:
    """How to get a cubin for a GPU that the `chosen` toolkit serves by PTX, if any plugin has one."""
    nearest = (*rank(chosen, OFFERED), *reversed(OFFERED))
    offered = [OFFERED[toolkit] for toolkit in nearest if not obstacle(toolkit, capability, driver)]
    for support in (*usable, *offered):
        if not support.target_for(capability).is_ptx:
            name, is_installed = plugin_name(support.toolkit), support in usable
            install = "" if is_installed else f"{install_command(name, again=support.toolkit == chosen)} && "
            return f" bnb-{name} has native code for it: {install}{_set(PIN_VARIABLE, name)}"
    return ""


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
