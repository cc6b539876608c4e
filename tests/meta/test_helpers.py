"""The small things that only the meta-package has."""

import pytest
import torch

import bitsandbytes as bnb
import bitsandbytes.functional as F


def test_is_on_gpu(device):
    x = torch.ones(1, device=device)
    assert F.is_on_gpu([x, None, x + 1])
    with pytest.raises(RuntimeError, match="and meta"):
        F.is_on_gpu([x, x.to("meta")])


def test_get_ptr():
    x = torch.ones(4)
    assert F.get_ptr(x[1:]).value == x.data_ptr() + 4
    assert F.get_ptr(None) is None


def test_facts_about_the_machine():
    if torch.version.hip is None and not torch.xpu.is_available():
        backend = "CUDA" if torch.cuda.is_available() else "CPU"
        facts = bnb.cextension.BNB_BACKEND, bnb.cextension.HIP_ENVIRONMENT, bnb.cextension.ROCM_GPU_ARCH
        assert facts == (backend, False, "unknown")
    assert not F.has_avx512bf16() or torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert torch.equal(F.name2qmap["dynamic"], F.quantize_blockwise(torch.ones(64))[1].code)


@pytest.mark.gpu
def test_sync_gpu_waits(gpu):
    x = torch.ones(4096, 4096, device="cuda")
    bnb.utils.sync_gpu(x @ x @ x)
    assert torch.cuda.current_stream().query()


def test_replace_linear():
    inner = torch.nn.ModuleDict({"proj": torch.nn.Linear(8, 2, bias=False), "lm_head": torch.nn.Linear(2, 2)})
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), inner)
    old, finished = model[0], []
    old.finish = finished.append
    assert bnb.utils.replace_linear(model, bnb.nn.Linear8bitLt, ["lm_head"], True, "finish") is model
    assert [type(each).__name__ for each in (model[0], *inner.values())] == ["Linear8bitLt", "Linear8bitLt", "Linear"]
    assert (model[0].weight is old.weight, inner["proj"].bias, finished) == (True, None, [old])
    x = torch.randn(3, 4)
    torch.testing.assert_close(model[0](x), old(x), atol=0.03, rtol=0)
