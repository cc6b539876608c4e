"""The kernels that multiply rotated operands, on every route, against float64."""

import pytest
import torch

from backends.conformance.test_products import four_bit
from bnb_core.backends import using
from bnb_core.formats.rotation import LowRank
from bnb_core.formats.weight8 import Weight8
from bnb_core.ops.checks import FLOATS
from bnb_core.ops.matmul4 import matmul4
from closeness import assert_near

pytestmark = pytest.mark.gpu
ROUNDING = {torch.bfloat16: 5e-3, torch.float16: 7e-4, torch.float32: 7e-4}


@pytest.fixture(params=["best", "portable", "6 multiprocessors"])
def route(backend, request):
    if "rotated" not in backend.families:
        pytest.skip("this GPU keeps the exact product")
    if request.param == "portable":
        return backend.with_route("portable")
    return backend if request.param == "best" else backend.limited(multiprocessors=6)


def operand(rows, k):
    codes = torch.randint(-127, 128, (rows, k), dtype=torch.int8, device="cuda")
    scales = (0.5 + torch.rand(rows, device="cuda")) / k**0.25
    return Weight8(codes, scales), codes.double() * scales[:, None] / 127


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k", "rank"),
    [
        pytest.param(513, 64, 128, 0, id="one-stage"),
        pytest.param(2049 + 256, 1088, 1280, 16, id="two-bands"),
        pytest.param(1100, 8256, 384, 72, id="two-stages-of-rank"),
        pytest.param(768, 192 * 2, 256, 16, id="tiles-of-192"),
        pytest.param(700, 224 * 4, 256, 16, id="tiles-of-224"),
        pytest.param(700, 512, 65536, 5, id="longest-sum"),
    ],
)
def test_every_term_arrives_and_repeats_exactly(route, m, n, k, rank, dtype):
    (rows, x), (weight, w) = operand(m, k), operand(n, k)
    bias, total, left, right = (
        torch.randn(shape, device="cuda").to(dtype) / 4 for shape in [(n,), (m, n), (m, rank + 8), (n, rank)]
    )
    extra = LowRank(left[:, 8:], right)
    left[:, :8] = torch.nan  # another layer's columns
    wanted = x @ w.T + bias + extra.left.double() @ right.double().T
    found = route.rotated_product(rows, weight, bias, dtype, extra)
    assert_near(found, wanted, ROUNDING[dtype])
    for _ in range(3):
        assert torch.equal(route.rotated_product(rows, weight, bias, dtype, extra, total.clone()), total + found)


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_calls_in_a_graph_do_not_overtake_each_other_and_keep_no_memory(route, transposed):
    weights = [four_bit("cuda", 2112, 2112)[0] for _ in range(4)]
    x, graph = torch.randn(2050, 2112, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()

    def chain(pause):
        y = x
        for weight in weights:
            y = matmul4(y, weight, None, transposed, int8=True)
            pause()
        return y

    with using(route, "cuda"):
        before = torch.cuda.memory_allocated()
        wanted = chain(torch.cuda.synchronize).cpu()
        assert torch.cuda.memory_allocated() == before
        with torch.cuda.graph(graph):
            found = chain(lambda: None)
    assert wanted.isfinite().all()
    for _ in range(5):
        graph.replay()
        assert torch.equal(found.cpu(), wanted)
