"""Hooks and subclasses see what they would on an `nn.Linear`."""

import copy

import pytest
import torch

import bnb_core.functional as F
from bnb_core import nn
from bnb_core.nn.parametrize import replace_parameter_4bit
from nn.kinds import KINDS, LAYERS, K, N, each, output


def floats_for(module):
    shape = (2, N, K) if isinstance(module, nn.GroupedLinear4bit) else (N, K)
    return {"weight": torch.randn(shape), **{key: p.detach() for key, p in module.named_parameters() if key == "bias"}}


@each(KINDS)
@pytest.mark.parametrize("checkpoint", ["quantized", "floating-point"])
def test_a_load_hook_sees_the_checkpoint_as_it_was_saved(build, checkpoint):
    module, seen = build().to("cpu"), []
    saved = build().to("cpu").state_dict() if checkpoint == "quantized" else floats_for(module)
    module._register_load_state_dict_pre_hook(lambda state_dict, *_: seen.append(dict(state_dict)))
    for _ in range(2):
        module.load_state_dict(saved)
    assert [list(each) for each in seen] == [list(saved)] * 2
    assert all(seen[0][key] is value for key, value in saved.items())


@each(KINDS)
def test_a_load_hook_may_rename_keys(build):
    source, module = build().to("cpu"), build()

    def rename(state_dict, *_):
        state_dict.update({key.removeprefix("old_"): state_dict.pop(key) for key in list(state_dict)})

    module._register_load_state_dict_pre_hook(rename)
    module.load_state_dict({f"old_{key}": value for key, value in source.state_dict().items()})
    assert torch.equal(output(module, "cpu"), output(source, "cpu"))


def as_lightning_does(layer):
    """A hook takes the weight and quantizes it into the live parameter. Another pardons its absence."""

    def take(state_dict, *_):
        dense, weight = state_dict.pop("weight").to(layer.weight.device), layer.weight
        if not dense.is_floating_point():
            return
        if isinstance(weight, nn.Int8Params):
            weight.data, weight.SCB, _ = F.int8_vectorwise_quant(dense.half())
            weight.CB = weight.data
        else:
            weight.data, weight.quant_state = F.quantize_nf4(dense, compress_statistics=True)
            weight.bnb_quantized = True

    layer._register_load_state_dict_pre_hook(take)
    layer.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("weight"))
    return layer


@each(LAYERS, "4-bit", "int8")
@pytest.mark.parametrize("used", [False, True])
def test_a_load_hook_may_quantize_the_weight_itself(device, build, used):
    layer, expected, saved = as_lightning_does(build().to(device)), build(), torch.nn.Linear(K, N).state_dict()
    if used:
        output(layer, device)
    layer.load_state_dict(saved), expected.load_state_dict(saved)
    # The layer's own record of the scales is all that outlives sharding.
    layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
    assert torch.equal(output(layer, device), output(expected.to(device), device))


@each(LAYERS, "4-bit", "int8")
def test_scales_whose_weight_a_hook_dropped_are_unexpected_unless_known(build):
    layer = as_lightning_does(build().to("cpu"))
    expected, saved = output(layer, "cpu"), copy.deepcopy(layer.state_dict())
    layer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"Unexpected.*(absmax|SCB)"):
        layer.load_state_dict({**build().to("cpu").state_dict(), "bias": saved["bias"]})
    assert torch.equal(output(layer, "cpu"), expected)


@each(KINDS)
def test_a_save_hook_sees_every_key(build):
    module, seen = build().to("cpu"), []
    module._register_state_dict_hook(lambda _, state_dict, *rest: seen.extend(state_dict))
    assert list(module.state_dict()) == seen


def test_hooks_that_are_older_than_a_parametrization_see_its_keys():
    layer, seen = torch.nn.Linear(K, N), []
    layer._register_state_dict_hook(lambda _, state_dict, *rest: seen.append(list(state_dict)))
    layer._register_load_state_dict_pre_hook(lambda state_dict, *_: seen.append(list(state_dict)))
    replace_parameter_4bit(layer, "weight")
    layer.load_state_dict(saved := layer.state_dict())
    assert seen == [list(saved)] * 2


@each(LAYERS)
def test_a_subclass_keeps_its_keys_and_sees_the_checkpoint_before_and_after(build):
    source, layer, seen = build().to("cpu"), build(), []

    class Subclass(type(layer)):
        def _load_from_state_dict(self, state_dict, *rest):
            seen.append(list(state_dict))
            super()._load_from_state_dict(state_dict, *rest)
            seen.append(list(state_dict))

    layer.__class__ = Subclass
    layer.register_buffer("gain", torch.zeros(1))
    layer.load_state_dict(saved := {**source.state_dict(), "gain": torch.ones(1)})
    assert (seen, layer.gain.item()) == ([list(saved)] * 2, 1)


@each(KINDS)
@pytest.mark.parametrize("damage", ["short", "list"])
def test_errors_name_the_tensor(build, damage):
    model = torch.nn.ModuleDict({"block": build().to("cpu")})
    saved = model.state_dict()
    saved["block.weight"] = saved["block.weight"][1:] if damage == "short" else []
    with pytest.raises(RuntimeError, match=r"While loading block\.weight: "):
        model.load_state_dict(saved)


@each(KINDS)
def test_a_meta_module_loads_from_several_files(build):
    source, module = build().to("cpu"), build().to("meta")
    saved = source.state_dict()
    bias = {"bias": saved.pop("bias")} if "bias" in saved else {}
    module.load_state_dict(saved, strict=False), module.load_state_dict(bias, strict=False)
    assert torch.equal(output(module, "cpu"), output(source, "cpu"))
