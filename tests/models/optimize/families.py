"""Tiny random models of several families, quantized and adapted, and the gradients of one step."""

import copy

import torch
import transformers
from peft import LoraConfig, get_peft_model

import bnb_core

VOCABULARY = 200
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
CAUSAL = {
    "llama": ("LlamaConfig", DECODER),
    "qwen3": ("Qwen3Config", DECODER),
    "gemma3": ("Gemma3TextConfig", {**DECODER, "final_logit_softcapping": 0.5, "attn_logit_softcapping": None}),
    "gpt2": ("GPT2Config", {"vocab_size": VOCABULARY, "n_embd": 64, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}),
}


def base_model(family, layers):
    if family == "flux":
        from diffusers import FluxTransformer2DModel

        widths = {"attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 64}
        return FluxTransformer2DModel(
            in_channels=64, num_layers=layers, num_single_layers=layers, pooled_projection_dim=64,
            axes_dims_rope=(4, 6, 6), **widths,
        )  # fmt: skip
    if family == "bert":
        return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, num_hidden_layers=layers))
    name, sizes = CAUSAL[family]
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, name)(**sizes, num_hidden_layers=layers))


def quantized(family="llama", device="cpu", dtype=torch.float32, layers=2, **options):
    torch.manual_seed(0)
    model = base_model(family, layers).to(device, dtype)
    return bnb_core.quantize(model, progress=False, **options)


def lora(**options):
    """B is random too, or else A would have no gradient."""
    return LoraConfig(
        **{"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    )


def adapted(family="llama", device="cpu", dtype=torch.float32, layers=2, **options):
    return adapt(quantized(family, device, dtype, layers), family, **options)


def adapt(model, family="llama", **options):
    torch.manual_seed(0)
    if family in CAUSAL:
        options["task_type"] = "CAUSAL_LM"
    elif family == "bert":
        options["task_type"] = "SEQ_CLS"
    else:
        options["target_modules"] = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "proj_mlp"]
    model = get_peft_model(model, lora(**options)).train()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.mul_(0.05)
    return model


def pair(model, compiler="aot_eager"):
    """The model, and an optimized copy."""
    return model, bnb_core.optimize(copy.deepcopy(model), compiler=compiler)


def checkpointed(model, **options):
    if hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing()
    else:
        model.gradient_checkpointing_enable(options or None)
        model.enable_input_require_grads()  # transformers 4 leaves that to the caller
    return model


def batch(family="llama", device="cpu", dtype=torch.float32, rows=2, length=12):
    generator = torch.Generator().manual_seed(length)
    if family == "flux":
        sizes = {
            "hidden_states": (rows, length, 64), "encoder_hidden_states": (rows, 5, 64),
            "pooled_projections": (rows, 64), "timestep": (rows,), "img_ids": (length, 3), "txt_ids": (5, 3),
        }  # fmt: skip
        return {name: torch.rand(size, generator=generator).to(device, dtype) for name, size in sizes.items()}
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator).to(device)
    labels = tokens[:, 0] % 2 if family == "bert" else tokens.masked_fill(tokens % 5 == 0, -100)
    return {"input_ids": tokens, "labels": labels}


def loss_of(model, inputs):
    output = model(**inputs)
    return output.loss if "labels" in inputs else output.sample.float().square().mean()


def step(model, inputs, loss_of=loss_of):
    """The loss, and all the gradients by name."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = loss_of(model, inputs)
    loss.backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(plain, fast, inputs=None, loss_of=loss_of, tolerance=1e-4):
    inputs = inputs or batch()
    (expected, wanted), (loss, found) = step(plain, inputs, loss_of), step(fast, inputs, loss_of)
    torch.testing.assert_close(loss, expected, rtol=tolerance, atol=0)
    assert wanted
    assert found.keys() == wanted.keys()
    # A gradient that is zero in theory, as that of a key's bias is, holds only rounding.
    floor = 1e-2 * max(each.norm() for each in wanted.values())
    for name, gradient in wanted.items():
        assert found[name].dtype is gradient.dtype
        assert (found[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name


def obstacles(model):
    return {name: why for name, why in bnb_core.explain(model).obstacles.items() if why}
