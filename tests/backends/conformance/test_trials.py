"""The doctor's trials pass on every backend, and reach all its kernels."""

import re

import torch

from bnb_core.cli.doctor import trial
from triton_plugin import INTERPRETED


def test_the_doctor_finds_nothing(backend, device, monkeypatch):
    if INTERPRETED:  # which is slow, and has no bfloat16
        small = re.compile(r"(bits|rows|experts), float16|, 1?3 rows of float16|step, float")
        quick = [each for each in trial.trials() if small.search(f"{each.operation}, {each.case}")]
        monkeypatch.setattr(trial, "trials", lambda: quick)
    found = trial.evidence(backend, torch.empty(0, device=device).device)
    assert (found["failure"], found["not_run"]) == (None, [])
