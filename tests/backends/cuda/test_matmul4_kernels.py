"""Every path of the 4-bit product agrees with float64, wherever it is launched from."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
import torch

from backends.cuda.products import product, routed
from bnb_core import functional as F
from bnb_core.backends.cuda.matmul4 import launch as matmul4
from bnb_core.backends.cuda.matmul4.plan import Problem, candidates
from bnb_core.backends.cuda.runtime.tensor_map import TensorMap, planes
from bnb_core.formats.four_bit_types import FOUR_BIT_TYPES
from bnb_core.formats.scales import NAN_CODE
from bnb_core.ops.checks import BLOCK_SIZES, FLOATS
from bnb_core.plugins.cuda.table.matmul4 import HOPPER, PORTABLE, TILINGS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m", [1, 3, 8, 9, 24, 48, 100, 130, 300, 2100])
@pytest.mark.parametrize(
    ("n", "k"),
    [
        pytest.param(1536, 2048, id="round"),
        pytest.param(333, 576, id="odd-n-and-part-of-a-stage"),
        pytest.param(72, 64, id="half-a-plane"),
        pytest.param(200, 96, id="blocks-cross-rows"),
        pytest.param(260, 136, id="k-multiple-of-8"),
        pytest.param(259, 77, id="rows-start-mid-byte"),
    ],
)
def test_shapes(route, n, k, m, dtype):
    case = product(m, n, k, dtype)
    case.check(case.run(route))


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("blocksize", BLOCK_SIZES)
@pytest.mark.parametrize("quant_type", FOUR_BIT_TYPES)
def test_formats(route, quant_type, blocksize, nested, m):
    case = product(m, 520, 1408, torch.float16, quant_type, blocksize, nested, bias=nested)
    case.check(case.run(route))


@pytest.mark.parametrize(
    ("name", "tiling"),
    [*(("best", tiling) for tiling in TILINGS), *(("portable", each) for each in TILINGS if each.family == PORTABLE)],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value)),
)
@pytest.mark.parametrize(("n", "k"), [(9004, 1152), (404, 5184), (404, 5248)])
@pytest.mark.parametrize("nested", [False, True])
def test_plans_that_other_shapes_would_choose(backend, name, tiling, n, k, nested):
    if tiling.family not in backend.gpu.families:
        pytest.skip(f"this GPU and plugin have no {tiling.family}")
    m, route = tiling.tokens - 3, routed(backend, name)
    plans = [
        plan for plan in candidates(Problem(m, n, k, tiling.granule), route.matmul4.limits) if plan.tiling == tiling
    ]
    assert plans
    case = product(m, n, k, torch.float16, blocksize=tiling.granule, nested=nested)
    exact = case.exact()
    for plan in random.Random(0).sample(plans, min(len(plans), 24)):
        result = case.run(route.with_plan(plan))
        case.check(result, exact)
        # The next result reuses this memory, and must not pass by what is left in it.
        result.fill_(math.nan)


@pytest.mark.parametrize("m", [1, 16, 24, 70])
@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float16, 0.02), (torch.float16, 1e3), (torch.bfloat16, 1e-20), (torch.bfloat16, 1e20)]
)
def test_scales_over_the_range_of_the_dtype(route, dtype, factor, m):
    case = product(m, 256, 512, dtype, nested=False, bias=False)
    case.scales.absmax.mul_(factor)
    case.check(case.run(route))


@pytest.mark.parametrize("m", [1, 20])
def test_unaligned_operands(route, m):
    case = product(m, 256, 512)
    x = torch.cat([case.x.new_zeros(1), case.x.flatten()])[1:].view(m, -1)
    packed = torch.cat([case.packed.new_zeros(1, 1), case.packed])[1:]
    case.check(case._replace(x=x).run(route))
    case.check(case._replace(packed=packed).run(route))


@pytest.mark.parametrize("m", [1, 20, 70])
@pytest.mark.parametrize(("nested", "field"), [(False, "absmax"), (True, "absmax"), (True, "codes")])
def test_unaligned_scales(route, nested, field, m):
    case = product(m, 256, 1152, nested=nested)
    tensor = getattr(case.scales, field)
    scales = case.scales._replace(**{field: torch.cat([tensor[:1], tensor])[1:]})
    assert torch.equal(case._replace(scales=scales).run(route), case.run(route))


@pytest.mark.parametrize("m", [1, 20, 70, 2100])
def test_explicit_codebook_and_output(route, m):
    case = product(m, 256, 512, quant_type="fp4")
    codebook = torch.tensor(FOUR_BIT_TYPES["fp4"].values, device="cuda")
    out = case.x.new_full((m, 256), math.nan)
    case._replace(quant_type="nf4", codebook=codebook).run(route, out=out)
    case.check(out)


@pytest.mark.parametrize(
    ("dtype", "stored"), list(permutations([torch.float16, torch.bfloat16, torch.float32], 2)), ids=str
)
@pytest.mark.parametrize("m", [1, 7, 20, 70, 2100])
@pytest.mark.parametrize(("n", "k"), [pytest.param(333, 576, id="odd-n"), pytest.param(512, 8192, id="k-split")])
def test_a_bias_of_another_dtype_is_as_if_cast_first(route, n, k, m, dtype, stored):
    case, bias = product(m, n, k, dtype), torch.randn(n + 1, device="cuda").to(stored)[1:]
    assert torch.equal(case._replace(bias=bias).run(route), case._replace(bias=bias.to(dtype)).run(route))


def test_one_prepared_product_serves_every_length_and_address(route):
    case = product(2300, 520, 1024, bias=False)
    prepared, exact = route.prepare_matmul4(case.x[:1], case.weight), case.exact()
    for first, m in enumerate([1, 5, 1, 5, 33, 64, 33, 130, 300, 2100, 0, 1]):
        case.check(prepared(case.x[first : first + m], case.weight, None, None), exact[first : first + m])


@pytest.mark.parametrize("rows", [1, 64, 1 << 15])
def test_a_moved_tensor_map_equals_a_new_one(gpu, rows):
    if HOPPER not in gpu.families:
        pytest.skip("needs TMA")
    form = gpu.device, rows, 2048, 128, 8, 2
    tensor_map = TensorMap(*form)
    for tensor in [torch.empty(2048 * rows + spare, dtype=torch.uint8, device="cuda") for spare in (16, 1 << 26, 512)]:
        for address in tensor.data_ptr(), tensor.data_ptr() + 16:
            assert tensor_map.at(address) == planes(*form, address)


@pytest.mark.parametrize("k", [640, 576, 77])
@pytest.mark.parametrize("m", [5, 30, 70])
def test_nan_spoils_only_its_own_row_or_column(route, m, k):
    case = product(m, 300, k, nested=False)
    case.x[2, 0] = math.nan
    case.scales.absmax[(100 * k + k // 2) // 64] = math.nan
    assert torch.equal(case.run(route).isnan(), case.exact().isnan())


@pytest.mark.parametrize("k", [128, 384, 640, 1152])
@pytest.mark.parametrize("m", [5, 30, 70])
def test_nested_nan_stays_out_of_the_rows_beside_it(route, m, k):
    case = product(m, 300, k)
    codes, codebook = case.scales.codes, case.scales.book
    codes[codes == NAN_CODE] += 1
    codes.view(300, -1)[1::3] = NAN_CODE
    codebook[NAN_CODE] = math.nan
    assert torch.equal(case.run(route).isnan(), (torch.arange(300, device="cuda") % 3 == 1).expand(m, -1))


def test_large_weights_are_dequantized_in_strips(route, monkeypatch):
    monkeypatch.setattr(matmul4, "_STRIP", 20000)
    case = product(600, 777, 77)
    case.check(case.run(route))


@pytest.fixture(params=[1, 16, 64, 700, 2100])
def case(request):
    """Few rows and a long K, so that K gets split."""
    return product(request.param, 512, 8192)


def test_from_a_fresh_thread(route, case):
    expected = case.run(route)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(case.run, route).result(), expected)


def test_waits_for_its_own_stream(route, case):
    expected, late = case.run(route), case._replace(x=torch.zeros_like(case.x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000)
        late.x.copy_(case.x)
        assert torch.equal(late.run(route), expected)


def test_waits_for_the_product_before_it(route):
    cases = [product(m, 1024, 1024) for m in (1, 16, 64)]

    def chain(case, wait):
        for _ in range(6):
            case = case._replace(x=case.run(route))
            wait()
        return case.x

    graph = torch.cuda.CUDAGraph()
    expected = [chain(case, torch.cuda.synchronize) for case in cases]
    with torch.cuda.graph(graph):
        results = [chain(case, lambda: None) for case in cases]
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_two_graphs_at_once_repeat_bit_for_bit(route, case):
    by_gemm = route.route_matmul4(case.x, case.weight).kernel.startswith("dequantize")
    cases = [case, case._replace(x=torch.zeros_like(case.x))]
    graphs, results = [torch.cuda.CUDAGraph() for _ in cases], []
    for each, graph in zip(cases, graphs, strict=True):
        each.run(route)
        # Our kernels share nothing even between graphs captured on one stream. Torch's GEMM shares a workspace.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream() if by_gemm else None):
            results.append([each.run(route) for _ in range(20)])
    cases[1].x.normal_()
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    for each, outputs in zip(cases, results, strict=True):
        expected = each.run(route)
        each.check(expected)
        assert all(torch.equal(output, expected) for output in outputs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("n", "k"), [(200, 1024), (66, 192), (64, 77)])
@pytest.mark.parametrize(
    "counts",
    [
        pytest.param([0, 1, 0, 0, 1, 0], id="one-token"),
        pytest.param([0, 0, 7], id="all-to-the-last"),
        pytest.param([20, 0, 1, 9], id="uneven"),
        pytest.param([i % 3 for i in range(70)], id="more-experts-than-lanes"),
        pytest.param([300, 5, 0, 131], id="many-tokens"),
    ],
)
def test_grouped(route, counts, n, k, dtype):
    case = product(sum(counts), len(counts) * n, k, dtype, bias=False)
    starts = torch.tensor(counts, device="cuda").cumsum(0)[:-1].int()
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    case.check(case.run(route, starts), case.exact().view(-1, len(counts), n)[torch.arange(len(experts)), experts])


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda state: setattr(state, "absmax", state.absmax[:-1]), id="absmax-short-at-the-same-address"),
        pytest.param(lambda state: setattr(state, "absmax", state.absmax.view(torch.int8)), id="absmax-retyped"),
        pytest.param(lambda state: setattr(state, "offset", state.offset.cpu()), id="offset-elsewhere"),
        pytest.param(lambda state: setattr(state, "blocksize", 32), id="other-blocksize"),
        pytest.param(lambda state: setattr(state, "shape", (512, 256)), id="larger-shape"),
    ],
)
def test_a_call_that_passed_does_not_vouch_for_a_changed_state(gpu, spoil):
    x = torch.randn(2, 256, device="cuda", dtype=torch.bfloat16)
    packed, state = F.quantize_4bit(torch.randn(256, 256, device="cuda"), compress_statistics=True)
    assert torch.equal(F.matmul_4bit(x, packed, state), F.matmul_4bit(x, packed, state))
    spoil(state)
    with pytest.raises((ValueError, RuntimeError), match=r"must hold|pack into|one device"):
        F.matmul_4bit(x, packed, state)
