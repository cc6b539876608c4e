import copy

import pytest
import torch

import bnb_core.functional as F
from bnb_core.functional.stored_state import pack_dict_to_tensor, unpack_tensor_to_dict

KEY = "quant_state.bitsandbytes__nf4"


@pytest.fixture
def quantized(device):
    return F.quantize_nf4(torch.randn(8, 128, device=device), compress_statistics=True)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("prefix", ["", "layers.0.weight."])
def test_saved_forms_load(quantized, device, packed, prefix):
    _, state = quantized
    saved = {prefix + key: value for key, value in state.as_dict(packed).items()}
    keys = list(saved)
    assert F.QuantState.from_dict(saved, device) == state
    assert list(saved) == keys


def test_key_order(quantized):
    assert list(quantized[1].as_dict()) == [
        *("quant_type", "absmax", "blocksize", "quant_map", "dtype", "shape"),
        *("nested_absmax", "nested_blocksize", "nested_quant_map", "nested_dtype", "nested_offset"),
    ]


def test_blockwise_states_load(device):
    _, state = F.quantize_blockwise(torch.randn(5000, device=device), nested=True)
    assert F.QuantState.from_dict(state.as_dict(packed=True), device) == state


def test_indexing_and_equality(quantized):
    _, state = quantized
    absmax, shape, dtype, blocksize, (offset, state2), quant_type = state
    assert (absmax, offset, state2) == (state.absmax, state.offset, state.state2)
    assert (shape, dtype, blocksize, quant_type) == ((8, 128), torch.float32, 64, "nf4")
    other = copy.deepcopy(state)
    assert other == state
    other.state2.absmax += 1
    assert other != state


def test_unnesting_by_assignment(quantized):
    packed, state = quantized
    expected = F.dequantize_4bit(packed, state)
    state.absmax = F.dequantize_blockwise(state.absmax, state.state2) + state.offset
    state.nested, state.offset, state.state2 = False, None, None
    assert torch.equal(F.dequantize_4bit(packed, state), expected)


def settings(**changes):
    return lambda saved: saved.update({KEY: pack_dict_to_tensor(unpack_tensor_to_dict(saved[KEY]) | changes)})


def text(content):
    return lambda saved: saved.update({KEY: torch.tensor(list(content), dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        pytest.param(lambda saved: saved.pop(KEY), "needs 'quant_type'", id="no-settings"),
        pytest.param(lambda saved: saved.pop("nested_absmax"), "lacks 'nested_absmax'", id="no-second-level"),
        pytest.param(lambda saved: saved.update(absmax=saved["absmax"][1:]), "absmax must hold 16", id="short-absmax"),
        pytest.param(text(b'{"quant'), "not valid JSON", id="truncated-json"),
        pytest.param(text(b"[" * 50000), "not valid JSON", id="deep-json"),
        pytest.param(text(b"[]"), "not a JSON object", id="json-list"),
        pytest.param(text(b" " * 70000), "at most", id="oversized-json"),
        pytest.param(settings(shape=[-8, -128]), "negative", id="negative-shape"),
        pytest.param(settings(shape=[80, 128]), "absmax must hold 160", id="larger-shape"),
        pytest.param(settings(blocksize=0), "blocksize", id="block-0"),
        pytest.param(settings(blocksize=64.0), "blocksize", id="fractional-block"),
        pytest.param(settings(nested_blocksize=48), "nested blocksize", id="nested-block-48"),
        pytest.param(settings(nested_offset=1e99), "nested_offset", id="huge-offset"),
        pytest.param(settings(quant_type="int4"), "quant_type", id="unknown-type"),
        pytest.param(settings(dtype="load"), "dtype", id="not-a-dtype"),
    ],
)
def test_damaged_checkpoints_are_refused(quantized, device, damage, message):
    saved = quantized[1].as_dict(packed=True)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        F.QuantState.from_dict(saved, device)


@pytest.mark.parametrize("use", ["dequantize", "matmul"])
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        pytest.param("absmax", lambda old: old[1:], ValueError, "absmax must hold 16", id="short-absmax"),
        pytest.param("absmax", lambda old: old.float(), ValueError, "torch.uint8", id="cast-absmax"),
        pytest.param("absmax", lambda old: old.to("meta"), RuntimeError, "one device", id="absmax-elsewhere"),
        pytest.param("shape", lambda old: (9, 128), ValueError, "576 bytes", id="larger-shape"),
        pytest.param("shape", lambda old: (-8, 128), ValueError, "shape", id="negative-shape"),
        pytest.param("blocksize", lambda old: 48, ValueError, "blocksize", id="block-48"),
        pytest.param("quant_type", lambda old: "int4", ValueError, "quant_type", id="unknown-type"),
        pytest.param("state2", lambda old: None, ValueError, "second level", id="no-second-level"),
    ],
)
def test_damaged_states_never_reach_a_kernel(quantized, device, use, name, change, error, message):
    packed, state = quantized
    setattr(state, name, change(getattr(state, name)))
    x = torch.randn(128, device=device)
    with pytest.raises(error, match=message):
        F.dequantize_4bit(packed, state) if use == "dequantize" else F.matmul_4bit(x, packed, state)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_a_saved_codebook_must_be_its_types_own(quant_type):
    saved = F.quantize_4bit(torch.randn(4, 64), quant_type=quant_type)[1].as_dict(packed=True)
    values = saved["quant_map"]
    assert F.QuantState.from_dict({**saved, "quant_map": values.bfloat16().float()}, "cpu").quant_type == quant_type
    for other in 2 * values, values.flip(0), values[:8]:
        with pytest.raises(ValueError, match=f"does not hold the 16 values of {quant_type}"):
            F.QuantState.from_dict({**saved, "quant_map": other}, "cpu")
