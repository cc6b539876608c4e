from unittest.mock import Mock

import pytest
import torch

import bitsandbytes as bnb
from integration.causal_lm import SCHEMES


@pytest.mark.parametrize(("scheme", "error"), [("nested", 0.1), ("int8", 0.02)])
@torch.no_grad()
def test_quantize_save_reload_and_dequantize(scheme, error, device, tmp_path, monkeypatch):
    # diffusers 0.35, which torch 2.4 is tested with, refuses to place an int8 model on a CPU.
    diffusers = pytest.importorskip("diffusers", minversion="0.36" if scheme == "int8" else None)
    if device == "cpu":
        # diffusers refuses to start without a GPU, whichever bitsandbytes it finds.
        for name in "BnB4BitDiffusersQuantizer", "BnB8BitDiffusersQuantizer":
            monkeypatch.setattr(f"diffusers.quantizers.bitsandbytes.{name}.validate_environment", Mock())
    Model = diffusers.SD3Transformer2DModel
    dense = Model(16, 2, 4, 2, 32, 2, 64, 64, 64, 4).eval()
    dense.save_pretrained(tmp_path / "dense")
    inputs = [each.to(device) for each in (torch.randn(2, 4, 16, 16), torch.randn(2, 5, 64), torch.randn(2, 64))]
    inputs.append(torch.tensor([10, 500], device=device))
    expected = dense.to(device)(*inputs).sample

    config = diffusers.BitsAndBytesConfig(**SCHEMES[scheme])
    options = {"torch_dtype": torch.float32, "device_map": {"": device}}
    model = Model.from_pretrained(tmp_path / "dense", quantization_config=config, **options)
    layer = model.transformer_blocks[0].attn.to_q
    assert type(layer) is (bnb.nn.Linear8bitLt if scheme == "int8" else bnb.nn.Linear4bit)
    assert not layer.weight.is_floating_point()
    y = model(*inputs).sample
    assert 0 < (y - expected).norm() < error * expected.norm()

    model.save_pretrained(tmp_path / "quantized")
    assert torch.equal(Model.from_pretrained(tmp_path / "quantized", **options)(*inputs).sample, y)
    if device == "cuda" or scheme == "int8":  # diffusers moves a 4-bit model to a GPU for this
        assert (model.dequantize().float()(*inputs).sample - y).norm() < 0.02 * y.norm()
