"""The doctor's findings, as plain data. `--json` prints them as they are."""

import dataclasses
import os
import platform
from typing import Any

from ..._version import __version__
from ...plugins import Selection, select, triton
from ...plugins.cpu import selection as cpu_selection
from ...plugins.cuda.remedy import PIN_VARIABLE
from ...plugins.cuda.versions import CudaVersion, dotted
from ...plugins.errors import Unusable
from .machine import Card, Driver, Torch, probe_driver, probe_torch

Findings = dict[str, Any]


def diagnose(
    torch_cuda: str | None = None, capability: int | None = None, driver: CudaVersion | None = None, bench: bool = False
) -> Findings:
    """Examine this machine. With a version or a capability, answer for one that differs so, and run nothing."""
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
        if torch.cuda and not (supposed or torch.error):
            verdict |= _nvidia_trial(verdict, f"cuda:{index}", bench)
        gpus.append({"name": card.name, "arch": card.capability and f"sm_{card.capability}", **verdict})

    others = [] if supposed else [_other_gpu(device, name, bench) for device, name in torch.other_gpus]
    cpu = None if supposed else _cpu(not torch.error, bench and not any(gpu["trial"] for gpu in (*gpus, *others)))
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
    problem = summary["problem"] or next((gpu["problem"] for gpu in others if gpu["problem"]), None)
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
        "other_gpus": others,
        "system": platform.platform(terse=True) + f", Python {platform.python_version()}",
    }


def _other_gpu(device: str, name: str, bench: bool) -> Findings:
    trial = _trial if _backend_pin() == "reference" else _triton_trial
    return {"device": device, "name": name, "problem": None} | trial(device, bench)


def _backend_pin() -> str:
    from ...backends.selection import pinned_kind

    return pinned_kind()


def _nvidia_trial(verdict: Findings, device: str, bench: bool) -> Findings:
    """By the backend that would serve the GPU. Where Triton only stands in, the missing plugin is still a problem."""
    pin = _backend_pin()
    if pin == triton.NAME:
        return {"fix": None, "note": None} | _triton_trial(device, bench)
    if verdict["selected"]:
        return _trial(device, bench)
    if pin in ("cuda", "reference") or not triton.find():
        return {}
    found = _triton_trial(device, bench)
    return found | {"problem": _joined(verdict["problem"], found["problem"])}


def _triton_trial(device: str, bench: bool) -> Findings:
    import torch

    from ...backends import Backend, using
    from ...backends.triton import attempt

    try:
        backend, problem = attempt(torch.device(device), True), None
        verdict = {"usable": True, "reason": str(backend), "cause": None}
    except Unusable as error:
        backend, problem = Backend(), f"bnb-{triton.NAME} cannot serve {device}: {error.reason}"
        verdict = {"usable": False, "reason": error.reason.partition(". Run: ")[0], "cause": error.cause}
    with using(backend, device):
        found = _trial(device, bench)
    return found | {"triton": verdict, "problem": _joined(found.get("problem"), problem)}


def _joined(*problems: str | None) -> str | None:
    return "\n\n".join(filter(None, problems)) or None


def _cpu(can_run: bool, bench: bool) -> Findings:
    selection = cpu_selection.select()
    found = {name: getattr(selection, name) for name in ("level", "levels", "reason", "cause", "fix")}
    if selection.is_broken:
        return found | {"problem": selection.problem, "trial": None}
    return found | {"problem": None, "trial": None} | (_trial("cpu", bench) if can_run else {})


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


def _trial(device: str, bench: bool) -> Findings:
    from . import bench as timed  # these need torch
    from .trial import examine

    evidence = examine(device)
    if evidence["failure"]:
        advice = "Please report this. Until it is fixed, BNB_CORE_BACKEND=reference runs plain PyTorch instead."
        problem = f"A trial on {device} failed: {evidence['failure']}."
        is_kernel = evidence["backend"] not in (None, "reference")
        return {"trial": "failed", "evidence": evidence, "problem": f"{problem} {advice}" if is_kernel else problem}
    found = {"trial": "passed", "evidence": evidence}
    try:
        return found | {"bench": timed.bench(device)} if bench else found
    except Exception as error:
        return found | {"problem": f"Timing on {device} failed: {type(error).__name__}: {error}"}
