"""The doctor's findings, as plain data. `--json` prints them as they are."""

import dataclasses
import os
from typing import Any

from ..._version import __version__
from ...plugins import Selection, select
from ...plugins.cpu import selection as cpu_selection
from ...plugins.cuda.remedy import PIN_VARIABLE
from ...plugins.cuda.versions import CudaVersion, dotted
from .machine import Card, Driver, Torch, probe_driver, probe_torch

Findings = dict[str, Any]


def diagnose(
    torch_cuda: str | None = None, capability: int | None = None, driver: CudaVersion | None = None
) -> Findings:
    """Examine this machine. With any argument, answer for one that differs in that way, and run nothing."""
    supposed = bool(torch_cuda or capability or driver)
    torch = Torch(cuda=torch_cuda) if torch_cuda else probe_torch()
    found = Driver() if capability and driver else probe_driver()
    cards = found.cards
    if capability or (supposed and not cards):
        cards = (Card("supposed", capability),)
    driver = driver or found.cuda

    gpus = []
    for index, card in enumerate(cards):
        verdict = _verdict(select(torch.cuda, card.capability, driver))
        if verdict["selected"] and torch.cuda and not (supposed or torch.error):
            verdict |= _trial(f"cuda:{index}")
        gpus.append({"name": card.name, "arch": card.capability and f"sm_{card.capability}", **verdict})

    cpu = None if supposed else _cpu(can_run=not torch.error)
    if gpus:
        # With several GPUs, the summary is that of the first one in trouble.
        summary = next((gpu for gpu in gpus if gpu["problem"]), gpus[0])
    else:
        selection = select(torch.cuda, None, None)
        summary = _verdict(selection)
        if not selection.pinned:
            summary["problem"] = None  # without a GPU, no plugin is missed
        summary["trial"] = cpu and cpu["trial"]
    if cpu and cpu["problem"] and not summary["problem"]:
        summary = summary | {"problem": cpu["problem"], "fix": cpu["fix"]}
    problem = summary["problem"]
    if torch.error:
        problem = f"torch cannot be imported ({torch.error}). Reinstall it. {problem or ''}".strip()
    return {
        "ok": not problem,
        **{key: summary[key] for key in ("selected", "candidates", "fix", "note", "trial")},
        "problem": problem,
        "core": __version__,
        "pin": os.environ.get(PIN_VARIABLE, "").strip() or None,
        "torch": dataclasses.asdict(torch),
        "driver": {"cuda": driver and dotted(driver), "error": None if supposed else found.error},
        "cpu": cpu,
        "gpus": gpus,
    }


def _cpu(can_run: bool) -> Findings:
    selection = cpu_selection.select()
    found = {name: getattr(selection, name) for name in ("level", "levels", "reason", "cause", "fix")}
    if selection.is_broken:
        return found | {"problem": selection.problem, "trial": None}
    return found | {"problem": None, "trial": None} | (_trial("cpu") if can_run else {})


def _verdict(selection: Selection) -> Findings:
    return {
        "selected": selection.plugin and selection.plugin.name,
        "candidates": [
            {"name": each.name, "usable": each.plugin is not None, "reason": each.reason, "cause": each.cause}
            for each in selection.candidates
        ],
        "problem": selection.problem or None,
        "fix": selection.fix,
        "note": selection.note or None,
        "trial": None,
    }


def _trial(device: str) -> Findings:
    from .trial import trial  # needs torch

    if failure := trial(device):
        return {"trial": "failed", "problem": f"Quantizing on {device} failed: {failure}"}
    return {"trial": "passed"}
