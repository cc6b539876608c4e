"""Looking rows up gives the bits of decoding the whole table and indexing it."""

import subprocess
import sys

import pytest
import torch

import bnb_core.functional as F
from bnb_core.ops.gather import gather_4bit, gather_int8
from bnb_core.ops.int8 import int8_dequantize

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
SHAPES = [
    pytest.param(50, 192, id="rows-of-whole-blocks"),
    pytest.param(700, 72, id="blocks-cross-rows"),
    pytest.param(9, 4104, id="wider-than-a-cta"),
    pytest.param(31, 10, id="no-groups-of-eight"),
    pytest.param(31, 33, id="rows-start-inside-bytes"),
    pytest.param(1, 1, id="one-element"),
]


def table(n, k, device):
    return torch.randn(n, k, device=device) * torch.logspace(-2, 1, n, device=device)[:, None]


def look_up(rows, packed, state, dtype=torch.float32):
    return gather_4bit(rows, packed, state.shape, state.quant_type, dtype, *state.scales())


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(("n", "k"), SHAPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("quant_type", "nested", "blocksize"), [("nf4", False, 64), ("fp4", True, 32)])
def test_4bit(device, n, k, dtype, quant_type, nested, blocksize):
    packed, state = F.quantize_4bit(table(n, k, device).to(dtype), None, None, blocksize, nested, quant_type)
    rows = torch.cat([torch.randint(n, (10,)), torch.tensor([0, n - 1])]).view(3, 4).t().to(device)
    expected = F.dequantize_4bit(packed, state)[rows]
    assert torch.equal(look_up(rows, packed, state, dtype), expected)
    assert torch.equal(look_up(rows.int(), misaligned(packed), state, dtype), expected)


@pytest.mark.parametrize(("n", "k"), SHAPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_int8(device, n, k, dtype):
    codes, scales, _ = F.int8_vectorwise_quant(table(n, k, device))
    rows = torch.cat([torch.randint(n, (10,)), torch.tensor([0, n - 1])]).view(3, 4).t().to(device)
    expected = int8_dequantize(codes.cpu(), scales.cpu(), dtype).to(device)[rows]
    assert torch.equal(gather_int8(rows, codes, scales, dtype), expected)
    assert torch.equal(gather_int8(rows.int(), misaligned(codes), scales, dtype), expected)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (70_000,)], ids=str)
def test_any_shape_of_indices(device, shape):
    packed, state = F.quantize_nf4(table(5, 16, device))
    rows = torch.randint(5, shape, device=device)
    assert torch.equal(look_up(rows, packed, state), F.dequantize_4bit(packed, state)[rows])


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_index_outside_the_table(index):
    rows = torch.tensor([0, index])
    with pytest.raises(IndexError, match=f"{index} is out of range for a table of 5 rows"):
        look_up(rows, *F.quantize_nf4(table(5, 1, "cpu")))
    with pytest.raises(IndexError, match=f"{index} is out of range for a table of 5 rows"):
        gather_int8(rows, *F.int8_vectorwise_quant(table(5, 8, "cpu"))[:2], torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(("layer", "index"), [("EmbeddingNF4", 5), ("Embedding8bit", -1)])
def test_index_outside_the_table_asserts_on_a_gpu(gpu, layer, index):
    """An assertion ends the CUDA context, so it gets a process of its own."""
    code = f"import torch, bnb_core; bnb_core.nn.{layer}(5, 64).cuda()(torch.tensor([0, {index}]).cuda()).cpu()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
    assert "outside [0, num_embeddings)" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        pytest.param({"rows": torch.zeros(1)}, "dtype of the indices", id="float-indices"),
        pytest.param({"shape": (9, 64)}, "pack into 288 bytes", id="shape-beyond-the-data"),
        pytest.param({"shape": (512,)}, "num_embeddings, embedding_dim", id="vector"),
        pytest.param({"absmax": torch.ones(7)}, "absmax must hold 8", id="absmax-one-short"),
        pytest.param({"quant_type": "int4"}, "quant_type", id="unknown-type"),
    ],
)
def test_refused(change, message):
    packed, state = F.quantize_nf4(table(8, 64, "cpu"))
    vars(state).update(change)
    with pytest.raises(ValueError, match=message):
        look_up(change.get("rows", torch.tensor([1])), packed, state)


def test_int8_scales_one_short():
    codes, scales, _ = F.int8_vectorwise_quant(table(8, 64, "cpu"))
    with pytest.raises(ValueError, match=r"SCB\) must hold 8"):
        gather_int8(torch.tensor([1]), codes, scales[1:], torch.float32)
