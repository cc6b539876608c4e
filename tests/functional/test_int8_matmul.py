"""`matmul`, its state and its gradients."""

import copy

import pytest
import torch

import bnb_core.functional as F
from bnb_core.functional import MatmulLtState, matmul


def frozen_state(weight, threshold=6.0):
    state = MatmulLtState()
    state.CB, state.SCB, _ = F.int8_vectorwise_quant(weight)
    state.has_fp16_weights, state.threshold = False, threshold
    return state


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def test_a_threshold_keeps_outliers_from_swamping_their_rows(device):
    x, weight = torch.randn(8, 256, device=device), torch.randn(16, 256, device=device)
    x[:, 3], weight[:, 3] = 500, 0
    assert relative_error(matmul(x, weight), x @ weight.T) > 0.3
    assert relative_error(matmul(x, weight, threshold=6.0), x @ weight.T) < 0.015


def test_state_records_the_weight_and_the_outliers(device):
    x, weight, state = torch.zeros(2, 16, device=device), torch.randn(4, 16, device=device), MatmulLtState()
    x[0, 9] = x[1, 2] = 7
    matmul(x, weight, state=state, threshold=6.0)
    assert state.idx.tolist() == copy.deepcopy(state).idx.tolist() == [2, 9]
    torch.testing.assert_close((state.CB, state.SCB), F.int8_vectorwise_quant(weight)[:2])
    matmul(x * 0, weight, state=state)
    assert state.idx.tolist() == []
    state.reset_grads()
    assert (state.CB, state.SCB) == (None, None)


def test_a_state_filled_by_hand_and_out(device):
    x, weight = torch.randn(3, 32, device=device), torch.randn(8, 32, device=device)
    state, out = frozen_state(weight), torch.empty(3, 8, device=device)
    assert matmul(x, state.CB, out, state) is out
    assert torch.equal(out, matmul(x, weight, threshold=6.0))


def test_codes_without_scales_are_refused():
    with pytest.raises(ValueError, match="scales are missing"):
        matmul(torch.ones(1, 4), torch.ones(2, 4, dtype=torch.int8))


@pytest.mark.parametrize("name", ["CxB", "CxBt", "formatB", "_tile_indices"])
def test_old_attributes_read_as_none(name):
    with pytest.warns(FutureWarning, match=name):
        assert getattr(MatmulLtState(), name) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("leading", [(), (6,), (2, 2, 3), (0,)], ids=str)
@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
def test_gradients_are_those_of_the_plain_product(device, trainable, leading, dtype):
    x = (torch.randn(*leading, 48, device=device) * 3).to(dtype).requires_grad_()
    weight = (torch.randn(8, 48, device=device) * torch.logspace(-2, 0, 8, device=device)[:, None]).to(dtype)
    bias = torch.randn(8, device=device, requires_grad=True)
    if trainable:
        leaves = x, bias, weight.requires_grad_()
        y = matmul(x, weight, threshold=6.0, bias=bias)
    else:
        leaves, state = (x, bias), frozen_state(weight)
        y = matmul(x, state.CB, state=state, bias=bias)
        weight = F.int8_vectorwise_dequant(state.CB, state.SCB).to(dtype)
    grad = torch.randn_like(y)
    plain = torch.nn.functional.linear(x.float(), weight.float(), bias)
    found = torch.autograd.grad(y.mul_(1), leaves, grad)
    torch.testing.assert_close(found, torch.autograd.grad(plain, leaves, grad.float()))


def test_backward_uses_the_weight_of_its_own_forward():
    x, state = torch.randn(2, 16, requires_grad=True), frozen_state(torch.eye(16))
    y = matmul(x, state.CB, state=state)
    state.reset_grads()
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.ones(2, 16))
