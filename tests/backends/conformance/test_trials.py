"""The doctor's trials pass on every backend, and reach all its kernels."""

import torch

from bnb_core.cli.doctor.trial import evidence


def test_the_doctor_finds_nothing(backend, device):
    found = evidence(backend, torch.empty(0, device=device).device)
    assert (found["failure"], found["not_run"]) == (None, [])
