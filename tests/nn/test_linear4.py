"""`Linear4bit` and `Params4bit` behave like ordinary modules and parameters."""

import copy
import io
import operator
import pickle

import pytest
import torch

import bnb_core.functional as F
from bnb_core.nn import Linear4bit, LinearFP4, LinearNF4, Params4bit, fix_4bit_weight_quant_state_from_module

STORAGES = [torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32]
ATTRIBUTES = {
    "blocksize",
    "compress_statistics",
    "quant_type",
    "quant_state",
    "quant_storage",
    "bnb_quantized",
    "module",
}


@pytest.fixture(params=[torch.uint8, torch.bfloat16], ids=["uint8", "bfloat16"])
def layer(request, device):
    return LinearNF4(192, 24, quant_storage=request.param).to(device)


@pytest.fixture
def x(device):
    return torch.randn(3, 192, device=device)


def values(layer):
    return F.dequantize_4bit(layer.weight, layer.weight.quant_state)


def assert_whole(layer):
    assert type(layer.weight) is Params4bit
    assert vars(layer.weight).keys() == ATTRIBUTES
    assert layer.weight.module is layer
    assert layer.quant_state is layer.weight.quant_state


@pytest.mark.parametrize("kind", [LinearNF4, LinearFP4])
def test_first_move_quantizes_in_place(device, x, kind):
    layer = kind(192, 24)
    weight, dense = layer.weight, layer.weight.data.to(device)
    assert not layer.half().float().weight.bnb_quantized
    assert layer.to(device).weight is weight
    assert_whole(layer)
    assert (layer.weight.shape, layer.quant_state.quant_type) == ((2304, 1), kind.__name__[-3:].lower())
    assert (values(layer) - dense).norm() < 0.15 * dense.norm()
    torch.testing.assert_close(layer(x), x @ values(layer).t() + layer.bias)


def test_unquantized_layer_says_so():
    layer, x = Linear4bit(8, 4), torch.randn(8)
    with pytest.warns(UserWarning, match="not quantized yet"):
        torch.testing.assert_close(layer(x), layer.weight @ x + layer.bias)


@pytest.mark.parametrize(
    ("given", "first_input", "expected"),
    [
        pytest.param(None, torch.bfloat16, torch.bfloat16, id="bfloat16-adopted"),
        pytest.param(None, torch.float32, torch.float32, id="float32-adopted"),
        pytest.param(None, torch.float16, None, id="float16-not-adopted"),
        pytest.param(torch.bfloat16, torch.float32, torch.bfloat16, id="given"),
    ],
)
def test_compute_dtype(device, x, given, first_input, expected):
    layer = Linear4bit(192, 24, compute_dtype=given).to(device)
    with torch.inference_mode():
        assert layer(x.to(first_input)).dtype == first_input
    assert (layer.compute_dtype, layer.bias.dtype) == (expected, torch.float32)
    y = layer(x)
    y.sum().backward()
    assert y.dtype == x.dtype
    assert layer.bias.grad.tolist() == [3] * 24


@pytest.mark.parametrize(
    ("change", "error"),
    [
        pytest.param(lambda x: x.to(torch.uint8), ValueError, id="integers"),
        pytest.param(lambda x: x.bfloat16()[:, 1:], ValueError, id="wrong-width"),
        pytest.param(lambda x: x.bfloat16().to("meta"), RuntimeError, id="other-device"),
    ],
)
def test_bad_input_leaves_the_layer_as_it_was(layer, x, change, error):
    with pytest.raises(error, match="input"):
        layer(change(x))
    assert (layer.compute_type_is_set, layer.bias.dtype) == (False, torch.float32)


def test_eval_then_training_then_moving_keeps_the_weight(layer, x):
    expected = values(layer)
    layer.eval()(x)
    layer.train()(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, expected.sum(0).expand(3, 192))
    assert torch.equal(values(layer.cpu()), expected.cpu())


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(
    "cast",
    [
        pytest.param(lambda item: item.half(), id="half"),
        pytest.param(lambda item: item.double(), id="double"),
        pytest.param(lambda item: item.to(torch.bfloat16), id="to"),
        pytest.param(lambda item: item.to("cpu", torch.float16), id="with-device"),
        pytest.param(lambda item: item.type(torch.float16), id="type"),
    ],
)
def test_casts_keep_the_bits(device, storage, cast):
    layer = LinearNF4(192, 24, quant_storage=storage).to(device)
    expected = values(layer).cpu()
    assert cast(layer).bias.dtype != torch.float32
    assert_whole(layer)
    assert layer.weight.dtype == storage
    assert torch.equal(values(layer).cpu(), expected)


def test_casts_of_the_weight_itself_keep_the_bits(device):
    weight = Params4bit(torch.randn(8, 64), quant_storage=torch.bfloat16).to(device)
    for cast in (weight.to(torch.float16), weight.float(), weight.to(weight.device, torch.float32)):
        assert torch.equal(cast.view(torch.uint8), weight.view(torch.uint8))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(lambda device: Linear4bit(192, 24, device=device), id="unquantized"),
        pytest.param(lambda device: LinearNF4(192, 24).to(device), id="quantized"),
        pytest.param(lambda device: LinearFP4(192, 24, compress_statistics=False).to(device), id="other-format"),
        pytest.param(lambda device: Linear4bit(192, 24, device="meta"), id="meta"),
        pytest.param(lambda device: LinearNF4(192, 24).to(device).to("meta"), id="quantized-then-meta"),
        pytest.param(lambda device: LinearNF4(192, 24).to(device).to("meta").to_empty(device=device), id="emptied"),
    ],
)
def test_loads_its_own_state_dict(layer, x, device, target, assign):
    loaded = target(device)
    loaded.load_state_dict(layer.state_dict(), assign=assign)
    assert_whole(loaded)
    assert torch.equal(loaded(x), layer(x))


def test_loading_copies_and_keeps_addresses(device, x):
    source, layer = LinearNF4(192, 24).to(device), LinearNF4(192, 24).to(device)
    unquantized = Linear4bit(192, 24, device=device)
    addresses = layer.weight.data_ptr(), layer.weight.absmax.data_ptr(), layer.weight.offset.data_ptr()
    expected = source(x)
    for target in (layer, unquantized):
        target.load_state_dict(source.state_dict())
    source.weight.data.zero_(), source.weight.absmax.zero_()
    assert (layer.weight.data_ptr(), layer.weight.absmax.data_ptr(), layer.weight.offset.data_ptr()) == addresses
    assert torch.equal(layer(x), expected)
    assert torch.equal(unquantized(x), expected)


@pytest.mark.parametrize("start", ["unquantized", "quantized", "meta"])
def test_loads_a_floating_point_state_dict(device, start):
    dense = torch.nn.Linear(192, 24)
    layer = LinearNF4(192, 24, device="meta" if start == "meta" else None)
    (layer.to(device) if start == "quantized" else layer).load_state_dict(dense.state_dict())
    assert_whole(layer.to(device))
    packed, state = F.quantize_nf4(dense.weight.to(device), compress_statistics=True)
    assert torch.equal(values(layer), F.dequantize_4bit(packed, state))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        pytest.param(lambda saved: saved.pop("weight.absmax"), "lacks 'absmax'", id="no-absmax"),
        pytest.param(lambda saved: saved.update(weight=saved["weight"][1:]), "2304 bytes", id="short-weight"),
        pytest.param(lambda saved: saved.update(LinearNF4(24, 192).cpu().state_dict()), "shape", id="other-shape"),
        pytest.param(lambda saved: [saved.pop(key) for key in list(saved) if "." in key], "state", id="no-state"),
    ],
)
def test_a_bad_state_dict_changes_nothing(layer, x, damage, message):
    expected, saved = layer(x), LinearNF4(192, 24).cpu().state_dict()
    damage(saved)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(saved, strict=False)
    assert torch.equal(layer(x), expected)


def test_missing_keys_are_listed(layer):
    assert set(layer.load_state_dict({}, strict=False).missing_keys) == set(layer.state_dict())


def through_torch_save(item):
    stream = io.BytesIO()
    torch.save(item, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_torch_save, lambda item: pickle.loads(pickle.dumps(item))]
)
def test_duplicates_are_whole_and_independent(layer, x, duplicate):
    expected = layer(x)
    weight, other = duplicate((layer.weight, layer))
    layer.weight.data.zero_(), layer.weight.absmax.zero_()
    assert other.weight is weight
    assert_whole(other)
    assert torch.equal(other(x), expected)


def test_copies_of_a_weight(layer):
    shallow = copy.copy(layer.weight)
    assert (type(shallow), shallow.data_ptr()) == (Params4bit, layer.weight.data_ptr())
    assert shallow.quant_state is layer.quant_state
    assert copy.deepcopy(layer.weight).module is None
    assert layer.weight.to(layer.weight.device).module is layer


def test_rebuilt_as_other_libraries_do(layer, device):
    dense = torch.randn(24, 192)
    attributes = {**vars(layer.weight), "bnb_quantized": False, "_is_hf_initialized": True}
    layer.weight = Params4bit(dense, requires_grad=False, **attributes).to(device)
    assert_whole(layer)
    assert (values(layer).cpu() - dense).norm() < 0.1 * dense.norm()


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_a_subclass_quantizes_as_it_would_under_bitsandbytes(device, storage):
    class Subclass(Params4bit):
        def to(self, device):
            return self._quantize(device)

    dense = torch.randn(8, 64)
    weight, (expected, _) = Subclass(dense, quant_storage=storage), F.quantize_fp4(dense.to(device))
    assert weight.to(device) is weight
    assert torch.equal(weight.to(device).view(torch.uint8).flatten(), expected.flatten())


def test_a_call_gives_the_weight_its_state_back(layer, x):
    expected = layer(x)
    layer.weight.quant_state = None
    assert torch.equal(layer(x), expected)
    assert_whole(layer)


def test_only_splits_keep_the_class(layer):
    for piece in (*torch.chunk(layer.weight, 2), *torch.split(layer.weight, 1000)):
        assert type(piece) is Params4bit
        assert piece.quant_state is layer.quant_state
    assert type(layer.weight.t()) is torch.Tensor


def test_every_saved_key_is_an_attribute(layer):
    for key, tensor in layer.state_dict().items():
        assert torch.equal(operator.attrgetter(key)(layer).view(torch.uint8), tensor.view(torch.uint8))
    assert not hasattr(layer.quant_state, "bitsandbytes__fp4")
    assert not hasattr(Linear4bit(8, 8).weight, "absmax")
    assert not hasattr(Linear4bit(8, 8, compress_statistics=False).cpu().weight, "nested_absmax")


def test_a_weight_that_lost_its_class_still_works(layer, x):
    expected, keys = layer(x), list(layer.state_dict())
    layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
    assert torch.equal(layer(x), expected)
    assert list(layer.state_dict()) == keys
    fix_4bit_weight_quant_state_from_module(layer)
    assert_whole(layer)


@pytest.mark.gpu
def test_offloading_frees_the_gpu_and_comes_back(gpu):
    layer, x = LinearNF4(512, 256).cuda(), torch.randn(3, 512, device="cuda")
    expected = layer(x).detach()
    before = torch.cuda.memory_allocated()
    layer.cpu()
    assert before - torch.cuda.memory_allocated() >= 512 * 256 * (1 / 2 + 1 / 64)
    assert not any(tensor.is_cuda for tensor in layer.state_dict().values())
    torch.testing.assert_close(layer(x.cpu()), expected.cpu(), rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="one device"):
        layer(x)
    for parameter in layer.parameters():
        parameter.data = parameter.data.cuda()
    assert torch.equal(layer(x), expected)


def test_a_copy_made_by_to_outlasts_a_load(layer, device):
    kept, expected = layer.weight.to(device, copy=True), values(layer)
    layer.load_state_dict(LinearNF4(192, 24, quant_storage=layer.quant_storage).to(device).state_dict())
    assert torch.equal(F.dequantize_4bit(kept, kept.quant_state), expected)


def test_loading_replaces_an_offset_that_is_a_number(layer, device):
    source = LinearNF4(192, 24, quant_storage=layer.quant_storage).to(device)
    layer.weight.quant_state.offset = 1.0
    layer.load_state_dict(source.state_dict())
    assert torch.equal(values(layer), values(source))
