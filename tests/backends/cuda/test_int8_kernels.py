"""The whole LLM.int8 product against float64, by the reference and by every kernel."""

import threading
from itertools import permutations

import pytest
import torch

import bnb_core.functional as F
from bnb_core.backends import using
from bnb_core.ops.matmul8 import int8_linear
from closeness import assert_near

# Relative errors: one rounding of the result, and for float32 the outliers' rounding to tf32.
TOLERANCES = {torch.float16: 4e-4, torch.bfloat16: 3e-3, torch.float32: 4e-4}
# Each kernel, and the families that would otherwise be chosen before it.
HIDDEN = {
    "default": set(),
    "wgmma": {"int8_stream"},
    "mma": {"int8_stream", "int8_wgmma"},
    "turing": {"int8_stream"},
    "general": {"int8_stream", "int8_wgmma", "int8_mma", "int8_turing"},
}


@pytest.fixture(params=["reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in HIDDEN)])
def place(request):
    """A device, with one way of multiplying forced on it."""
    if request.param == "reference":
        yield "cpu"
        return
    backend = request.getfixturevalue("backend")
    if request.param != "default" and f"int8_{request.param}" not in backend.gpu.families:
        pytest.skip(f"this GPU and plugin have no {request.param} kernel")
    with using(backend.limited(without=HIDDEN[request.param]), "cuda"):
        yield "cuda"


def make_problem(m, n, k, outliers, dtype, device):
    x = torch.randn(m, k, device=device).clamp(-5, 5)
    x[torch.randint(m, (outliers,)), torch.randperm(k)[:outliers]] = 6 + 30 * torch.rand(outliers, device=device)
    weight = torch.randint(-127, 128, (n, k), dtype=torch.int8, device=device)
    scales = (torch.rand(n, device=device) + 0.5) / k**0.5
    return x.to(dtype), weight, scales, torch.randn(n, device=device).to(dtype)


def assert_follows_definition(y, x, weight, scales, bias, threshold):
    codes, row_scales, columns = F.int8_vectorwise_quant(x, threshold)
    seen = codes.double() * row_scales[:, None] / 127
    if columns is not None:
        seen[:, columns] = x[:, columns].double()
    expected = seen @ weight.double().T * scales / 127 + (0 if bias is None else bias.double())
    assert y.dtype == x.dtype
    assert_near(y, expected, TOLERANCES[x.dtype])
    assert (y - expected).abs().max() <= 3 * TOLERANCES[x.dtype] * expected.abs().max()


@pytest.mark.parametrize(
    ("m", "n", "k", "outliers", "dtype"),
    [
        pytest.param(1, 64, 1024, 0, torch.float16, id="one-token"),
        pytest.param(5, 40, 208, 3, torch.bfloat16, id="ragged"),
        pytest.param(16, 33, 16, 16, torch.float32, id="all-outliers-odd-n"),
        pytest.param(13, 32, 2576, 45, torch.float16, id="long-rows"),
        pytest.param(31, 72, 144, 9, torch.bfloat16, id="four-token-tiles"),
        pytest.param(70, 24, 128, 1, torch.float32, id="flagged-first"),
        pytest.param(130, 264, 1152, 41, torch.bfloat16, id="several-tiles"),
        pytest.param(129, 131, 128, 128, torch.float16, id="tiles-odd-n"),
        pytest.param(259, 140, 256, 13, torch.float16, id="outliers-gathered-once"),
        pytest.param(257, 264, 256, 110, torch.float32, id="more-outliers-than-are-gathered"),
        pytest.param(9, 37, 33, 2, torch.float16, id="odd-k"),
    ],
)
def test_product_follows_the_definition(place, m, n, k, outliers, dtype):
    x, weight, scales, bias = make_problem(m, n, k, outliers, dtype, place)
    assert_follows_definition(int8_linear(x, weight, scales, bias, 6.0), x, weight, scales, bias, 6.0)
    assert_follows_definition(int8_linear(x, weight, scales, None, 0.0), x, weight, scales, None, 0.0)
    codes = torch.randint(-128, 128, (m, k), dtype=torch.int8, device=place)
    assert torch.equal(F.int8_linear_matmul(codes, weight).double(), codes.double() @ weight.double().T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_a_value_that_is_not_finite_spoils_only_its_row(place, value, threshold):
    x, weight, scales, bias = make_problem(4, 16, 32, 2, torch.float16, place)
    x[2, 7] = value
    finite = int8_linear(x, weight, scales, bias, threshold).isfinite()
    assert finite.sum(1).tolist() == [16, 16, 0, 16]


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_bfloat16_beyond_the_range_of_float16(place, threshold):
    x, weight, scales, _ = make_problem(3, 16, 64, 0, torch.bfloat16, place)
    x *= 1e5
    assert_follows_definition(int8_linear(x, weight, scales, None, threshold), x, weight, scales, None, threshold)


def test_sums_beyond_int32(device):
    k = 2**17 + 4096
    weight = torch.full((2, k), 127, dtype=torch.int8, device=device)
    y = int8_linear(torch.ones(1, k, device=device), weight, torch.ones(2, device=device), None, 0.0)
    torch.testing.assert_close(y.cpu(), torch.full((1, 2), float(k)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 14336, 4096),
        (16, 4096, 14336),
        (32, 1024, 4096),
        (96, 4096, 4096),
        (2200, 4104, 1024),
        (2100, 2047, 1040),
        (2100, 4095, 128),
    ],
)
def test_large_products_are_right_and_repeat(gpu, m, n, k, dtype):
    problem = make_problem(m, n, k, 70, dtype, "cuda")
    first, *again = (int8_linear(*problem, 6.0) for _ in range(4))
    assert_follows_definition(first, *problem, 6.0)
    assert all(torch.equal(first, y) for y in again)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 300])
def test_a_graph_finds_the_outliers_of_each_replay(gpu, m):
    x, weight, scales, bias = make_problem(m, 512, 512, 0, torch.bfloat16, "cuda")

    def chain():
        y = x
        for _ in range(4):
            y = int8_linear(y, weight, scales, bias, 3.0)
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain()
    for outliers in (5, 0, 512):
        x.copy_(make_problem(m, 1, 512, outliers, x.dtype, "cuda")[0])
        graph.replay()
        assert torch.equal(captured, chain())


@pytest.mark.gpu
def test_a_product_sees_weights_that_the_kernel_before_it_wrote(gpu):
    x, first, second = (torch.randn(rows, 4096, dtype=torch.float16, device="cuda") for rows in (1, 4096, 4096))
    expected = [int8_linear(x, *F.int8_vectorwise_quant(weight)[:2], None, 6.0) for weight in (first, second)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [int8_linear(x, *F.int8_vectorwise_quant(weight)[:2], None, 6.0) for weight in (first, second) * 4]
    graph.replay()
    torch.testing.assert_close(found, expected * 4, rtol=0, atol=0)
    assert not torch.equal(*expected)


@pytest.mark.gpu
def test_threads_on_their_own_streams_agree(gpu):
    problems = [make_problem(m, 2048, 2048, m, torch.float16, "cuda") for m in (1, 16, 40, 300)]
    expected = [int8_linear(*problem, 6.0) for problem in problems]
    torch.cuda.synchronize()
    agreed = []

    def work(problem, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [int8_linear(*problem, 6.0) for _ in range(20)]
            agreed.append(all(torch.equal(result, y) for result in results))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(problems, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * len(problems)


@pytest.mark.gpu
def test_more_than_two_billion_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of GPU memory")
    big = torch.randn(2**19 + 256, 4096, dtype=torch.float16, device="cuda")
    codes, scales, _ = F.int8_vectorwise_quant(big)
    end = slice(-64, None)
    assert torch.equal(codes[end], F.int8_vectorwise_quant(big[end])[0])
    for m in (1, 200):
        y = int8_linear(big[:m], codes, scales, None, 3.0)
        assert_follows_definition(y[:, end], big[:m], codes[end], scales[end], None, 3.0)
    y = int8_linear(big, codes[:8], scales[:8], None, 0.0)
    assert_follows_definition(y[end], big[end], codes[:8], scales[:8], None, 0.0)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("dtype", "stored"), list(permutations([torch.float16, torch.bfloat16, torch.float32], 2)), ids=str
)
@pytest.mark.parametrize("m", [1, 13, 31, 259])
def test_a_bias_of_another_dtype_is_as_if_cast_first(place, m, dtype, stored):
    x, weight, scales, _ = make_problem(m, 131, 256, 3, dtype, place)
    bias = torch.randn(131, device=place).to(stored)
    assert torch.equal(int8_linear(x, weight, scales, bias, 6.0), int8_linear(x, weight, scales, bias.to(dtype), 6.0))


def test_a_bias_of_another_dtype_is_read_afresh_at_every_call(place):
    x, weight, scales, _ = make_problem(4, 64, 128, 2, torch.float16, place)
    bias, held = torch.empty(64, device=place), []
    for _ in range(4):
        y = int8_linear(x, weight, scales, bias.normal_(), 6.0)
        # This takes the memory that the cast copy had.
        held.append(torch.full((64,), torch.nan, dtype=x.dtype, device=place))
        assert_follows_definition(y, x, weight, scales, bias.half(), 6.0)
