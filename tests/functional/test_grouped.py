"""The grouped product equals dequantize-then-multiply, forward and backward."""

import pytest
import torch

from bnb_core import functional as F
from bnb_core.ops.matmul4 import grouped_gemm_4bit
from closeness import assert_near


def operands(device, counts, n=48, k=128, dtype=torch.float32, **options):
    stack = torch.randn(len(counts), n, k, device=device) * torch.rand(len(counts), 1, 1, device=device)
    packed, state = F.quantize_4bit(stack, quant_type="nf4", **options)
    x = torch.randn(sum(counts), k, device=device, dtype=dtype)
    return x, packed, state, torch.tensor(counts, device=device).cumsum(0)[:-1].int()


def exact(x, packed, state, starts):
    pieces = zip(x.double().tensor_split(starts.tolist()), F.dequantize_4bit(packed, state).double(), strict=True)
    return torch.cat([rows @ weight.t() for rows, weight in pieces])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3), (torch.float16, 6e-4)])
@pytest.mark.parametrize("counts", [[3], [0, 2, 0], [5, 0, 1, 40], [0, 0]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"compress_statistics": True}, id="nested-groups-cross-experts"),
        pytest.param({"compress_statistics": True, "n": 256}, id="nested"),
        pytest.param({"blocksize": 32, "k": 76, "quant_storage": torch.bfloat16}, id="blocks-cross-rows"),
    ],
)
def test_forward_and_backward(device, options, counts, dtype, tolerance):
    x, *rest = operands(device, counts, dtype=dtype, **options)
    wide = x.double().requires_grad_()
    y, expected = F.grouped_matmul_4bit(x.requires_grad_(), *rest), exact(wide, *rest)
    grad = torch.randn_like(y)
    y.backward(grad)
    expected.backward(grad.double())
    assert y.shape == expected.shape
    assert_near(y, expected, tolerance)
    assert_near(x.grad, wide.grad, tolerance)


def test_experts_without_rows_are_not_read(device):
    x, packed, state, starts = operands(device, [2, 0, 3], dtype=torch.bfloat16)
    expected = F.grouped_matmul_4bit(x, packed, state, starts)
    state.absmax.view(3, -1)[1] = torch.nan
    assert torch.equal(F.grouped_matmul_4bit(x, packed, state, starts), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(device, transposed):
    x, packed, state, starts = operands(device, [2, 0, 3], n=128, compress_statistics=True)
    arguments = x, packed, state.shape, starts, "nf4", transposed, *state.scales()
    torch.library.opcheck(torch.ops.bnb_core.grouped_gemm_4bit.default, arguments)
    assert torch.equal(torch.ops.bnb_core.grouped_gemm_4bit(*arguments), grouped_gemm_4bit(*arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        pytest.param(lambda x, starts: (x[:, :64], starts), r"must be \(rows, 128\)", id="narrow-input"),
        pytest.param(lambda x, starts: (x, starts[:1]), "starts must hold 2 elements", id="starts-short"),
        pytest.param(lambda x, starts: (x, starts.long()), "torch.int32", id="starts-int64"),
        pytest.param(lambda x, starts: (x, starts.flip(0)), "must ascend", id="starts-descend"),
    ],
)
def test_bad_input(change, message):
    x, packed, state, starts = operands("cpu", [2, 1, 3])
    x, starts = change(x, starts)
    with pytest.raises(ValueError, match=message):
        F.grouped_matmul_4bit(x, packed, state, starts)


def test_experts_must_hold_whole_blocks():
    with pytest.raises(ValueError, match="smaller blocksize"):
        F.grouped_matmul_4bit(*operands("cpu", [1, 1], n=3, k=32))


@pytest.mark.gpu
def test_a_graph_follows_new_routing(gpu):
    x, packed, state, starts = operands("cuda", [4, 0, 0, 2], dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = F.grouped_matmul_4bit(x, packed, state, starts)
    starts.copy_(torch.tensor([0, 1, 6]))
    graph.replay()
    expected = exact(x, packed, state, starts)
    assert_near(y, expected, 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stack_beyond_two_to_the_31(gpu, dtype):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    stack = torch.empty(130, 4096, 4096, device="cuda", dtype=torch.bfloat16).normal_()
    packed, state = F.quantize_4bit(stack, quant_type="nf4", compress_statistics=True)
    del stack
    last = F.dequantize_4bit(packed, state)[-1].double()
    x = torch.randn(3, 4096, device="cuda", dtype=dtype, requires_grad=True)
    y = F.grouped_matmul_4bit(x, packed, state, torch.zeros(129, device="cuda", dtype=torch.int32))
    y.backward(y.detach())
    for result, expected in ((y, x.double() @ last.t()), (x.grad, y.double() @ last)):
        assert_near(result, expected, 4e-3)
