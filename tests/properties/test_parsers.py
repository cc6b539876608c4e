"""Whatever is done to a manifest, a pin or a checkpoint, we use it rightly or refuse it with our own error."""

import copy
import json
import os
from contextlib import suppress
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bnb_core.functional as F
from bnb_core import nn
from bnb_core.functional.stored_state import pack_dict_to_tensor, unpack_tensor_to_dict
from bnb_core.plugins import PluginError, select
from bnb_core.plugins.cuda.library import LIBRARY_FILE
from bnb_core.plugins.cuda.manifest import MANIFEST_FILE
from optim.runs import assert_same, contents, make, parameters, train
from plugins.fakes import image_of, rebuilt
from properties.strategies import quick

thorough = settings(quick, max_examples=200)

_SCALARS = [None, True, 0, -1, 1, 48, 64, 2**31, 2**63, 10**400, 0.5, 64.0, float("nan"), float("inf"), "", "nf4", "90"]
json_values = st.recursive(
    st.sampled_from(_SCALARS) | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)
tensor_changes = st.sampled_from(
    [
        lambda x: x.flatten()[1:],
        lambda x: x.flatten()[:0],
        lambda x: x.flatten().repeat(2),
        lambda x: x.flatten()[0],
        lambda x: x[None],
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: x.to(torch.float64),
        lambda x: x.to(torch.int32),
        lambda x: x.tolist(),
    ]
)


def mutate(data, tree):
    """Delete or replace one value, at any depth of dictionaries and lists."""
    key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    value, action = tree[key], data.draw(st.integers(0, 7))
    if isinstance(value, dict | list) and value and action < 6:
        mutate(data, value)
    elif isinstance(value, torch.Tensor) and action < 6:
        tree[key] = data.draw(tensor_changes)(value)
    elif action == 7:
        del tree[key]
    else:
        tree[key] = data.draw(json_values)


def spliced(data, content):
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.sampled_from([start, start + 1, len(content)]))
    return content[:start] + data.draw(st.binary(max_size=3)) + content[end:]


def test_manifests_and_libraries(install):
    package = install("12.8")
    originals = {package / name: (package / name).read_bytes() for name in (MANIFEST_FILE, LIBRARY_FILE)}

    @thorough
    @given(st.data(), st.sampled_from([None, None, *originals]), st.sampled_from([70, 90, 130]))
    def check(data, damaged, capability):
        for path, content in originals.items():
            path.write_bytes(spliced(data, content) if path == damaged else content)
        if damaged is None:
            rebuilt(lambda fields: mutate(data, fields))(package)
        selection = select("12.8", capability, (13, 0))
        if (plugin := selection.plugin) is None:
            assert "bnb-cu128 is skipped" in selection.problem
            return
        for family in plugin.families_for(capability):
            with suppress(PluginError):
                target = plugin.manifest.support.target_for(capability)
                assert plugin.image(family, capability) == image_of(family, target)

    check()


def test_pins(install):
    install("12.8")

    @thorough
    @given(st.text("cuCU0128.- \t\n٨", max_size=7) | st.text(st.characters(codec="utf-8", min_codepoint=1)))
    def check(pin):
        with mock.patch.dict(os.environ, BNB_CUDA_VERSION=pin):
            selection = select("12.8", 90, (13, 0))
        if pin.strip().lower() in ("", "128", "12.8", "cu128"):
            assert selection.plugin.name == "cu128"
        else:
            assert selection.plugin is None
            assert selection.pinned
            assert "BNB_CUDA_VERSION" in selection.problem

    check()


def mutate_state(data, saved):
    """Change a saved 4-bit state: an entry, a setting inside its JSON, or the JSON's bytes."""
    packed = [key for key in saved if "quant_state" in key]
    place = data.draw(st.sampled_from(["entry", "setting", "bytes"])) if packed else "entry"
    if place == "entry":
        mutate(data, saved)
    elif place == "setting":
        fields = unpack_tensor_to_dict(saved[packed[0]])
        mutate(data, fields)
        saved[packed[0]] = pack_dict_to_tensor(fields)
    else:
        text = spliced(data, json.dumps(unpack_tensor_to_dict(saved[packed[0]])).encode())
        saved[packed[0]] = torch.tensor(list(text), dtype=torch.uint8)


@thorough
@given(st.data(), st.booleans(), st.booleans())
def test_quantization_states(data, nested, packed_settings):
    torch.manual_seed(0)
    packed, state = F.quantize_nf4(torch.randn(8, 96), compress_statistics=nested)
    saved = state.as_dict(packed_settings)
    mutate_state(data, saved)
    with suppress(ValueError):
        loaded = F.QuantState.from_dict(saved, "cpu")
        assert F.dequantize_4bit(packed, loaded).numel() in (8 * 96 - 1, 8 * 96)
        assert F.QuantState.from_dict(loaded.as_dict(packed=True), "cpu") == loaded


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: nn.LinearNF4(96, 8, bias=False), id="4-bit"),
        pytest.param(lambda: nn.Linear8bitLt(96, 8, bias=False, has_fp16_weights=False), id="int8"),
    ],
)
@thorough
@given(st.data())
def test_a_layer_takes_a_checkpoint_or_stays_as_it_was(build, data):
    torch.manual_seed(0)
    layer, saved, x = build().to("cpu"), build().to("cpu").state_dict(), torch.randn(2, 96)
    before, keys = layer(x), set(saved)
    mutate_state(data, saved)
    try:
        layer.load_state_dict(saved, strict=keys == set(saved))
    except (RuntimeError, ValueError):
        assert torch.equal(layer(x), before)
    else:
        assert layer(x).shape == (2, 8)


@thorough
@given(st.data(), st.sampled_from(["AdamW8bit", "AdEMAMix8bit", "LAMB32bit"]))
def test_an_optimizer_takes_a_checkpoint_or_stays_as_it_was(data, name):
    optimizer = make(name, parameters("cpu"))
    train(optimizer, [0])
    before, saved = contents(optimizer), copy.deepcopy(optimizer.state_dict())
    mutate(data, saved["state"])
    try:
        optimizer.load_state_dict(saved)
    except ValueError:
        assert_same(contents(optimizer), before)
    assert all(param.isfinite().all() for param in train(optimizer, [1]))
