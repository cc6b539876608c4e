"""The product of many tokens and the transposed product agree with float64, by every plan."""

import math

import pytest
import torch

from backends.cuda.products import product, routed
from bnb_core import functional as F
from bnb_core.backends import using
from bnb_core.backends.cuda.matmul4.large_plan import SHARINGS, LargePlan
from bnb_core.backends.cuda.matmul4.transposed_plan import TransposedPlan
from bnb_core.formats.four_bit_types import FOUR_BIT_TYPES
from bnb_core.ops.checks import FLOATS
from bnb_core.plugins.cuda.table.matmul4_large import LARGE, SHAPES, TRANSPOSED, TRANSPOSED_TOKENS
from closeness import assert_near

pytestmark = pytest.mark.gpu

HALVES = [torch.bfloat16, torch.float16]
PLANS = [
    *(LargePlan(shape, False, "none") for shape in SHAPES),
    *(TransposedPlan(each, 2) for each in TRANSPOSED_TOKENS),
]


def named(value):
    return value.kernel("").replace("__", "_") if hasattr(value, "kernel") else None


def is_transposed(plan):
    return isinstance(plan, TransposedPlan) or plan.transposed


def forced(backend, plan):
    if (family := LARGE if isinstance(plan, LargePlan) else TRANSPOSED) not in backend.families:
        pytest.skip(f"this GPU and plugin have no {family}")
    return backend.with_plan(plan)


def variants_of(plan):
    if isinstance(plan, TransposedPlan):
        return [plan._replace(splits=splits) for splits in (1, 3, 64)]
    return [plan._replace(paired=paired, sharing=each) for paired in (False, True) for each in SHARINGS]


@pytest.mark.parametrize("plan", PLANS, ids=named)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "multiprocessors"),
    [
        pytest.param(3, 8, 64, torch.float16, None, id="least"),
        pytest.param(300, 1000, 1216, torch.float16, None, id="ragged"),
        pytest.param(777, 1096, 1088, torch.bfloat16, 14, id="several-waves"),
        pytest.param(512, 4096, 4096, torch.bfloat16, None, id="round"),
    ],
)
def test_every_way_to_deal_the_work(backend, plan, m, n, k, dtype, multiprocessors):
    case = product(m, n, k, dtype, transposed=is_transposed(plan))
    exact = case.exact()
    for each in variants_of(plan):
        lesser = forced(backend.limited(multiprocessors=multiprocessors), each)
        results = [case.run(lesser, out=torch.full_like(exact, math.nan, dtype=dtype)) for _ in range(2)]
        case.check(results[0], exact)
        assert torch.equal(*results)


@pytest.mark.parametrize("plan", PLANS, ids=named)
@pytest.mark.parametrize(
    ("quant_type", "blocksize", "nested"), [("fp4", 64, False), ("nf4", 128, True), ("fp4", 4096, True)]
)
def test_formats(backend, plan, quant_type, blocksize, nested):
    case = product(200, 520, 1344, torch.float16, quant_type, blocksize, nested, nested, transposed=is_transposed(plan))
    case.check(case.run(forced(backend, plan)))
    codebook = torch.tensor(FOUR_BIT_TYPES[quant_type].values, device="cuda").flip(0)
    case = case._replace(codebook=codebook)
    case.check(case.run(forced(backend, plan)))


@pytest.mark.parametrize("plan", PLANS, ids=named)
def test_nan_spoils_only_its_own_row_or_column(backend, plan):
    case = product(150, 296, 576, nested=False, transposed=is_transposed(plan))
    case.x[2, 0] = math.nan
    case.scales.absmax[[100 * 9 + 4, -1]] = math.nan
    assert torch.equal(case.run(forced(backend, plan)).isnan(), case.exact().isnan())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m", [1, 20, 64, 130, 700])
@pytest.mark.parametrize(("n", "k"), [(1536, 2048), (328, 576), (333, 576), (200, 96)])
def test_transposed_shapes(route, n, k, m, dtype):
    case = product(m, n, k, dtype, transposed=True)
    case.check(case.run(route))


@pytest.mark.parametrize("m", [5, 200])
def test_transposed_product_of_unaligned_input(route, m):
    case = product(m, 256, 512, transposed=True)
    case.check(case._replace(x=torch.cat([case.x.new_zeros(1), case.x.flatten()])[1:].view(m, -1)).run(route))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("m", [0, 7, 300, 2100])
@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.t().contiguous().t()], ids=["rows", "columns"])
def test_adding_the_transposed_product(route, layout, m, dtype):
    case = product(m, 1000, 1216, dtype, bias=False, transposed=True)
    total = torch.randn(m, case.k, device="cuda", dtype=dtype) / 2
    exact = total + case.exact()
    route.add_transposed_4bit(layout(case.x), case.weight, total)
    assert_near(total, exact)


def grouped(counts, n, k, transposed):
    """The case, its `starts` and its exact result."""
    case = product(sum(counts), len(counts) * n, k, bias=False)
    case = case._replace(x=torch.randn(sum(counts), n if transposed else k).to(case.x), transposed=transposed)
    dense = case.dense().view(len(counts), n, k)
    exact = [x.double() @ (each if transposed else each.T) for x, each in zip(case.x.split(counts), dense, strict=True)]
    return case, torch.tensor(counts, device="cuda").cumsum(0)[:-1].int(), torch.cat(exact)


COUNTS = {"one-token": [0, 1, 0], "more-experts-than-lanes": [i % 3 for i in range(70)], "many": [600, 5, 0, 131]}


@pytest.mark.parametrize("plan", PLANS, ids=named)
@pytest.mark.parametrize("counts", COUNTS)
def test_experts_by_every_plan(backend, counts, plan):
    case, starts, exact = grouped(COUNTS[counts], 264, 576, is_transposed(plan))
    for each in variants_of(plan):
        if getattr(each, "sharing", "none") == "none":
            case.check(case.run(forced(backend.limited(multiprocessors=6), each), starts), exact)


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_experts(route, counts, transposed):
    case, starts, exact = grouped(COUNTS[counts], 200, 320, transposed)
    case.check(case.run(route, starts), exact)


@pytest.mark.parametrize("name", ["best", "portable"])
@pytest.mark.parametrize("m", [6, 900])
def test_a_captured_backward_of_experts_follows_new_routing(backend, name, m):
    if TRANSPOSED not in backend.families:
        pytest.skip(f"this GPU and plugin have no {TRANSPOSED}")
    packed, state = F.quantize_4bit(torch.randn(4, 128, 256, device="cuda"), compress_statistics=True)
    x, grad = (torch.randn(m, width, device="cuda", dtype=torch.bfloat16) for width in (256, 128))
    starts, graph = torch.tensor([1, 2, 3], dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    # Capture fails if anything waits for the host.
    with (
        using(routed(backend, name), "cuda"),
        torch.autograd.set_multithreading_enabled(False),
        torch.cuda.graph(graph),
    ):
        (found,) = torch.autograd.grad(F.grouped_matmul_4bit(x.requires_grad_(), packed, state, starts), x, grad)
    bounds = [0, m // 3, m - 1]
    starts.copy_(torch.tensor(bounds))
    graph.replay()
    pieces = zip(grad.double().tensor_split(bounds), F.dequantize_4bit(packed, state).double(), strict=True)
    assert_near(found, torch.cat([rows @ each for rows, each in pieces]))


@pytest.mark.parametrize("plan", PLANS, ids=named)
def test_chains_in_two_graphs_at_once_repeat_bit_for_bit(backend, plan):
    """Each product reads the one before, and hands its sums over in memory that the one before has used."""
    sharing = forced(backend, plan._replace(sharing="two") if isinstance(plan, LargePlan) else plan)
    cases = [product(m, 2048, 2048, transposed=is_transposed(plan)) for m in (100, 300)]

    def chain(case, wait=lambda: None):
        for _ in range(6):
            case = case._replace(x=case.run(sharing))
            wait()
        return case.x

    expected = [chain(case, torch.cuda.synchronize) for case in cases]
    graphs, streams, results = [torch.cuda.CUDAGraph() for _ in cases], [torch.cuda.Stream() for _ in cases], []
    for case, graph in zip(cases, graphs, strict=True):
        with torch.cuda.stream(streams[0]):
            graph.capture_begin()
            results.append(chain(case))
            graph.capture_end()
    for graph, stream in [*zip(graphs, streams, strict=True)] * 3:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))
