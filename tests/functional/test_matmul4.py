import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bnb_core.functional as F
import closeness
from bnb_core.backends.reference import four_bit as reference

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 8e-3}


def weight(device, n=24, k=192, **options):
    """Packed data, its state, and its values in float64."""
    packed, state = F.quantize_4bit(torch.randn(n, k, device=device), **{"compress_statistics": True, **options})
    return packed, state, F.dequantize_4bit(packed, state).double()


def assert_near(result, exact):
    closeness.assert_near(result, exact, TOLERANCES[result.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("leading", "n", "k", "options"),
    [
        pytest.param((), 24, 192, {}, id="vector"),
        pytest.param((2, 3, 7), 24, 192, {"quant_type": "nf4"}, id="4-d"),
        pytest.param((0, 3), 24, 192, {}, id="empty-batch"),
        pytest.param((3,), 7, 33, {"compress_statistics": False}, id="odd-k"),
        pytest.param((200,), 40, 96, {"quant_storage": torch.bfloat16, "blocksize": 256}, id="many-rows"),
        pytest.param((3,), 5, 0, {}, id="no-inputs"),
        pytest.param((3,), 0, 64, {}, id="no-outputs"),
    ],
)
def test_product_and_gradients(device, dtype, leading, n, k, options):
    packed, state, w = weight(device, n, k, **options)
    x = torch.randn(*leading, k).to(device, dtype).requires_grad_()
    bias = torch.randn(n).to(device, dtype).requires_grad_()
    y = F.matmul_4bit(x, packed.t(), state, bias=bias)
    assert y.dtype == dtype
    assert_near(y, x.double() @ w.t() + bias)
    with torch.no_grad():
        assert torch.equal(F.matmul_4bit(x, packed, state, bias=bias), y)
    grad = torch.randn_like(y)
    y.backward(grad)
    assert_near(x.grad, grad.double() @ w)
    assert_near(bias.grad, grad.double().sum_to_size(n))


def test_strips_may_start_inside_a_byte(monkeypatch):
    packed, state, w = weight("cpu", 50, 33)
    x, bias = torch.randn(2, 33), torch.randn(50)
    monkeypatch.setattr(reference, "strip_length", lambda like: 100)
    assert_near(F.matmul_4bit(x, packed, state, bias=bias), x.double() @ w.t() + bias)


def test_strided_input_and_out(device):
    packed, state, w = weight(device)
    x, out = torch.randn(192, 5, device=device).t(), torch.empty(5, 24, device=device)
    assert F.matmul_4bit(x, packed, state, out) is out
    assert_near(out, x.double() @ w.t())


@pytest.mark.parametrize("rows", [1, 300])
def test_autocast_changes_nothing(device, rows):
    packed, state, _ = weight(device)
    x = torch.randn(rows, 192, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = F.matmul_4bit(x, packed, state)
    assert torch.equal(y, F.matmul_4bit(x, packed, state))


def test_an_input_that_fits_the_other_side_is_deprecated(device):
    packed, state, w = weight(device)
    x = torch.randn(5, 24, device=device, requires_grad=True)
    with pytest.warns(DeprecationWarning, match="A·W"):
        y = F.matmul_4bit(x, packed, state)
    y.sum().backward()
    assert_near(y, x.double() @ w)
    assert_near(x.grad, w.sum(1).expand(5, 24))


def test_other_nested_block_sizes(device):
    packed, state, _ = weight(device, compress_statistics=False)
    state.absmax, nested = F.quantize_blockwise(state.absmax, blocksize=32)
    state.state2, state.offset, state.nested = nested, 0.0, True
    x = torch.randn(3, 192, device=device)
    assert_near(F.matmul_4bit(x, packed, state), x.double() @ F.dequantize_4bit(packed, state).double().t())


def test_gemv_uses_the_states_book(device):
    packed, state, w = weight(device)
    state.code = state.code * 2
    x = torch.randn(1, 192, device=device)
    assert_near(F.gemv_4bit(x, packed.t(), state=state), 2 * x.double() @ w.t())


def test_backward_keeps_only_the_packed_weight(device):
    packed, state, _ = weight(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        F.matmul_4bit(torch.randn(5, 192, device=device, requires_grad=True), packed, state)
    assert max(saved, key=lambda tensor: tensor.nbytes).data_ptr() == packed.data_ptr()


def test_checkpointing_with_a_reused_weight_buffer(device):
    weights = [weight(device, 64, 64) for _ in range(2)]
    buffer = torch.empty_like(weights[0][0])

    def layer(x, index):
        packed, state, _ = weights[index]
        return F.matmul_4bit(x, buffer.copy_(packed), state)

    x = torch.randn(3, 64, device=device, requires_grad=True)
    checkpoint(layer, checkpoint(layer, x, 0, use_reentrant=False), 1, use_reentrant=False).sum().backward()
    assert_near(x.grad, (weights[1][2] @ weights[0][2]).sum(0).expand(3, 64))


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        pytest.param(torch.ones(2, 191), None, "does not fit", id="wrong-width"),
        pytest.param(torch.ones(()), None, "does not fit", id="scalar"),
        pytest.param(torch.ones(2, 192).long(), None, "dtype", id="integers"),
        pytest.param(torch.ones(2, 192), torch.ones(23), "bias must hold 24", id="short-bias"),
    ],
)
def test_bad_arguments(device, x, bias, message):
    packed, state, _ = weight(device)
    with pytest.raises(ValueError, match=message):
        F.matmul_4bit(x.to(device), packed, state, bias=None if bias is None else bias.to(device))
