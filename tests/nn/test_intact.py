"""A call or a read changes no parameter and no scale, and nothing that a layer does not own is quantized."""

import copy
import gc

import pytest
import torch
from torch.testing import assert_close

from bnb_core import nn
from nn.kinds import KINDS, LAYERS, TRAINABLE, K, N, arguments_for, each, output

pytestmark = pytest.mark.filterwarnings("ignore:This .* is not quantized")
CALLED_IN_ANY_DTYPE = {name: build for name, build in (KINDS | TRAINABLE).items() if name != "parametrized"}


def places(module):
    """Where the parameters and the scales lie. Codebooks and settings are saved as copies."""
    saved = module.state_dict(keep_vars=True)
    held = {key: value for key, value in saved.items() if key.endswith(("weight", "bias", "absmax", "SCB"))}
    return {key: (type(value), value.dtype, value.data_ptr(), value.requires_grad) for key, value in held.items()}


def assert_same(found, expected):
    assert_close(dict(found), dict(expected), rtol=0, atol=0, equal_nan=True)


@each(CALLED_IN_ANY_DTYPE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_call_changes_nothing(device, build, dtype):
    module = build().to(device)
    before = places(module), copy.deepcopy(module.state_dict())
    output(module, device, dtype)
    assert places(module) == before[0]
    assert_same(module.state_dict(), before[1])


@each(LAYERS)
def test_a_call_before_the_first_move_changes_nothing(device, build):
    with torch.device(device):
        layer = build()
    before = places(layer)
    with pytest.warns(UserWarning, match="not quantized yet"):
        y = output(layer, device)
    assert places(layer) == before
    assert (y - output(layer.to(device), device)).norm() < 0.15 * y.norm()


@each(KINDS | TRAINABLE, "4-bit", "int8", "int8-trainable", "experts")
def test_a_float32_bias_trains_under_a_gradient_scaler(device, build):
    layer = build().to(device)
    before, optimizer = layer.bias.detach().clone(), torch.optim.SGD([layer.bias], lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=4)
    scaler.scale(output(layer, device, torch.float16).float().sum()).backward()
    scaler.step(optimizer)
    assert_close((before - layer.bias).sum().item(), 3.0 * N)


def read_everything(module):
    module.state_dict(), copy.deepcopy(module), repr(module), module.to(next(module.parameters()).device)
    for parameter in module.parameters():
        parameter.cpu(), parameter.to("meta"), parameter.to(torch.float16), parameter.to("cpu", copy=True)


@each(KINDS | TRAINABLE)
def test_a_read_changes_nothing(device, build):
    module = build().to(device)
    before = places(module)
    read_everything(module)
    assert places(module) == before


def capture(module, arguments):
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        return graph, module(*arguments)


def soil_free_memory():
    gc.collect()
    return [torch.full((size,), torch.nan, device="cuda") for size in (N, N * K // 4, N * K) for _ in range(64)]


@pytest.mark.gpu
@each(CALLED_IN_ANY_DTYPE)
def test_a_captured_first_call_outlasts_other_calls_and_reads(gpu, build):
    layer = build().cuda()
    expected = output(copy.deepcopy(layer), "cuda", torch.float16)
    arguments = arguments_for(layer, "cuda", torch.float16)
    graph, y = capture(layer, arguments)
    output(layer, "cuda", torch.bfloat16), read_everything(layer)
    _kept = soil_free_memory()
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_a_captured_call_of_an_int8_layer_that_was_never_moved(gpu):
    layer = nn.Linear8bitLt(K, N, has_fp16_weights=False, device="cuda")
    expected, arguments = output(copy.deepcopy(layer), "cuda"), arguments_for(layer, "cuda")
    graph, y = capture(layer, arguments)
    _kept = soil_free_memory()
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_layer", [False, True])
def test_moving_a_parameter_as_fsdp_does_brings_its_scales(gpu, in_a_layer):
    weight = nn.LinearNF4(K, N).cpu().weight if in_a_layer else nn.Params4bit(torch.randn(N, K)).cpu()
    weight.data = weight.to("cuda")
    assert weight.absmax.is_cuda
    assert weight.cpu().absmax.is_cpu


@each(LAYERS)
@pytest.mark.parametrize("action", ["call", "move", "cast", "copy", "load"])
def test_a_weight_that_is_tied_to_a_plain_module_stays_as_it_is(device, build, action):
    model = torch.nn.Sequential(torch.nn.Embedding(N, K), build()).to(device)
    table, layer = model
    layer.weight = weight = table.weight
    before, expected = weight.detach().clone(), output(layer, device)
    if action == "move":
        model.to(device)
    elif action == "cast":
        model.double().float()
    elif action == "copy":
        table, layer = copy.deepcopy(model)
    elif action == "load":
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    with pytest.warns(UserWarning, match="another module may share"):
        assert torch.equal(output(layer, device), expected)
    assert layer.weight is table.weight
    assert (type(table.weight), table.weight.requires_grad, vars(table.weight)) == (torch.nn.Parameter, True, {})
    assert torch.equal(table.weight, before)


@each(LAYERS, "4-bit", "4-bit-in-bfloat16", "int8")
def test_a_plain_table_that_borrowed_a_layers_weight_is_not_silently_wrong(device, build):
    model = torch.nn.Sequential(torch.nn.Embedding(N, K), build())
    table, layer = model
    table.weight = layer.weight
    assert torch.equal(output(table, "cpu"), layer.weight.data[[3, 23, 0]])
    model.to(device)
    notice, kind = (pytest.warns, UserWarning) if isinstance(layer, nn.Linear8bitLt) else (pytest.raises, ValueError)
    with notice(kind, match="the other way"):
        output(table, device)


@each(LAYERS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_quantized_checkpoint_unties_a_layer_from_a_plain_module(device, build, assign):
    source, layer, table = build().to(device), build().to(device), torch.nn.Embedding(N, K, device=device)
    layer.weight, before = table.weight, table.weight.detach().clone()
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(output(layer, device), output(source, device))
    assert torch.equal(table.weight, before)


@each(LAYERS)
def test_assigning_leaves_the_checkpoints_parameters_alone(build):
    source, layer = torch.nn.Linear(K, N), build()
    before = source.weight.detach().clone()
    layer.load_state_dict(source.state_dict(keep_vars=True), strict=False, assign=True)
    assert layer.to("cpu").weight.nbytes <= N * K
    assert (type(source.weight), source.weight.requires_grad) == (torch.nn.Parameter, True)
    assert torch.equal(source.weight, before)


@pytest.mark.parametrize(("bits", "kind", "tolerance"), [(8, nn.Linear8bitLt, 0.05), (4, nn.Linear4bit, 0.2)])
def test_a_tied_head_of_transformers(tmp_path, bits, kind, tolerance):
    """transformers 4 raises while it loads such a head, with bitsandbytes too."""
    transformers = pytest.importorskip("transformers", minversion="5")
    pytest.importorskip("bitsandbytes")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    dense = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    )
    dense.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=["down_proj"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    tokens = torch.arange(8).unsqueeze(0)
    expected, first, second = (each(tokens).logits for each in (dense, model, model))
    assert isinstance(model.lm_head, kind)
    assert torch.equal(first, second)
    assert (first - expected).norm() < tolerance * expected.norm()
    assert torch.equal(model.get_input_embeddings().weight, dense.get_input_embeddings().weight)


@each(CALLED_IN_ANY_DTYPE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_bias_or_a_scale_whose_memory_was_released_is_refused(device, build, dtype):
    for key in places(build().to(device)):
        module = build().to(device)
        output(module, device, dtype)
        module.state_dict(keep_vars=True)[key].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="no memory"):
            output(module, device, dtype)


@each(KINDS, "4-bit", "4-bit-table", "experts", "parametrized")
def test_a_checkpoint_with_another_codebook_is_refused(build):
    module, saved = build().to("cpu"), build().to("cpu").state_dict()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match="does not hold the 16 values"):
        module.load_state_dict({**saved, "weight.quant_map": 2 * saved["weight.quant_map"]})
    assert_same(module.state_dict(), before)


@each(KINDS)
@pytest.mark.parametrize("start", ["meta", "real"])
def test_emptying_a_module_keeps_its_real_scales(device, build, start):
    """FSDP's ranks above 0 hold real scales and no data, and are sent only the parameters."""
    source = build().to(device)
    module = copy.deepcopy(source)
    for name, old in list(module.named_parameters()) if start == "meta" else ():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, type(old)(old.data.to("meta"), old.requires_grad, **vars(old)))
    module.to_empty(device=device)
    for target, sent in zip(module.parameters(), source.parameters(), strict=True):
        target.data.copy_(sent.data)
    assert_same(module.state_dict(), source.state_dict())
    assert torch.equal(output(module, device), output(source, device))
