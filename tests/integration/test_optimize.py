"""`optimize` on a real model that `BitsAndBytesConfig` loaded."""

import pytest
import torch

import bnb_core
from integration.causal_lm import load, text
from models.optimize.rerun import on_the_cpu_too


@pytest.mark.torch_since("2.8")
def test_greedy_tokens_stay_the_same_in_float32(device):
    model, prompt = load("nested", device, torch.float32), text(2, 12, device)
    mask = torch.ones_like(prompt)
    mask[1, :4] = 0
    options = {"attention_mask": mask, "min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(prompt, **options)
    bnb_core.optimize(model, compiler="inductor" if model.device.type == "cuda" else "eager")
    with on_the_cpu_too():
        assert torch.equal(model.generate(prompt, **options), expected)
        assert "for 5 token(s)" in str(bnb_core.explain(model))
