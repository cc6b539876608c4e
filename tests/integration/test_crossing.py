"""Checkpoints cross both ways between us and the real bitsandbytes, which runs in its own process."""

import functools
import shutil

import pytest
import torch
from safetensors import safe_open

import bitsandbytes as bnb
from integration import causal_lm, crossing, upstream


def layout(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - it is no dict
        # The JSON's length depends on the digits of an offset.
        return {key: (each.get_dtype(), "quant_state" in key or each.get_shape()) for key, each in tensors.items()}


@pytest.fixture(scope="module")
def exchange(tmp_path_factory, pytestconfig):
    """For a device, what we and what upstream wrote, and made of the other's files."""

    @functools.cache
    def on(device):
        our_folder, their_folder = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
        ours = {"written": crossing.write(our_folder, device)}
        path = upstream.installed(pytestconfig.cache), upstream.TESTS
        command = "-m", crossing.__name__, their_folder, our_folder, device
        # A pin for our plugins may name a library that upstream lacks.
        upstream.run(*command, path=path, BNB_TEST_CAUSAL_LM=causal_lm.folder(), BNB_CUDA_VERSION="")
        theirs = torch.load(their_folder / "report.pt", weights_only=True)
        ours["read"] = crossing.read(their_folder, device)
        for side, folder in (ours, our_folder), (theirs, their_folder):
            side["layouts"] = {scheme: layout(folder / scheme) for scheme in crossing.SCHEMES}
            shutil.rmtree(folder)
        return ours, theirs

    return on


def test_each_process_had_the_library_meant(exchange, device):
    _, theirs = exchange(device)
    assert "+bnbcore" in bnb.__version__
    assert (theirs["versions"], theirs["core_was_used"]) == ((upstream.VERSION,) * 2, False)


def test_the_core_works_beside_upstream(exchange, device):
    assert exchange(device)[1]["core_works"]


@pytest.mark.parametrize("scheme", crossing.SCHEMES)
def test_models(exchange, device, scheme):
    ours, theirs = exchange(device)
    assert ours["layouts"][scheme] == theirs["layouts"][scheme]
    expected = theirs["written"][scheme]
    found = {
        "ours": ours["written"][scheme],
        "we read theirs": ours["read"][scheme],
        "they read ours": theirs["read"][scheme],
    }
    print(f"Perplexity of {scheme} on {device}: upstream {expected}, {found}")
    assert found == pytest.approx(dict.fromkeys(found, expected), rel=0.01)


@pytest.mark.parametrize("name", crossing.OPTIMIZERS)
@pytest.mark.parametrize("direction", ["to-upstream", "from-upstream"])
def test_optimizers_resume(exchange, device, name, direction):
    writer, reader = exchange(device)[:: 1 if direction == "to-upstream" else -1]
    for saved, unbroken, resumed in zip(*writer["written"][name], reader["read"][name], strict=True):
        gap = (resumed - unbroken).norm() / (unbroken - saved).norm()
        print(f"{name} {direction} on {device}: {gap:.4%} of the distance moved")
        assert gap < 0.01
