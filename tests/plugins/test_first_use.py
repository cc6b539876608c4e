"""A real GPU's first operation, which chooses the plugin and loads its kernels, in the places where that is hardest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bnb_core.backends import selection
from bnb_core.backends.cuda.runtime import gpu as gpus
from bnb_core.cli.doctor.diagnosis import diagnose
from bnb_core.functional import dequantize_4bit, quantize_4bit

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


def test_doctor_runs_a_kernel(gpu):
    findings = diagnose()
    assert (findings["problem"], findings["selected"], findings["trial"]) == (None, gpu.plugin.name, "passed")
    assert findings["gpus"][0]["name"] == torch.cuda.get_device_name(0)
    assert findings["gpus"][0]["arch"] == "sm_{}{}".format(*torch.cuda.get_device_capability(0))
