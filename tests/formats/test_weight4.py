"""Slices and joins of a weight decode to the very values that the whole does."""

import pytest
import torch

import bnb_core.functional as F
from bnb_core import Weight4
from bnb_core.ops.four_bit import dequantize
from bnb_core.ops.matmul4 import matmul4

FORMS = {
    "plain": {},
    "nested": {"compress_statistics": True},
    "bfloat16-storage": {"compress_statistics": True, "quant_storage": torch.bfloat16, "blocksize": 32},
}


def weight(*shape, device="cpu", **options):
    packed, state = F.quantize_4bit(torch.randn(shape, device=device), **options)
    return state.weight(packed)


def values(weight):
    return dequantize(weight, torch.float32)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "dim", "start", "stop"),
    [
        pytest.param((200, 256), 0, 64, 150, id="rows-from-a-group"),
        pytest.param((200, 256), 0, 70, 199, id="rows-from-inside-a-group"),
        pytest.param((200, 33), 0, 64, 71, id="rows-that-end-inside-a-byte"),
        pytest.param((200, 256), 0, 8, 8, id="no-rows"),
        pytest.param((200, 256), 1, 64, 192, id="columns"),
        pytest.param((200, 256), -1, 64, 64, id="no-columns"),
        pytest.param((200, 33), 1, 0, 33, id="all-columns"),
        pytest.param((3, 40, 128), 0, 1, 2, id="an-expert"),
        pytest.param((3, 40, 128), 1, 10, 25, id="rows-of-every-expert"),
        pytest.param((3, 40, 128), 2, 64, 128, id="columns-of-every-expert"),
    ],
)
def test_slice(device, form, shape, dim, start, stop):
    whole = weight(*shape, device=device, **FORMS[form])
    assert torch.equal(values(whole.slice(dim, start, stop)), values(whole).narrow(dim, start, stop - start))


def test_rows_share_the_codes_and_nested_scales():
    whole = weight(200, 256, compress_statistics=True)
    rows = whole.slice(0, 64, 128)
    assert rows.packed.data_ptr() == whole.packed.data_ptr() + 64 * 128
    assert rows.scales.codes.data_ptr() == whole.scales.codes.data_ptr() + 256


@pytest.mark.parametrize("form", ["plain", "nested"])
@pytest.mark.parametrize(
    ("shapes", "dim"),
    [
        pytest.param([(8, 128), (3, 128), (70, 128)], 0, id="rows"),
        pytest.param([(64, 33), (5, 33)], 0, id="the-last-ends-inside-a-byte"),
        pytest.param([(9, 128), (9, 64)], 1, id="columns"),
        pytest.param([(3, 4, 64), (3, 9, 64)], -2, id="rows-of-every-expert"),
    ],
)
def test_cat(device, form, shapes, dim):
    parts = [weight(*shape, device=device, **FORMS[form]) for shape in shapes]
    assert torch.equal(values(Weight4.cat(parts, dim)), torch.cat([values(part) for part in parts], dim))


def test_products_of_slices_add_up(device):
    whole, x = weight(96, 256, device=device, compress_statistics=True), torch.randn(3, 256, device=device)
    halves = [matmul4(x[:, at : at + 128], whole.slice(1, at, at + 128)) for at in (0, 128)]
    torch.testing.assert_close(sum(halves), matmul4(x, whole), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(matmul4(x, whole.slice(0, 5, 50)), matmul4(x, whole)[:, 5:50], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        pytest.param(lambda: weight(8, 256).slice(1, 0, 100), "multiples of 64, such as 64 or 128", id="split-block"),
        pytest.param(lambda: weight(8, 96).slice(0, 3, 8), "multiples of 2", id="row-starts-inside-a-block"),
        pytest.param(lambda: weight(8, 96).slice(1, 0, 64), "cut at 96.*smaller blocksize", id="blocks-cross-rows"),
        pytest.param(lambda: weight(8, 64).slice(0, 4, 9), "Cannot take 4:9", id="past-the-end"),
        pytest.param(lambda: weight(8, 64).slice(2, 0, 1), "no dimension 2", id="no-such-dimension"),
        pytest.param(lambda: Weight4.cat([]), "at least one", id="nothing"),
        pytest.param(lambda: Weight4.cat([weight(3, 96), weight(2, 96)]), "split a block", id="seam-inside-a-block"),
        pytest.param(lambda: Weight4.cat([weight(2, 64), weight(2, 128)]), "other sizes", id="other-width"),
        pytest.param(lambda: Weight4.cat([weight(2, 64), weight(2, 64, quant_type="nf4")]), "nf4", id="other-type"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ValueError, match=f"(?i){message}"):
        action()
