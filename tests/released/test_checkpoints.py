"""Every version of the `bnb_core` checkpoint format opens, with an adapter on its experts."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import bnb_core.hf
from bnb_core.hf.description import VERSION
from hf.tiny import logits, needs_loader

pytestmark = needs_loader


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_it_opens_and_computes_what_it_did(version, device):
    folder = Path(__file__).parent / f"checkpoint{version}"
    expected = load_file(folder / "logits.safetensors")
    # An input of the int8 layer that differs in its last bit can get another code.
    tolerance = {"atol": 2e-2, "rtol": 0}
    model = AutoModelForCausalLM.from_pretrained(folder / "model", device_map=device)
    assert_close(logits(model), expected["model"], **tolerance)
    assert_close(logits(bnb_core.hf.load_peft_model(model, folder / "adapter")), expected["adapter"], **tolerance)


def test_what_is_written_changes_only_with_the_version(tmp_path):
    folder = Path(__file__).parent / f"checkpoint{VERSION}" / "model"
    AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").save_pretrained(tmp_path)
    assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, folder)), atol=0, rtol=0)
    found, expected = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    assert found["quantization_config"] == expected["quantization_config"]
