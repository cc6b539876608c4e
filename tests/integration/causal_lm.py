"""The language model of these tests, and real text for it. This runs under either library."""

import functools
import os
from pydoc_data.topics import topics

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

SCHEMES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@functools.cache
def folder():
    """BNB_TEST_CAUSAL_LM may name the folder of another Llama, for a machine without a network."""
    if named := os.environ.get("BNB_TEST_CAUSAL_LM"):
        return named
    # By name, since a mirror may not list a commit's files.
    names = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    return os.path.dirname(paths[0])


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(folder())


def text(rows, length, device):
    """Tokens of Python's language reference, which ships with Python."""
    tokens = tokenizer()(" ".join((topics["objects"] + topics["execmodel"]).split())).input_ids
    return torch.tensor(tokens[: rows * length], device=device).view(rows, length)


def load(scheme, device, dtype=torch.bfloat16, source=None):
    """Quantize the model, or with no `scheme` load `source` as it was saved."""
    options = {}
    if scheme:
        options["quantization_config"] = BitsAndBytesConfig(bnb_4bit_compute_dtype=dtype, **SCHEMES[scheme])
    return AutoModelForCausalLM.from_pretrained(source or folder(), dtype=dtype, device_map=device, **options)


@torch.no_grad()
def loss(model, tokens):
    return model(tokens, labels=tokens).loss.item()
