"""A decoder of transformers, compiled whole and layer by layer."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import bnb_core

pytestmark = pytest.mark.torch_since("2.8")

CONFIG = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3}


def llama(bits, device):
    model = LlamaForCausalLM(LlamaConfig(**CONFIG, vocab_size=100)).to(device).eval()
    return bnb_core.quantize(model, bits=bits, progress=False)


@pytest.mark.parametrize("bits", [4, 8])
def test_decoding_with_a_static_cache_compiles_once(device, bits):
    model, prompt = llama(bits, device), torch.randint(100, (2, 5), device=device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    expected = model.generate(prompt, past_key_values=StaticCache(model.config, max_cache_len=16), **options)
    eager, compiled = model.forward, torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    model.forward = lambda input_ids, **more: (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **more)
    with torch._dynamo.config.patch(error_on_recompile=True):
        tokens = model.generate(prompt, past_key_values=StaticCache(model.config, max_cache_len=16), **options)
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_decoder_layers_share_one_compilation(device, bits):
    model, tokens = llama(bits, device).train(), torch.randint(100, (2, 5), device=device)

    def gradient():
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)

    expected = gradient()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(gradient(), expected)
