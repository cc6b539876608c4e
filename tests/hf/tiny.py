"""Small random models. This runs under either bitsandbytes, and with none."""

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM

needs_loader = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.17"), reason="bnb_core.hf loads models with transformers 5.17"
)

_DECODER = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
}
SIZES = {
    "llama": _DECODER | {"intermediate_size": 256, "tie_word_embeddings": True},
    "qwen2": _DECODER | {"intermediate_size": 256},  # biases
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32, "initializer_range": 0.1},
    "mixtral": _DECODER | {"intermediate_size": 192, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _DECODER | {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2},
    # Transposed weights, biases, and a gate of its own.
    "gpt_oss": _DECODER | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
}
MIXTURES = [pytest.param(kind, marks=needs_loader) for kind in ("mixtral", "qwen3_moe", "gpt_oss")]


def build(kind, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES[kind] | sizes), dtype=dtype)
    model.config.dtype = dtype  # as loading sets it, which `from_config` did not in transformers 4
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def tokens(device="cpu", seed=0):
    return torch.randint(96, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


@torch.no_grad()
def logits(model):
    return model(tokens(model.device)).logits.cpu()
