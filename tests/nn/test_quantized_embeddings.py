"""The quantized embeddings behave like ordinary modules."""

import copy
import functools
import gc
import pickle

import pytest
import torch
from safetensors.torch import load, save

from bnb_core import nn

N, K = 40, 96
# Each layer, and its largest relative error on normal weights.
ERRORS = {
    nn.EmbeddingNF4: 0.1,
    nn.EmbeddingFP4: 0.13,
    functools.partial(nn.Embedding4bit, quant_type="nf4", quant_storage=torch.bfloat16): 0.1,
    nn.Embedding8bit: 0.01,
}


@pytest.fixture(params=ERRORS, ids=["nf4", "fp4", "bf16-storage", "int8"])
def make(request):
    return request.param


def everything(layer):
    return layer(torch.arange(N, device=layer.weight.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_are_near_the_original(make, device, dtype):
    dense = torch.nn.Embedding(N, K, dtype=dtype)
    layer = make(N, K, dtype=dtype)
    layer.load_state_dict(dense.state_dict())
    rows = everything(layer.to(device)).cpu()
    assert (rows.dtype, rows.requires_grad) == (dtype, False)
    assert 0 < (rows - dense.weight).norm() / dense.weight.norm() < ERRORS[make]
    assert layer.weight.nbytes <= N * K


def test_warns_until_quantized(make):
    layer = make(N, K)
    with pytest.warns(UserWarning, match="not quantized yet"):
        assert torch.equal(everything(layer), layer.weight)


@pytest.mark.parametrize("target", ["fresh", "quantized", "meta", "assign"])
def test_loads_its_own_state_dict(make, device, target):
    layer = torch.nn.Sequential(make(N, K)).to(device)
    saved = load(save(layer.state_dict()))
    other = torch.nn.Sequential(make(N, K, device="meta" if target == "meta" else None))
    if target == "quantized":
        other.to(device)
    other.load_state_dict(saved, assign=target == "assign")
    assert torch.equal(everything(other.to(device)[0]), everything(layer[0]))
    assert other.state_dict().keys() == saved.keys()


def test_a_checkpoint_of_another_size_changes_nothing(make):
    layer = make(N, K).to("cpu")
    before = everything(layer)
    with pytest.raises(RuntimeError, match=r"shape|rows"):
        layer.load_state_dict(make(N + 8, K).to("cpu").state_dict())
    assert torch.equal(everything(layer), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_independent(make, device, duplicate):
    layer = make(N, K).to(device)
    copied, before = duplicate(layer), everything(layer)
    layer.load_state_dict(make(N, K).to(device).state_dict())
    assert type(copied.weight) is type(layer.weight)
    assert torch.equal(everything(copied), before)


def test_casts_change_the_result_and_not_the_table(make, device):
    layer = make(N, K).to(device)
    before = everything(layer)
    for cast in torch.float16, torch.bfloat16, torch.float64, torch.float32:
        assert torch.equal(everything(layer.to(cast)), before.to(cast))


@pytest.mark.gpu
def test_offload_frees_the_gpu(make, gpu):
    layer = make(N, K).cuda()
    before = everything(layer).cpu()
    assert torch.equal(everything(layer.cpu()), before)
    gc.collect()  # the layers of earlier tests
    held = torch.cuda.memory_allocated()
    assert torch.equal(everything(layer.cuda()).cpu(), before)
    layer.cpu()
    assert torch.cuda.memory_allocated() == held


@pytest.mark.gpu
def test_graph_capture(make, gpu):
    layer, rows = make(N, K).cuda(), torch.zeros(3, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(rows)
    rows += 7
    graph.replay()
    assert torch.equal(y, layer(rows))


@pytest.mark.parametrize("bits", [4, 8])
def test_tied_to_an_output_layer(device, bits):
    table = nn.EmbeddingNF4(N, K) if bits == 4 else nn.Embedding8bit(N, K)
    head = nn.LinearNF4(K, N, False) if bits == 4 else nn.Linear8bitLt(K, N, False, has_fp16_weights=False)
    head.weight = table.weight
    model = torch.nn.Sequential(table, head).to(device)
    rows = torch.arange(N, device=device)
    assert torch.equal(model(rows).argmax(-1), rows)
    assert head.weight is table.weight


@pytest.mark.torch_since("2.8")
def test_compiles_whole(make):
    layer = make(N, K).to("cpu")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(everything(compiled), everything(layer))
    torch.compiler.reset()


def test_meta_layer_gives_shapes(make):
    assert everything(make(N, K).to("cpu").to("meta")).shape == (N, K)


def test_table_without_its_scales(make):
    layer = make(N, K)
    layer.weight = torch.nn.Parameter(make(N, K).to("cpu").weight.data, requires_grad=False)
    with pytest.raises(ValueError, match="load the checkpoint's"):
        everything(layer)
