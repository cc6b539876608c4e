"""A weight is checked once, keeps nothing alive, and is checked again when anything about it changes."""

import gc
import weakref

import pytest
import torch

import bnb_core.functional as F
from bnb_core.backends import Backend, using
from bnb_core.ops import prepared


class Counting(Backend):
    prepared = 0

    def prepare_matmul4(self, *args, **kwargs):
        self.prepared += 1
        return super().prepare_matmul4(*args, **kwargs)

    def prepare_int8(self, *args):
        self.prepared += 1
        return super().prepare_int8(*args)


def four_bit(device="cpu"):
    """A product, and the tensors that it reads."""
    (packed, state), bias = F.quantize_nf4(torch.randn(8, 64).to(device), compress_statistics=True), torch.randn(8)
    bias = bias.to(device)
    operands = packed, bias, state.absmax, state.offset, state.state2.absmax, state.state2.code
    return lambda x: F.matmul_4bit(x, packed, state, bias=bias), operands


def int8(device="cpu"):
    state, bias = F.MatmulLtState(), torch.randn(8, device=device)
    state.CB, state.SCB, _ = F.int8_vectorwise_quant(torch.randn(8, 64, device=device))
    return lambda x: F.matmul(x, state.CB, state=state, bias=bias), (state.CB, bias, state.SCB)


@pytest.mark.parametrize("make", [four_bit, int8])
def test_one_preparation_serves_every_length(make):
    product, _ = make()
    with using(Counting(), "cpu") as backend:
        for shape in (1, 64), (7, 64), (2, 30, 64), (64,):
            product(torch.randn(shape))
        assert backend.prepared == 1
        with pytest.raises(ValueError, match="63"):
            product(torch.randn(2, 63))
    with using(Counting(), "cpu") as other:
        product(torch.randn(1, 64))
    assert other.prepared == 1


@pytest.mark.parametrize("make", [four_bit, int8])
def test_products_go_with_their_weight(device, make):
    gc.collect()
    before = len(prepared._attached)
    product, operands = make(device)
    product(torch.randn(2, 64, device=device, requires_grad=True)).sum().backward()
    assert len(prepared._attached) == before + 1
    references = [weakref.ref(operand) for operand in operands[:3]]
    del product, operands
    assert [reference() for reference in references] == [None] * 3
    assert len(prepared._attached) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("make", "item"), [*((four_bit, item) for item in range(7)), *((int8, item) for item in range(4))]
)
def test_released_storage_is_an_error(device, make, item, dtype):
    (product, operands), x = make(device), torch.randn(2, 64, device=device, dtype=dtype)
    product(x)
    released = (x, *operands)[item]
    if item == 6:  # the codebook may be shared with other states
        released.data = released.clone()
    released.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory of its own"):
        product(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_an_offset_that_was_cast_counts_at_its_value(device, dtype):
    packed, state = F.quantize_nf4(x := torch.randn(8, 64, device=device), compress_statistics=True)
    offset, results = state.offset.to(dtype), []
    for state.offset in offset, offset.float():
        gemv = F.gemv_4bit(x, packed, state=state)
        results.append((F.matmul_4bit(x, packed, state), F.dequantize_4bit(packed, state), gemv))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.absmax.untyped_storage().resize_(0), "no memory of its own"),
        (lambda state: state.absmax.resize_(7), "must hold 8 elements"),
        (lambda state: setattr(state, "blocksize", 32), "must hold 16 elements"),
        (lambda state: setattr(state, "shape", (9, 64)), "stated shape"),
        (lambda state: setattr(state, "quant_type", "nf5"), "quant_type must be"),
    ],
)
def test_dequantizing_notices_a_change(device, change, message):
    packed, state = F.quantize_nf4(torch.randn(8, 64, device=device))
    assert torch.equal(F.dequantize_4bit(packed, state), F.dequantize_4bit(packed, state))
    change(state)
    with pytest.raises((RuntimeError, ValueError), match=message):
        F.dequantize_4bit(packed, state)
