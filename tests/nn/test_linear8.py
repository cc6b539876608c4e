"""`Linear8bitLt` and `Int8Params` as ordinary modules and parameters."""

import copy
import gc
import io
import pickle
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bnb_core.functional as F
from bnb_core.nn import Int8Params, Linear8bitLt, maybe_rearrange_weight

pytestmark = pytest.mark.filterwarnings("ignore:This Linear8bitLt is not quantized yet")
STAGES = ["unquantized", "quantized", "used"]


def make_layer(stage="quantized", device="cpu", **options):
    options = {"has_fp16_weights": False, "threshold": 6.0, **options}
    layer = Linear8bitLt(48, 16, device=device, **options)
    if stage != "unquantized":
        layer.to(device)
    if stage == "used":
        output(layer)
    return layer


def output(layer, device=None):
    x = torch.randn(3, 48, generator=torch.Generator().manual_seed(1))
    x[1, 5] = 20
    return layer(x.to(device or layer.weight.device)).detach().cpu()


def assert_same_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def assert_quantized(layer, device="cpu"):
    weight = layer.weight
    assert type(weight) is Int8Params
    assert (weight.dtype, weight.SCB.dtype, weight.requires_grad) == (torch.int8, torch.float32, False)
    assert {weight.device.type, weight.SCB.device.type, layer.state.SCB.device.type} == {device}
    assert weight.CB.data_ptr() == layer.state.CB.data_ptr() == weight.data_ptr()


@pytest.fixture(params=[0.0, 6.0], ids=["no-threshold", "threshold"])
def case(request, golden):
    return next(case for case in golden["layers"] if case["options"].get("threshold") == request.param)


def assert_golden_output(layer, case, golden, device):
    y = layer(golden["inputs"]["x"].to(device, torch.float16))
    torch.testing.assert_close(y.cpu(), case["output"], rtol=2e-3, atol=2e-3)


def test_golden_weights_quantize_to_the_same_checkpoint(case, golden, device):
    layer = Linear8bitLt(192, 24, **case["options"])
    layer.load_state_dict({"weight": golden["inputs"]["weight"], "bias": golden["inputs"]["x"][1, :24]})
    saved = layer.to(device).state_dict()
    assert list(saved) == list(case["state_dict"])
    assert_same_weights(dict(saved), case["state_dict"])
    assert_golden_output(layer, case, golden, device)


def test_golden_checkpoints_load(case, golden, device):
    layer = Linear8bitLt(192, 24, **case["options"], device=device)
    layer.load_state_dict(case["state_dict"])
    assert_golden_output(layer, case, golden, device)


def test_golden_pickles_load(case, golden, device):
    ours = {item.__name__: item for item in (Linear8bitLt, F.MatmulLtState, maybe_rearrange_weight)}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return ours[name] if module.startswith("bitsandbytes") else super().find_class(module, name)

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    layer = torch.load(io.BytesIO(case["pickled"].numpy()), device, module, weights_only=False)
    assert_quantized(layer, device)
    layer.load_state_dict(case["state_dict"])
    assert_golden_output(layer, case, golden, device)


@pytest.mark.parametrize("target", [*STAGES, "meta", "quantized-meta"])
@pytest.mark.parametrize("source", STAGES)
@pytest.mark.parametrize("assign", [False, True], ids=["copy", "assign"])
def test_a_layer_loads_its_own_state_dict(device, assign, source, target):
    original = make_layer(source, device)
    if "meta" in target:
        layer = make_layer().to("meta") if "quantized" in target else make_layer("unquantized", "meta")
    else:
        layer = make_layer(target, device)
    layer.load_state_dict(original.state_dict(), assign=assign)
    assert torch.equal(output(layer), output(original))
    if source == "unquantized":
        original.to(device), layer.to(device)
    assert_quantized(layer, device)
    assert_same_weights(layer.state_dict(), original.state_dict())


def test_loading_copies_in_place(device):
    saved, layer = make_layer().state_dict(), make_layer("used", device)
    keys, pointers = list(saved), (layer.weight.data_ptr(), layer.weight.SCB.data_ptr())
    layer.load_state_dict(saved)
    assert (layer.weight.data_ptr(), layer.weight.SCB.data_ptr()) == pointers
    assert list(saved) == keys


@pytest.mark.parametrize("stage", ["unquantized", "quantized"])
def test_a_meta_layer_is_materialized_and_then_loaded(device, stage):
    original = make_layer(device=device)
    layer = make_layer(stage).to("meta").to_empty(device=device)
    layer.load_state_dict(original.state_dict())
    assert torch.equal(output(layer), output(original))


@pytest.mark.parametrize("first", ["weight", "SCB"])
def test_codes_and_scales_may_come_from_different_shards(first):
    original, layer = make_layer(), make_layer("unquantized")
    saved = original.state_dict()
    layer.load_state_dict({first: saved.pop(first)}, strict=False)
    layer.load_state_dict(saved, strict=False)
    assert torch.equal(output(layer), output(original))


def test_a_trainable_layer_decodes_a_quantized_checkpoint():
    saved, layer = make_layer().state_dict(), make_layer(has_fp16_weights=True)
    layer.load_state_dict(saved)
    assert torch.equal(layer.weight, F.int8_vectorwise_dequant(saved["weight"], saved["SCB"]))
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("layout", [None, 0, "row", torch.tensor([0])], ids=repr)
def test_older_spellings_of_the_weight_format(layout):
    original, layer = make_layer(), make_layer()
    saved = {**original.state_dict(), "weight_format": layout}
    layer.load_state_dict({key: value for key, value in saved.items() if value is not None})
    assert torch.equal(output(layer), output(original))


@pytest.mark.parametrize("stage", ["unquantized", "used"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        pytest.param({"weight_format": torch.tensor(2)}, ValueError, "row-major", id="tiled-format"),
        pytest.param({"weight_format": "col32"}, ValueError, "row-major", id="named-format"),
        pytest.param({"SCB": torch.ones(15)}, RuntimeError, "each of 16 rows", id="short-scales"),
        pytest.param({"weight": torch.ones(16, 47, dtype=torch.int8)}, RuntimeError, "size mismatch", id="other-shape"),
        pytest.param({"weight": torch.ones(16, 48)}, RuntimeError, "int8 with SCB", id="codes-cast-to-float"),
    ],
)
def test_a_bad_checkpoint_leaves_the_layer_as_it_was(stage, change, error, message):
    layer = make_layer(stage)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer.load_state_dict({**make_layer().state_dict(), **change})
    assert_same_weights(layer.state_dict(), before)


def test_missing_scales_are_reported():
    saved = make_layer().state_dict()
    del saved["SCB"]
    assert make_layer().load_state_dict(saved, strict=False).missing_keys == ["SCB"]


def through_torch_save(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, through_torch_save, lambda layer: pickle.loads(pickle.dumps(layer))],
    ids=["deepcopy", "torch.save", "pickle"],
)
def test_copies_are_equal_and_independent(device, duplicate, stage):
    original = make_layer(stage, device)
    layer = duplicate(original)
    expected = output(original)
    for tensor in original.state_dict().values():
        tensor.zero_()
    assert type(layer.weight) is Int8Params
    assert torch.equal(output(layer), expected)
    assert_quantized(layer.to(device) if stage == "unquantized" else layer, device)


@pytest.mark.parametrize("has_fp16_weights", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_states_compare_by_value(device, stage, has_fp16_weights):
    layer = make_layer(stage, device, has_fp16_weights=has_fp16_weights)
    other = copy.deepcopy(layer)
    assert layer.state == other.state
    other.state.threshold = 1.0
    assert layer.state != other.state
    assert layer.state != make_layer("used", device).state


def test_a_weight_alone_keeps_its_class_and_attributes():
    weight = make_layer("used").weight
    assert set(vars(weight)) == {"CB", "SCB", "has_fp16_weights"}
    shallow, loaded = copy.copy(weight), through_torch_save(weight, weights_only=True)
    rebuilt = Int8Params(weight.data, requires_grad=False, _is_hf_initialized=True, **vars(weight))
    assert shallow.data_ptr() == weight.data_ptr()
    for other in (shallow, loaded, rebuilt, weight.to(torch.float16), weight.to("cpu", torch.float16)):
        assert type(other) is Int8Params
        assert_same_weights((other.data, other.CB, other.SCB), (weight.data, weight.data, weight.SCB))


@pytest.mark.parametrize(
    ("move", "quantizes"),
    [
        pytest.param(lambda weight: weight.to("cpu"), True, id="to-cpu"),
        pytest.param(lambda weight: weight.cpu(), True, id="cpu"),
        pytest.param(lambda weight: weight.to(device=torch.device("cpu"), dtype=torch.half), True, id="keywords"),
        pytest.param(lambda weight: weight.to(torch.ones(1)), True, id="like-a-tensor"),
        pytest.param(lambda weight: weight.to(torch.half), False, id="dtype-only"),
        pytest.param(lambda weight: weight.to("meta"), False, id="meta"),
    ],
)
def test_only_a_move_to_a_device_quantizes(move, quantizes):
    weight = Int8Params(torch.randn(4, 8))
    moved = move(weight)
    assert (moved.dtype is torch.int8, moved is weight) == (quantizes, quantizes)


def test_a_subclass_quantizes_as_it_would_under_bitsandbytes(device):
    dense = torch.randn(4, 8)
    weight, expected = Int8Params(dense), Int8Params(dense).to(device)
    for _ in range(2):
        assert weight._quantize(device) is weight
        assert_same_weights((weight.data, weight.SCB), (expected.data, expected.SCB))


def test_init_8bit_state_quantizes_the_layers_own_weight(device):
    layer = make_layer("unquantized", device)
    layer.init_8bit_state()
    assert_quantized(layer, device)


def test_weights_beyond_the_range_of_float16(device):
    weight = Int8Params(torch.tensor([[1e6, -2.5e5, 1.0]])).to(device)
    assert (weight.tolist(), weight.SCB.tolist()) == ([[127, -32, 0]], [1e6])


@pytest.mark.parametrize("stage", ["quantized", "used"])
@pytest.mark.parametrize(
    "cast",
    [
        pytest.param(lambda model: model.half(), id="half"),
        pytest.param(lambda model: model.to(torch.bfloat16), id="to-bfloat16"),
        pytest.param(lambda model: model.double(), id="double"),
        pytest.param(lambda model: model.type(torch.float16), id="type"),
        pytest.param(lambda model: model.cpu().share_memory(), id="share-memory"),
    ],
)
def test_casts_touch_neither_codes_nor_scales(device, cast, stage):
    layer = make_layer(stage, device, bias=False)
    before = copy.deepcopy(layer.state_dict())
    cast(torch.nn.Sequential(layer)).to(device)
    assert_quantized(layer, device)
    assert_same_weights(layer.state_dict(), before)


@pytest.mark.parametrize("option", ["swap_module_params", "overwrite_module_params"])
def test_the_future_conversion_modes_of_torch(option):
    original = make_layer()
    switch = getattr(torch.__future__, f"set_{option}_on_conversion")
    switch(True)
    try:
        layer = make_layer("quantized").float()
        layer.load_state_dict(original.state_dict())
        dense = make_layer("unquantized")
        dense.load_state_dict(torch.nn.Linear(48, 16).state_dict())
        assert_quantized(dense.to("cpu"))
    finally:
        switch(False)
    assert_quantized(layer)
    assert torch.equal(output(layer), output(original))


@pytest.mark.gpu
@pytest.mark.parametrize("has_fp16_weights", [False, True])
def test_offloading_frees_the_gpu(gpu, has_fp16_weights):
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = torch.nn.Sequential(make_layer("unquantized", has_fp16_weights=has_fp16_weights)).cuda()
    expected = output(model, "cuda")
    model.cpu()
    assert torch.cuda.memory_allocated() == before
    torch.testing.assert_close(output(model, "cpu"), expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(output(model.to("cuda"), "cuda"), expected)


@pytest.mark.gpu
def test_offloading_only_the_data_frees_the_codes_and_keeps_the_scales(gpu):
    layer = make_layer(bias=False)
    layer.weight.data = layer.weight.data.cuda()
    expected, before = output(layer), torch.cuda.memory_allocated()
    layer.weight.data = layer.weight.data.cpu()
    assert before - torch.cuda.memory_allocated() >= layer.weight.numel()
    torch.testing.assert_close(output(layer), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_input_on_another_device_is_refused(gpu):
    with pytest.raises(RuntimeError, match="move them to one device"):
        output(make_layer(), "cuda")


def test_tied_layers_stay_tied(device):
    model = torch.nn.Sequential(make_layer("unquantized", bias=False), make_layer("unquantized", bias=False))
    model[1].weight = model[0].weight
    model.to(device)
    assert model[0].weight is model[1].weight
    assert torch.equal(output(model[0]), output(model[1]))


def test_torchs_transformer_layer_does_not_read_the_codes_as_floats():
    block = torch.nn.TransformerEncoderLayer(48, 2, 16, dropout=0, batch_first=True)
    block.linear1 = make_layer()
    x = torch.randn(2, 3, 48)
    with torch.no_grad():
        torch.testing.assert_close(block.train()(x), block.eval()(x), rtol=1e-2, atol=1e-2)


def test_a_replaced_weight_takes_effect(device):
    layer, other = make_layer("used", device, bias=False), make_layer(device=device, bias=False)
    layer.weight = other.weight
    assert torch.equal(output(layer), output(other))


def test_a_plain_parameter_with_scales_in_the_state():
    layer = make_layer("used")
    expected = output(layer)
    layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
    assert torch.equal(output(layer), expected)
    assert_quantized(layer.to("cpu"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 2, 3)], ids=str)
def test_any_leading_dimensions_in_the_dtype_of_the_input(device, leading, dtype):
    layer, x = make_layer(device=device), (4 * torch.randn(*leading, 48, device=device)).to(dtype)
    y = layer(x)
    assert (y.shape, y.dtype, layer.bias.dtype) == ((*leading, 16), dtype, torch.float32)
    assert torch.equal(y.reshape(-1, 16), layer(x.reshape(-1, 48)))


def test_refused_input_leaves_the_bias_alone():
    layer = make_layer()
    with pytest.raises(ValueError, match=r"as long as the input's \(47\)"):
        layer(torch.ones(1, 47, dtype=torch.float16))
    assert layer.bias.dtype is torch.float32


def test_training_after_inference_mode(device):
    layer, x = make_layer("unquantized", device), torch.randn(2, 48, dtype=torch.bfloat16, device=device)
    with torch.inference_mode():
        layer(x)
    layer(x.requires_grad_()).sum().backward()
    torch.optim.SGD([layer.bias], lr=0.1).step()
    assert layer.bias.grad.tolist() == [2] * 16
    assert x.grad.any()


def test_a_trainable_weight_learns_and_evaluation_sees_the_last_step(device):
    layer = make_layer(device=device, has_fp16_weights=True)
    x = torch.randn(64, 48, device=device)
    target, optimizer = x[:, :16], torch.optim.SGD(layer.parameters(), lr=2)
    start = torch.nn.functional.mse_loss(layer(x), target)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(layer(x), target).backward()
        optimizer.step()
    assert torch.nn.functional.mse_loss(layer(x), target) < start / 20
    layer.weight.data.zero_()
    assert torch.equal(layer.eval()(x), layer.bias.expand(64, 16))


@pytest.mark.parametrize("has_fp16_weights", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.torch_since("2.8")
def test_forward_and_backward_compile_into_one_graph(checkpointed, has_fp16_weights):
    layer = make_layer(has_fp16_weights=has_fp16_weights)

    def forward(x):
        return checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)

    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 5):
        x = (4 * torch.randn(m, 48)).requires_grad_()
        leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        found, expected = ((y, torch.autograd.grad(y.sum(), leaves)) for y in (compiled(x), layer(x)))
        torch.testing.assert_close(found, expected)
