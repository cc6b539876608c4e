"""Every path of the 4-bit product agrees with float64, wherever it is launched from."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bnb_core.cuda import matmul4
from bnb_core.cuda.matmul4_plan import Limits, Problem, candidates
from bnb_core.four_bit_types import FOUR_BIT_TYPES
from bnb_core.ops.checks import BLOCK_SIZES, FLOATS
from bnb_core.plugins.table.matmul4 import HOPPER, PORTABLE, TILINGS
from cuda_products import product

pytestmark = pytest.mark.gpu

RTX_SHARED_BYTES = 99 * 1024


@pytest.fixture(params=["best", "portable", "general"])
def gpu(gpu, request, monkeypatch):
    """The GPU as it is, as an RTX card would be served, and as one before sm_80 would."""
    if request.param != "best":
        hidden = {HOPPER} if request.param == "portable" else {HOPPER, PORTABLE}
        monkeypatch.setattr(gpu, "families", gpu.families - hidden)
        monkeypatch.setattr(gpu, "starts_early", False)
        monkeypatch.setattr(gpu, "shared_per_block", min(gpu.shared_per_block, RTX_SHARED_BYTES))
        monkeypatch.setattr(gpu, "shared_per_multiprocessor", gpu.shared_per_block + 1024)
    return gpu


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m", [1, 3, 8, 9, 24, 48, 100, 130, 700])
@pytest.mark.parametrize(
    ("n", "k"),
    [
        pytest.param(1536, 2048, id="round"),
        pytest.param(333, 576, id="odd-n-and-part-of-a-stage"),
        pytest.param(200, 96, id="blocks-cross-rows"),
        pytest.param(260, 136, id="k-multiple-of-8"),
        pytest.param(259, 77, id="rows-start-mid-byte"),
    ],
)
def test_shapes(gpu, n, k, m, dtype):
    case = product(m, n, k, dtype)
    case.check(case.run(gpu))


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("blocksize", BLOCK_SIZES)
@pytest.mark.parametrize("quant_type", FOUR_BIT_TYPES)
def test_formats(gpu, quant_type, blocksize, nested, m):
    case = product(m, 520, 1408, torch.float16, quant_type, blocksize, nested, bias=nested)
    case.check(case.run(gpu))


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: "-".join(map(str, tiling)))
@pytest.mark.parametrize(("n", "k"), [(9004, 1152), (404, 5248)])
def test_plans_that_other_shapes_would_choose(gpu, monkeypatch, tiling, n, k):
    m = tiling.tokens - 3
    limits = Limits(gpu.families, gpu.multiprocessors, gpu.shared_per_block, gpu.shared_per_multiprocessor)
    plans = [plan for plan in candidates(Problem(m, n, k, tiling.granule), limits) if plan.tiling == tiling]
    if tiling.family not in gpu.families:
        assert not plans
        return
    assert plans
    case = product(m, n, k, torch.float16, blocksize=tiling.granule)
    exact = case.exact()
    for plan in random.Random(0).sample(plans, min(len(plans), 24)):
        monkeypatch.setattr(matmul4, "_plan", lambda *_, plan=plan: plan)
        result = case.run(gpu)
        case.check(result, exact)
        # The next result reuses this memory, and must not pass by what is left in it.
        result.fill_(math.nan)


@pytest.mark.parametrize("m", [1, 20])
def test_unaligned_operands(gpu, m):
    case = product(m, 256, 512)
    x = torch.cat([case.x.new_zeros(1), case.x.flatten()])[1:].view(m, -1)
    packed = torch.cat([case.packed.new_zeros(1, 1), case.packed])[1:]
    case.check(case._replace(x=x).run(gpu))
    case.check(case._replace(packed=packed).run(gpu))


@pytest.mark.parametrize("m", [1, 20, 70])
def test_explicit_book(gpu, m):
    case = product(m, 256, 512, quant_type="fp4")
    book = torch.tensor(FOUR_BIT_TYPES["fp4"].values, device="cuda")
    case.check(matmul4.linear_4bit(gpu, *case._replace(quant_type="nf4"), book))


@pytest.mark.parametrize("k", [640, 576, 77])
@pytest.mark.parametrize("m", [5, 30, 70])
def test_nan_spoils_only_its_own_row_or_column(gpu, m, k):
    case = product(m, 300, k, nested=False)
    case.x[2, 0] = math.nan
    case.scales.absmax[(100 * k + k // 2) // 64] = math.nan
    assert torch.equal(case.run(gpu).isnan(), case.exact().isnan())


def test_large_weights_are_dequantized_in_strips(gpu, monkeypatch):
    monkeypatch.setattr(matmul4, "_STRIP", 20000)
    case = product(600, 777, 77)
    case.check(case.run(gpu))


@pytest.fixture(params=[1, 16, 64, 700])
def case(request):
    """Few rows and a long K, so that K gets split."""
    return product(request.param, 512, 8192)


def test_from_a_fresh_thread(gpu, case):
    expected = case.run(gpu)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(case.run, gpu).result(), expected)


def test_waits_for_its_own_stream(gpu, case):
    expected, late = case.run(gpu), case._replace(x=torch.zeros_like(case.x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000)
        late.x.copy_(case.x)
        assert torch.equal(late.run(gpu), expected)


def test_waits_for_the_product_before_it(gpu):
    cases = [product(m, 1024, 1024) for m in (1, 16, 64)]

    def chain(case, wait):
        for _ in range(6):
            case = case._replace(x=case.run(gpu))
            wait()
        return case.x

    graph = torch.cuda.CUDAGraph()
    expected = [chain(case, torch.cuda.synchronize) for case in cases]
    with torch.cuda.graph(graph):
        results = [chain(case, lambda: None) for case in cases]
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_two_graphs_at_once_repeat_bit_for_bit(gpu, case):
    cases = [case, case._replace(x=torch.zeros_like(case.x))]
    graphs, results = [torch.cuda.CUDAGraph() for _ in cases], []
    for each, graph in zip(cases, graphs, strict=True):
        each.run(gpu)
        with torch.cuda.graph(graph):
            results.append([each.run(gpu) for _ in range(20)])
    cases[1].x.normal_()
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    for each, outputs in zip(cases, results, strict=True):
        expected = each.run(gpu)
        each.check(expected)
        assert all(torch.equal(output, expected) for output in outputs)
