"""A model of diffusers from `quantize` is saved, loaded and dequantized."""

import json
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import bnb_core
import bnb_core.hf

diffusers = pytest.importorskip("diffusers", minversion="0.36")
Model = diffusers.SD3Transformer2DModel


def quantized(*widths, device="cpu"):
    """A second width is for the attention."""
    torch.manual_seed(0)
    model = Model(16, 2, 4, 2, 32, 2, 64, 64, 64, 4).eval()
    for bits, skip in zip(widths, ["attn", ()][-len(widths) :], strict=True):
        bnb_core.quantize(model, bits=bits, skip=skip, device=device, progress=False)
    return model


@torch.no_grad()
def sample(model):
    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 16, 16), torch.randn(2, 5, 64), torch.randn(2, 64), torch.tensor([10, 500])
    return model(*(each.to(model.device) for each in inputs)).sample


@pytest.fixture
def _bitsandbytes_on_any_device(monkeypatch):
    # diffusers refuses to start without a GPU, whichever bitsandbytes it finds.
    for name in "BnB4BitDiffusersQuantizer", "BnB8BitDiffusersQuantizer":
        monkeypatch.setattr(f"diffusers.quantizers.bitsandbytes.{name}.validate_environment", Mock())


@pytest.mark.usefixtures("_bitsandbytes_on_any_device")
@pytest.mark.parametrize("bits", [4, 8])
def test_one_width_is_plain_and_opens_in_diffusers(device, tmp_path, bits):
    model = quantized(bits, device=device)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "bitsandbytes"
    theirs = Model.from_pretrained(tmp_path, torch_dtype=torch.float32, device_map={"": device})
    for loaded in theirs, bnb_core.hf.from_pretrained(Model, tmp_path, device=device):
        assert torch.equal(sample(loaded), sample(model))


def test_mixed_widths_open_only_here(device, tmp_path):
    model = quantized(4, 8, device=device)
    model.save_pretrained(tmp_path / "transformer", max_shard_size="100KB")
    loaded = bnb_core.hf.from_pretrained(Model, tmp_path, subfolder="transformer", device=device)
    assert torch.equal(sample(loaded), sample(model))
    with pytest.raises(ValueError, match="bnb_core"):
        Model.from_pretrained(tmp_path, subfolder="transformer")


@pytest.mark.parametrize("key", ["transformer_blocks.0.attn.to_q.weight.absmax", "pos_embed.proj.weight"])
def test_a_missing_tensor_is_named(tmp_path, key):
    quantized(4).save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if name != key}, file)
    with pytest.raises(ValueError, match=f"lacks {key}"):
        bnb_core.hf.from_pretrained(Model, tmp_path)


def test_dequantize_gives_a_model_that_saves_as_any_other(tmp_path):
    model = quantized(4)
    expected = sample(model)
    model.dequantize().save_pretrained(tmp_path)
    assert "quantiz" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(sample(Model.from_pretrained(tmp_path)), expected, atol=1e-4, rtol=0)
