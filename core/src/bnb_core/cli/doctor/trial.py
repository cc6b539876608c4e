"""Runs the trials on a device's backend, and compares every result with that of the reference on the CPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend, backend_on
from ...backends.cuda.backend import CudaBackend
from ...formats.weight4 import Form4
from .trials import Operands, Trial, trials

_CPU = torch.device("cpu")
# NF4 keeps about 9% of error on normal data.
_MAX_ERROR = 0.12


def trial(device: str) -> str | None:
    """Run every trial on a device. Returns what went wrong, if anything did."""
    failure: str | None = examine(device)["failure"]
    return failure


def examine(device: str) -> dict[str, Any]:
    """The evidence, as plain data: the `backend`, its `operations`, the `families` that ran and any `failure`."""
    found: dict[str, Any] = {"backend": None, "operations": [], "families": [], "not_run": [], "failure": None}
    try:
        where = torch.empty(0, device=device).device
        _check_the_reference()
        if (backend := backend_on(where)).name == Backend.name and where == _CPU:
            _answers()  # there is nothing to compare them with
            return found | {"backend": backend.name}
        if isinstance(backend, CudaBackend):
            found["tuned"] = sorted(backend.matmul4.tuning.winners) if backend.matmul4.tuning else []
        found |= evidence(backend, where)
    except Exception as error:
        found["failure"] = f"{type(error).__name__}: {error}"
    return found


def _check_the_reference() -> None:
    x, restored = Operands(_CPU).normal(torch.float32, 64, 256), torch.empty(64, 256)
    Backend().dequantize_4bit(Backend().quantize_4bit(x, Form4("nf4", 64)), restored)
    if not (restored - x).norm() <= _MAX_ERROR * x.norm():
        raise ArithmeticError("the reference does not restore its input")


@functools.cache
def _answers() -> list[tuple[Trial, Sequence[Tensor]]]:
    return [(each, each.run(Backend(), Operands(_CPU))) for each in trials()]


def evidence(backend: Backend, device: torch.device) -> dict[str, Any]:
    used: set[str] = set()
    variants, ran, failures = backend.variants(used), set(), []
    operations: dict[str, dict[str, Any]] = {}
    for each, expected in _answers():
        row = operations.setdefault(
            each.operation, {"name": each.operation, "runs": 0, "failed": 0, "difference": 0.0, "families": []}
        )
        for name, variant in variants.items():
            used.clear()
            difference, fault = _attempt(each, variant, device, expected)
            ran |= used
            row["runs"] += 1
            row["families"] = sorted({*row["families"], *used})
            row["difference"] = max(row["difference"], difference)
            if fault:
                row["failed"] += 1
                by = f" by {', '.join(sorted(used))}" if used else ""
                failures.append(f"{each.operation} ({', '.join(filter(None, [each.case, name]))}){by} {fault}")
    # A kernel that faults spoils its process, so the first failure says the most.
    more = f", and {len(failures) - 1} more runs failed" if len(failures) > 1 else ""
    return {
        "backend": backend.name,
        "operations": list(operations.values()),
        "families": sorted(ran),
        "not_run": sorted(backend.families - ran),
        "failure": failures[0] + more if failures else None,
    }


def _attempt(each: Trial, backend: Backend, device: torch.device, expected: Sequence[Tensor]) -> tuple[float, str]:
    """The largest finite difference, and what is wrong, if anything is."""
    try:
        results = each.run(backend, Operands(device))
        differences = [_difference(*pair) for pair in zip(results, expected, strict=True)]
    except Exception as error:
        return 0.0, f"raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if not all(map(math.isfinite, differences)):
        return 0.0, "gave values that are not finite"
    worst = max(differences)
    return worst, f"differs from the reference by {worst:.2g} of the largest value" if worst > each.tolerance else ""


def _difference(result: Tensor, expected: Tensor) -> float:
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        raise TypeError(f"{result.dtype} {tuple(result.shape)} is not {expected.dtype} {tuple(expected.shape)}")
    return float((result.cpu().double() - expected.double()).abs().max() / expected.double().abs().max())
