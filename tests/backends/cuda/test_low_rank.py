"""A large 4-bit product and an adapter's term, in one kernel."""

import pytest
import torch

from bnb_core.backends import backend_on
from bnb_core.backends.cuda.matmul4.large_cost import ranked
from bnb_core.backends.cuda.matmul4.launch import Form
from bnb_core.functional import dequantize_4bit, quantize_4bit
from bnb_core.ops.lora import flat_weight, lora_linear4

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend(gpu):
    found = backend_on(torch.device("cuda", torch.cuda.current_device()))
    if "matmul4_large" not in found.families:
        pytest.skip("needs Hopper")
    return found


def random(*size, dtype=torch.bfloat16):
    return torch.randn(size, device="cuda").to(dtype)


def weights(n, k, dtype=torch.bfloat16):
    packed, state = quantize_4bit(random(n, k, dtype=dtype) / 16, quant_type="nf4", compress_statistics=True)
    return state.weight(packed), dequantize_4bit(packed, state).float()


def assert_near(found, wanted):
    errors = (found.float() - wanted).abs()
    assert errors.max() < 0.06 * wanted.std()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "k", "rank"), [(601, 1096, 2112, 16), (333, 2048, 1088, 4), (1100, 4104, 2048, 44)])
def test_every_plan_adds_the_term_once(backend, m, n, k, rank, transposed, dtype):
    weight, dense = weights(n, k, dtype)
    dense = dense if transposed else dense.T
    x, right = random(m, len(dense), dtype=dtype), random(rank, dense.shape[1], dtype=dtype).T
    # What lies beside the term's columns must not be read.
    left = torch.full((m, rank + 8), torch.nan, dtype=dtype, device="cuda")[:, 4:-4].normal_()
    bias = None if transposed else random(n, dtype=dtype)
    wanted = x.float() @ dense + left.float() @ right.float().T + (0 if bias is None else bias)
    plans = ranked(Form.of(dtype, weight).problem(m), backend.matmul4.limits, transposed)
    assert plans
    for plan in plans:
        assert_near(backend.with_plan(plan).adapted_4bit(x, weight, bias, left, right, transposed), wanted)


@pytest.mark.parametrize("rank", [16, 6, 128])
def test_a_layer_takes_it_where_the_rank_allows(backend, rank):
    weight, dense = weights(4096, 2048)
    x, down, up = (random(*size).requires_grad_() for size in ((2, 1024, 2048), (rank, 2048), (4096, rank)))
    (y,), grad = lora_linear4(x, x.dtype, [(*flat_weight(weight), None, [(down, up, 1 / 64)])]), random(2, 1024, 4096)
    wanted = x.float() @ (dense + up.float() @ down.float() / 64).T
    assert_near(y, wanted)
    assert_near(torch.autograd.grad(y, x, grad)[0], torch.autograd.grad(wanted, x, grad.float())[0].float())
    served = backend.adapted_4bit(x.detach(), weight, None, random(2048, rank), up.detach()) is not None
    assert served == (rank == 16)
