"""Chooses the plugin for one GPU, and keeps the reason for every one that it passes over."""

import os
from dataclasses import dataclass

from .. import triton
from ..errors import Cause, Unusable
from .discovery import discover
from .plugin import Plugin
from .remedy import PIN_VARIABLE, native_code, remedy
from .versions import CudaVersion, plugin_name, rank, toolkit_of


def fallback() -> str:
    """What a problem says of the consequence, where nothing is pinned."""
    slower = f"the slower bnb-{triton.NAME}" if triton.find() else "its much slower reference path"
    return f", so bnb-core uses {slower}"


@dataclass(frozen=True)
class Candidate:
    """The verdict on an installed plugin: either `plugin` or `cause` is set."""

    name: str
    reason: str
    cause: Cause | None = None
    plugin: Plugin | None = None


@dataclass(frozen=True)
class Selection:
    """`problem` is one message with the cause and the fix, empty if there is none. `fix` is its command, if any.

    `note` is for a plugin that runs, but not at its best.
    """

    plugin: Plugin | None
    pinned: bool
    candidates: tuple[Candidate, ...]
    problem: str = ""
    fix: str | None = None
    note: str = ""


def select(torch_cuda: str | None, capability: int | None, driver: CudaVersion | None) -> Selection:
    """Take the pinned plugin, or else the first in rank that can run.

    `capability` is a number such as 90, and `driver` is the CUDA version that the driver supports; None skips that
    check. A torch without CUDA needs no plugin.
    """
    installed = discover()
    pin = os.environ.get(PIN_VARIABLE, "").strip()
    if pin:
        eligible = [toolkit for toolkit in installed if toolkit == toolkit_of(pin)]
        passed_over = Cause.NOT_PINNED, f"{PIN_VARIABLE} does not name it"
    else:
        eligible = rank(torch_cuda, installed) if torch_cuda else []
        passed_over = Cause.OTHER_MAJOR, f"torch uses {f'CUDA {torch_cuda}' if torch_cuda else 'no CUDA'}"
    judged = {toolkit: _judge(toolkit, capability, driver) for toolkit in eligible}
    cause, reason = passed_over
    others = [Candidate(plugin_name(toolkit), reason, cause) for toolkit in installed if toolkit not in judged]
    candidates = (*judged.values(), *others)

    plugin = next((candidate.plugin for candidate in candidates if candidate.plugin), None)
    if plugin and capability and plugin.manifest.support.target_for(capability).is_ptx:
        usable = [each.plugin.manifest.support for each in candidates if each.plugin]
        note = (
            f"bnb-{plugin.name} has no native code for sm_{capability}, so the driver compiles its PTX at first use, "
            f"which is slow.{native_code(usable[0].toolkit, capability, driver, usable)}"
        )
        return Selection(plugin, bool(pin), candidates, note=note)
    if plugin or not (pin or torch_cuda):
        return Selection(plugin, bool(pin), candidates)
    causes = {toolkit: candidate.cause for toolkit, candidate in judged.items()}
    advice, fix = remedy(pin, torch_cuda, capability, driver, causes)
    return Selection(
        None, bool(pin), candidates, f"{_diagnosis(pin, torch_cuda, capability, candidates)} {advice}", fix
    )


def _judge(toolkit: str, capability: int | None, driver: CudaVersion | None) -> Candidate:
    try:
        plugin = Plugin.load(discover()[toolkit])
        plugin.manifest.support.check(capability, driver)
    except Unusable as error:
        return Candidate(plugin_name(toolkit), error.reason, error.cause)
    if capability is None:
        return Candidate(plugin.name, "its files are sound", plugin=plugin)
    target = plugin.manifest.support.target_for(capability)
    reason = f"the driver compiles its {target} PTX" if target.is_ptx else f"its {target} code fits"
    return Candidate(plugin.name, reason, plugin=plugin)


def _diagnosis(pin: str, torch_cuda: str | None, capability: int | None, candidates: tuple[Candidate, ...]) -> str:
    if not pin:
        gpu = f" on this sm_{capability} GPU" if capability else ""
        reasons = " ".join(f"bnb-{each.name} is skipped: {each.reason}." for each in candidates)
        reasons = reasons or "No plugin is installed."
        return f"No kernel plugin serves torch's CUDA {torch_cuda}{gpu}{fallback()}. {reasons}"
    toolkit = toolkit_of(pin)
    if toolkit is None:
        return f"{PIN_VARIABLE}={pin!r} is not a CUDA version."
    asked = f"{PIN_VARIABLE}={pin} asks for bnb-{plugin_name(toolkit)}"
    if toolkit in discover():
        return f"{asked}, which cannot run: {candidates[0].reason}."
    return f"{asked}, which is not installed (found: {', '.join(each.name for each in candidates) or 'none'})."
