"""Threads, forks, long runs and huge tensors."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest
import torch

import bnb_core.functional as F
from bnb_core import nn, optim
from bnb_core.backends.cuda.runtime import gpu as gpus
from bnb_core.formats import codebooks
from bnb_core.ops.gather import gather_4bit

THREADS = 8


def everything(device, seed):
    """The results of every kind of operation, on data of its own. Sizes differ, so seeds take different kernels."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (256, 512), (1 + 9 * seed, 512), (256, 512)
    weight, x, grad = (torch.randn(shape, generator=generator).bfloat16().to(device) for shape in shapes)
    packed, state = F.quantize_nf4(weight, compress_statistics=True)
    rows = torch.arange(seed + 1, device=device)
    results = [gather_4bit(rows, packed, state.shape, "nf4", x.dtype, *state.scales())]
    results += F.dequantize_4bit(packed, state), F.dequantize_blockwise(*F.quantize_blockwise(weight))
    param = torch.nn.Parameter(weight.clone())
    param.grad, optimizer = grad, optim.AdamW8bit([param], lr=0.1)
    for _ in range(5):
        results += F.matmul_4bit(x, packed, state), F.matmul(x, weight, threshold=3.0)
        optimizer.step()
    return [result.cpu() for result in (*results, param.detach())]


def test_eight_threads_on_eight_streams_from_first_use(device, monkeypatch):
    expected = [everything(device, seed) for seed in range(THREADS)]
    monkeypatch.setattr(gpus, "_gpus", {})
    monkeypatch.setattr(codebooks, "_shared", {})
    start = threading.Barrier(THREADS, timeout=60)

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            start.wait()
            return everything(device, seed)

    with ThreadPoolExecutor(THREADS) as pool:
        torch.testing.assert_close(list(pool.map(work, range(THREADS))), expected, rtol=0, atol=0)


FORK = """
import multiprocessing, sys, torch
from bnb_core import functional as F, nn, optim
from bnb_core.backends.cuda.runtime.gpu import gpu_for

def work():
    x = torch.ones(64, device=sys.argv[1])
    assert F.dequantize_4bit(*F.quantize_4bit(x)).equal(x)
    assert (gpu_for(x) is not None) == x.is_cuda

child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_after_the_import_works(device):
    subprocess.run([sys.executable, "-c", FORK, device], check=True, timeout=120)


@torch.no_grad()
def test_many_calls_leak_nothing(device):
    """A hundred thousand on a GPU. The reference is slower, and gets enough to show one object kept by any call."""
    x, rows = torch.randn(2, 64, device=device, dtype=torch.bfloat16), torch.arange(2, device=device)
    four, table = nn.LinearNF4(64, 64).to(device), nn.EmbeddingNF4(64, 64).to(device)
    eight = nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=2.0).to(device)
    param = torch.nn.Parameter(torch.ones(4096, device=device))
    param.grad, optimizer = torch.ones_like(param), optim.AdamW8bit([param])
    calls = [lambda: four(x)] * 14 + [lambda: eight(x)] * 3
    calls += lambda: table(rows), lambda: F.dequantize_4bit(*F.quantize_4bit(x)), optimizer.step

    def usage_after(rounds):
        for call in calls * rounds:
            call()
        gc.collect()
        # Python's cache of attribute look-ups keeps thousands of names.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        objects, resident = sys.getallocatedblocks(), psutil.Process().memory_info().rss
        if device == "cpu":
            return objects, resident, 0, 0
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return objects, resident, torch.cuda.memory_allocated(), total - free

    rounds = 5000 if device == "cuda" else 300
    before, after = usage_after(rounds // 10), usage_after(rounds)
    objects, resident, tensors, driver = (late - early for early, late in zip(before, after, strict=True))
    assert objects < rounds // 2
    assert resident < 8 << 20
    assert tensors <= 0
    assert driver < 8 << 20


@pytest.mark.gpu
def test_block_formats_beyond_two_billion_elements(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GB of GPU memory")
    big = torch.randn(2**19 + 256, 4096, dtype=torch.bfloat16, device="cuda")
    end = slice(-256, None)
    assert torch.equal(
        F.dequantize_blockwise(*F.quantize_blockwise(big))[end], F.dequantize_blockwise(*F.quantize_blockwise(big[end]))
    )
    packed, state = F.quantize_nf4(big)
    tail = F.dequantize_4bit(*F.quantize_nf4(big[end]))
    assert torch.equal(F.dequantize_4bit(packed, state)[end], tail)
    rows = torch.arange(len(big), device="cuda")[end]
    assert torch.equal(gather_4bit(rows, packed, state.shape, "nf4", big.dtype, *state.scales()), tail)
    for m, dtype in *((m, torch.bfloat16) for m in (1, 40, 600, 2100)), (1, torch.float32):
        expected = big[:m].double() @ tail.double().T
        found = F.matmul_4bit(big[:m].to(dtype), packed, state)[:, end]
        assert (found - expected).norm() < 0.01 * expected.norm()
    del big, packed, state, found
    torch.cuda.empty_cache()
