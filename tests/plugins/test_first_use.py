"""A real GPU's first operation, which chooses the plugin and loads its kernels, in the places where that is hardest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import older_card
from bnb_core.backends import selection
from bnb_core.backends.cuda.runtime import gpu as gpus
from bnb_core.cli.doctor.diagnosis import diagnose
from bnb_core.functional import dequantize_4bit, quantize_4bit
from bnb_core.plugins.cuda.table import KERNELS

pytestmark = pytest.mark.gpu


def in_a_fresh_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def on_a_side_stream(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        return work()


def in_a_graph(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    result.zero_()
    graph.replay()
    torch.cuda.synchronize()
    return result


@pytest.mark.parametrize("place", [in_a_fresh_thread, on_a_side_stream, in_a_graph])
def test_first_use(gpu, monkeypatch, place):
    packed, state = quantize_4bit(torch.randn(64, 256, device="cuda"), quant_type="nf4")
    expected = dequantize_4bit(packed, state)
    torch.cuda.synchronize()
    monkeypatch.setattr(gpus, "_gpus", {})
    monkeypatch.setattr(selection, "_chosen", {})
    result = place(lambda: dequantize_4bit(packed, state))
    torch.cuda.synchronize()
    assert gpus._gpus[0] not in (None, gpu)
    assert result.equal(expected)


def take_all_memory():
    """Leaves it in torch's cache, where the driver cannot have it."""
    held, size = [], 1 << 36
    while size >= 1 << 20:
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            size //= 2


@pytest.mark.whole_gpu
def test_first_use_when_torch_has_cached_all_memory(gpu, monkeypatch):
    x = torch.randn(64, 256, device="cuda")
    expected, _ = quantize_4bit(x, quant_type="nf4")
    monkeypatch.setattr(gpus, "_gpus", {})
    monkeypatch.setattr(selection, "_chosen", {})
    releases, release = [], torch.cuda.empty_cache
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: releases.append(release()))
    try:
        take_all_memory()
        assert torch.cuda.mem_get_info()[0] < 32 << 20  # the driver keeps a few megabytes back
        packed, _ = quantize_4bit(x, quant_type="nf4")
        # The driver may have some room left for code, but not for all of it.
        for name, (family, _) in KERNELS.items():
            if family.name in gpu.families:
                gpus._gpus[0].kernel(name)
    finally:
        release()
    assert packed.equal(expected)
    assert releases, "the driver never ran short, so this showed nothing"


def test_doctor_runs_every_family(gpu):
    findings = diagnose()
    assert (findings["problem"], findings["selected"], findings["trial"]) == (None, gpu.plugin.name, "passed")
    assert findings["gpus"][0]["evidence"]["families"] == sorted(gpu.families)
    assert findings["gpus"][0]["name"] == torch.cuda.get_device_name(0)
    assert findings["gpus"][0]["arch"] == f"sm_{older_card.architecture()}"
