import copy

import pytest
import torch
from safetensors.torch import load, save
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import bnb_core.functional as F
from bnb_core.nn.parametrize import (
    Bnb4bitParametrization,
    attach,
    replace_parameter_4bit,
    replace_parameter_4bit_prequantized,
)


class Experts(torch.nn.Module):
    def __init__(self, experts=3, device=None):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(experts, 32, 48, device=device))
        self.down = torch.nn.Parameter(torch.randn(experts, 48, 32, device=device))

    def forward(self, x):
        self.read_once = self.up is self.up
        return sum((x @ self.up[i]).relu() @ self.down[i] for i in range(3))


def quantized(device="cpu", experts=3, **options):
    module = Experts(experts, device)
    for name in "up", "down":
        replace_parameter_4bit(module, name, **options)
    return module


@pytest.mark.parametrize("options", [{}, {"compress_statistics": True, "quant_type": "fp4", "blocksize": 128}])
def test_reads_decode_and_state_dict_has_a_layers_keys(device, options):
    module = Experts(device=device)
    packed, state = F.quantize_4bit(module.up, **{"quant_type": "nf4", **options})
    replace_parameter_4bit(module, "up", **options)
    original = module.parametrizations.up.original
    assert torch.equal(original, packed)
    assert not original.requires_grad
    assert torch.equal(module.up, F.dequantize_4bit(packed, state))
    assert list(module.state_dict()) == ["down", "up", *(f"up.{key}" for key in state.as_dict(packed=True))]


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_prequantized_survives_casts_and_moves(device, storage):
    module = Experts()
    packed, state = F.quantize_nf4(module.up, compress_statistics=True, quant_storage=storage)
    module.up = torch.nn.Parameter(packed, requires_grad=False)
    replace_parameter_4bit_prequantized(module, "up", state.as_dict(packed=True), device)
    expected = F.dequantize_4bit(packed, state)
    assert torch.equal(module.to(device, torch.float16).up.cpu(), expected.half())
    assert torch.equal(module.cpu().float().up, expected)
    assert all(tensor.is_cpu for tensor in module.state_dict().values())


@pytest.mark.parametrize("target", ["same-format", "other-format", "meta", "assign"])
def test_loads_its_own_state_dict(device, target):
    model = torch.nn.Sequential(quantized(device, compress_statistics=True))
    other = quantized("meta" if target == "meta" else device, compress_statistics=target != "other-format")
    other = torch.nn.Sequential(other)
    other.load_state_dict(load(save(model.state_dict())), assign=target == "assign")
    x = torch.randn(2, 32, device=device)
    assert torch.equal(other.to(device)(x), model(x))


def test_loads_floating_point_weights():
    module, dense = quantized(), Experts()
    module.load_state_dict(dense.state_dict())
    assert torch.equal(module.up, F.dequantize_4bit(*F.quantize_nf4(dense.up)))


def test_bad_checkpoints_change_nothing():
    module = quantized()
    before = module.up
    assert module.load_state_dict({}, strict=False).missing_keys == ["up", "down"]
    with pytest.raises(RuntimeError, match="While loading up: its shape"):
        module.load_state_dict(quantized(experts=4).state_dict())
    with pytest.raises(RuntimeError, match=r"While loading up: .* lacks 'absmax'"):
        module.load_state_dict({key: value for key, value in quantized().state_dict().items() if key != "up.absmax"})
    assert torch.equal(module.up, before)


def test_attaching_a_parametrization_that_another_library_registered():
    module, source = Experts(), quantized()
    for name in "up", "down":
        packed, state = F.quantize_nf4(getattr(module, name))
        setattr(module, name, torch.nn.Parameter(packed, requires_grad=False))
        parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
        attach(module, name), attach(module, name)
    module.load_state_dict(source.state_dict())
    x = torch.randn(2, 32)
    assert torch.equal(module(x), source(x))
    assert (module.read_once, len(module._forward_hooks)) == (True, 1)


def test_other_modules_of_the_class_and_a_restored_one_save_as_ever():
    module = quantized()
    assert list(Experts().state_dict()) == ["up", "down"]
    for name in "up", "down":
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    assert list(module.state_dict()) == ["up", "down"]


def test_deep_copy_is_independent():
    module, source = quantized(), quantized()
    copied, before = copy.deepcopy(module), module.up
    copied.load_state_dict(source.state_dict())
    assert torch.equal(module.up, before)
    assert torch.equal(copied.up, source.up)


def test_a_forward_decodes_once_and_keeps_nothing():
    module, x = quantized(), torch.randn(2, 32, requires_grad=True)
    (expected,) = torch.autograd.grad(module(x).sum(), x)
    assert module.read_once
    assert module.up is not module.up
    with pytest.raises(RuntimeError, match="shapes"):
        module(torch.randn(2, 5))
    assert module.up is not module.up
    checkpoint(module, x, use_reentrant=False).sum().backward()
    assert module.up is not module.up
    assert torch.equal(x.grad, expected)


@pytest.mark.torch_since("2.6")
def test_compiles_whole():
    layer, x = torch.nn.Linear(64, 8), torch.randn(2, 64)
    replace_parameter_4bit(layer, "weight")
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        pytest.param("absent", {}, AttributeError, "absent", id="no-such-name"),
        pytest.param("training", {}, TypeError, "is a bool", id="no-parameter"),
        pytest.param("up", {}, TypeError, "parametrized already", id="twice"),
        pytest.param("down", {"blocksize": 48}, ValueError, "blocksize", id="bad-option"),
    ],
)
def test_refused(name, options, error, message):
    module = Experts()
    replace_parameter_4bit(module, "up")
    with pytest.raises(error, match=message):
        replace_parameter_4bit(module, name, **options)
    assert type(module.down) is torch.nn.Parameter


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("cast", [torch.nn.Module.to, torch.nn.Module.type], ids=["to", "type"])
def test_a_cast_changes_only_the_decoded_dtype(cast, dtype):
    module = quantized()
    expected = module.up
    decoded = cast(module, dtype).cpu().up
    torch.testing.assert_close(decoded, expected.to(dtype), rtol=0, atol=0)
    other = quantized()
    other.load_state_dict(copy.deepcopy(module).state_dict())
    assert torch.equal(other.up, expected)
    torch.testing.assert_close(cast(module, torch.float32).up, expected, rtol=0, atol=0)
