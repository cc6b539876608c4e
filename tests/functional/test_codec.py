"""4-bit and blockwise quantization, against the format's definition."""

import numpy as np
import pytest
import torch

import bnb_core.functional as F
from bnb_core.backends.reference import blocks

QUANT_TYPES = ["nf4", "fp4"]
FORMATS = [
    pytest.param(F.quantize_nf4, F.dequantize_nf4, id="nf4"),
    pytest.param(F.quantize_fp4, F.dequantize_fp4, id="fp4"),
    pytest.param(F.quantize_blockwise, F.dequantize_blockwise, id="8-bit"),
]


def nearest_in_float64(x, book, blocksize):
    pieces = []
    for block in x.cpu().double().flatten().split(blocksize):
        scale, values = block.abs().max(), book.cpu().double()
        pieces.append(values[(block[:, None] / scale - values).abs().argmin(dim=1)] * scale)
    return torch.cat(pieces).view(x.shape)


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
@pytest.mark.parametrize(
    ("shape", "dtype", "blocksize"),
    [
        pytest.param((), torch.float32, 64, id="scalar"),
        pytest.param((1,), torch.float16, 64, id="one-element"),
        pytest.param((1, 2), torch.float32, 64, id="one-byte-is-not-transposed"),
        pytest.param((192,), torch.bfloat16, 64, id="vector"),
        pytest.param((7, 33), torch.float16, 32, id="odd-count"),
        pytest.param((2, 3, 5, 171), torch.float32, 4096, id="short-last-block"),
        *[pytest.param((9, 512), torch.bfloat16, size, id=f"block-{size}") for size in (128, 256, 512, 1024, 2048)],
    ],
)
def test_round_trip_gives_the_nearest_value(device, quantize, dequantize, shape, dtype, blocksize):
    x = torch.randn(shape).to(device, dtype)
    codes, state = quantize(x, blocksize=blocksize)
    y = dequantize(codes, state)
    assert (y.shape, y.dtype, y.device) == (x.shape, dtype, x.device)
    best = (nearest_in_float64(x, state.code, blocksize) - x.cpu()).abs()
    slack = (torch.finfo(dtype).eps + 1e-5) * x.abs().max().item()
    assert ((y.cpu().double() - x.cpu()).abs() <= best + slack).all()


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda w: w.t(), id="transposed"),
        pytest.param(lambda w: w[::3], id="strided"),
        pytest.param(lambda w: w[:, 5:133], id="columns"),
        pytest.param(lambda w: w[:1].expand(5, -1), id="expanded"),
        pytest.param(lambda w: w.flatten()[1:], id="odd-offset"),
        pytest.param(lambda w: w[:0], id="empty"),
        pytest.param(lambda w: w.requires_grad_(), id="requires-grad"),
    ],
)
def test_views_quantize_like_copies(device, quantize, dequantize, view):
    x = view(torch.randn(24, 192, device=device, dtype=torch.float16))
    y = dequantize(*quantize(x, blocksize=64))
    assert y.shape == x.shape
    assert not y.requires_grad
    assert torch.equal(y, dequantize(*quantize(x.detach().contiguous().clone(), blocksize=64)))


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
def test_strips_do_not_change_the_result(monkeypatch, quantize, dequantize):
    x = torch.randn(3 * 4096 + 77)
    expected = dequantize(*quantize(x, blocksize=128))
    monkeypatch.setattr(blocks, "strip_length", lambda like: 4096)
    assert torch.equal(dequantize(*quantize(x, blocksize=128)), expected)


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
@pytest.mark.parametrize("scale", [1e-42, 1e-30, 5e37], ids=["subnormal", "tiny", "huge"])
def test_extreme_scales_pick_the_usual_codes(device, quantize, dequantize, scale):
    x = torch.tensor([4.0, -3, 0, 1] * 16, device=device)
    power_of_two = 2.0 ** torch.tensor(scale, dtype=torch.float64).log2().round().item()
    scaled = (x.double() * power_of_two).float()
    assert torch.equal(quantize(scaled, blocksize=64)[0], quantize(x, blocksize=64)[0])


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_value_spoils_only_its_block(device, quantize, dequantize, bad):
    x = torch.randn(3, 64, device=device)
    expected = dequantize(*quantize(x, blocksize=64))
    x[1, 9] = bad
    y = dequantize(*quantize(x, blocksize=64))
    assert y[1].isnan().all()
    assert torch.equal(y[::2], expected[::2])


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_with_nested_scales_too_it_spoils_only_its_block(device, bad, traced, monkeypatch):
    monkeypatch.setattr("bnb_core.ops.blockwise.needs_dispatcher", lambda tensor: traced)
    x = torch.randn(3, 256 * 64, device=device)
    x[1, 9] = bad
    y = F.dequantize_4bit(*F.quantize_nf4(x, compress_statistics=True))
    assert y[1, :64].isnan().all()
    assert y.isfinite().sum() == x.numel() - 64
    assert (y - x)[y.isfinite()].norm() < 0.1 * x[y.isfinite()].norm()


def test_scales_whose_sum_overflows_can_be_nested(device):
    x = torch.randn(300, 64, device=device) * 1e37
    y = F.dequantize_4bit(*F.quantize_nf4(x, compress_statistics=True))
    assert (y.double() - x.double()).norm() < 0.1 * x.double().norm()


def test_a_spoilt_block_stays_alone_in_a_checkpoint(device):
    x = torch.randn(300, 64, device=device)
    x[7, 9] = torch.inf
    packed, state = F.quantize_nf4(x, compress_statistics=True)
    packed, loaded = packed.to(device), F.QuantState.from_dict(state.as_dict(packed=True), device)
    assert loaded == state
    y = F.matmul_4bit(torch.randn(1, 64).to(device, torch.bfloat16), packed, loaded)
    assert (~y.isfinite()).nonzero().tolist() == [[0, 7]]
    assert F.quantize_nf4(x[8:], compress_statistics=True)[1].state2.code.isfinite().all()


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
@pytest.mark.parametrize("blocksize", [np.int64(128), 128.0], ids=["numpy", "float"])
def test_block_sizes_of_other_types_can_be_saved(device, quantize, dequantize, blocksize):
    x = torch.randn(300, device=device)
    codes, state = quantize(x, blocksize=blocksize)
    loaded = F.QuantState.from_dict(state.as_dict(packed=True), device)
    assert torch.equal(dequantize(codes, loaded), dequantize(*quantize(x, blocksize=128)))


@pytest.mark.parametrize("quant_type", QUANT_TYPES)
def test_zero_blocks_stay_zero_with_nested_scales(device, quant_type):
    x = torch.randn(40, 64, device=device)
    x[3] = 0
    assert not F.dequantize_4bit(*F.quantize_4bit(x, compress_statistics=True, quant_type=quant_type))[3].any()


def test_empty_nested_state_is_finite(device):
    packed, state = F.quantize_nf4(torch.empty(0, 4, device=device), compress_statistics=True)
    assert state.offset == 0
    assert F.dequantize_4bit(packed, state).shape == (0, 4)


@pytest.mark.parametrize(
    ("quant_type", "values", "expected"),
    [
        pytest.param("nf4", [1.0, -1.0, 1.0], [0xF0, 0xF7], id="nf4-high-nibble-first-and-padded-with-zero"),
        pytest.param("nf4", [1.0, 0.0795803 / 2], [0xF7], id="nf4-tie-goes-down"),
        pytest.param("fp4", [1.0, -1.0, 1.0], [0x3B, 0x30], id="fp4-padded-with-zero"),
        pytest.param("fp4", [1.0, -0.0859375], [0x39], id="fp4-tie-goes-toward-zero"),
        pytest.param("fp4", [1e20, 1e-30, -1e-30, -0.0], [0x30, 0x80], id="fp4-keeps-the-sign-but-not-of-zero"),
    ],
)
def test_4bit_codes(device, quant_type, values, expected):
    packed, _ = F.quantize_4bit(torch.tensor(values, device=device), quant_type=quant_type)
    assert packed.flatten().tolist() == expected


def test_8bit_ties_go_to_the_even_index(device):
    book = torch.arange(-127, 129) / 128
    x = torch.tensor([128, 0.5, 1.5, -0.5, 0], device=device) / 128
    assert F.quantize_blockwise(x, book)[0].tolist() == [255, 128, 128, 126, 127]


def test_8bit_books_need_no_order(device):
    x, book = torch.randn(1000, device=device), F.create_dynamic_map()
    shuffled = F.dequantize_blockwise(*F.quantize_blockwise(x, book[torch.randperm(256)]))
    assert torch.equal(shuffled, F.dequantize_blockwise(*F.quantize_blockwise(x)))


def test_8bit_nested(device):
    x = torch.randn(20000, device=device)
    codes, state = F.quantize_blockwise(x, blocksize=64, nested=True)
    assert (state.absmax.dtype, state.state2.blocksize) == (torch.uint8, 64)
    assert (F.dequantize_blockwise(codes, state) - x).norm() < 0.02 * x.norm()


@pytest.mark.parametrize("storage", [torch.int8, torch.float16, torch.bfloat16, torch.float32])
def test_storage_reinterprets_the_bytes(device, storage):
    x = torch.randn(6, 44, device=device)
    plain, state = F.quantize_nf4(x)
    packed, _ = F.quantize_nf4(x, quant_storage=storage)
    assert (packed.dtype, packed.shape) == (storage, (132 // storage.itemsize, 1))
    assert torch.equal(packed.flatten().view(torch.uint8), plain.flatten())
    assert torch.equal(F.dequantize_4bit(packed, state), F.dequantize_4bit(plain, state))


def test_transposed_packed_data_decodes_transposed(device):
    packed, state = F.quantize_nf4(torch.randn(6, 44, device=device))
    assert torch.equal(F.dequantize_4bit(packed.t(), state), F.dequantize_4bit(packed, state).t())


@pytest.mark.parametrize(("quantize", "dequantize"), FORMATS)
def test_buffers_receive_the_results(device, quantize, dequantize):
    x = torch.randn(6, 44, device=device)
    codes, state = quantize(x, blocksize=64)
    out, absmax = torch.empty_like(codes), torch.empty_like(state.absmax)
    assert quantize(x, absmax=absmax, out=out, blocksize=64)[0] is out
    decoded = torch.empty(44, 6, device=device).t()
    assert dequantize(out, absmax=absmax, out=decoded, blocksize=64) is decoded
    assert torch.equal(decoded, dequantize(codes, state))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        pytest.param(lambda x: F.quantize_4bit(x, blocksize=0), "blocksize", id="block-0"),
        pytest.param(lambda x: F.quantize_4bit(x, blocksize=48), "blocksize", id="block-48"),
        pytest.param(lambda x: F.quantize_blockwise(x, blocksize=48), "blocksize", id="8-bit-block-48"),
        pytest.param(lambda x: F.quantize_4bit(x, quant_type="int4"), "quant_type", id="unknown-type"),
        pytest.param(lambda x: F.quantize_4bit(x.double()), "dtype", id="float64"),
        pytest.param(lambda x: F.quantize_blockwise(x.int()), "dtype", id="integers"),
        pytest.param(lambda x: F.quantize_4bit(x, quant_storage=torch.int64), "quant_storage", id="unknown-storage"),
        pytest.param(lambda x: F.quantize_4bit(x[:6], quant_storage=torch.half), "whole number", id="ragged-storage"),
        pytest.param(lambda x: F.quantize_4bit(x, out=x), "out must hold 64", id="wrong-out"),
        pytest.param(lambda x: F.quantize_blockwise(x, x), "code must hold 256", id="short-book"),
        pytest.param(lambda x: F.dequantize_4bit(x.byte(), absmax=x), "both absmax and out", id="no-state"),
        pytest.param(lambda x: F.dequantize_blockwise(x.byte(), absmax=x), "absmax must hold 1 ", id="long-absmax"),
        pytest.param(lambda x: F.dequantize_4bit(*F.quantize_4bit(x), out=x[1:]), "out must have", id="short-out"),
    ],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(128, device=device))


@pytest.mark.gpu
def test_nested_quantization_can_be_captured(gpu):
    x, graph = torch.randn(64, 512, device="cuda"), torch.cuda.CUDAGraph()
    F.quantize_nf4(x, compress_statistics=True)
    with torch.cuda.graph(graph):
        y = F.dequantize_4bit(*F.quantize_nf4(x, compress_statistics=True))
    x.normal_()
    graph.replay()
    assert torch.equal(y, F.dequantize_4bit(*F.quantize_nf4(x, compress_statistics=True)))
