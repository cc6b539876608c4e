"""A new family of kernels must not escape the doctor. Give it a trial in cli/doctor/trials.py."""

import pytest
import torch

from bnb_core.cli.doctor.trials import Operands, trials
from bnb_core.plugins.cuda.table import FAMILIES, KERNELS
from plugins import mock_driver as mocks

# Capability and multiprocessors.
CARDS = {"V100": (70, 80), "T4": (75, 40), "RTX-3060": (86, 28), "H100": (90, 132), "RTX-5090": (120, 170)}


@pytest.mark.parametrize("card", CARDS)
def test_the_trials_launch_every_family(mocked, mock_driver, monkeypatch, card):
    capability, multiprocessors = CARDS[card]
    monkeypatch.setattr(mocks, "MULTIPROCESSORS", multiprocessors)
    monkeypatch.setitem(mocks.SHARED_KIB, 120, 99)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    backend, used = mocked(capability), set()
    variants = backend.variants(used)
    for trial in trials():
        if "float32" not in trial.case:
            for variant in variants.values():
                trial.run(variant, Operands(torch.device("cpu")))
    assert {KERNELS[launch.kernel][0].name for launch in mock_driver.launches} == used == backend.families


def test_those_cards_have_every_family():
    archs = ["90a" if capability == 90 else str(capability) for capability, _ in CARDS.values()]
    assert [name for name, family in FAMILIES.items() if not any(map(family.builds_for, archs))] == []
