"""Small random models, text to train them on, and what the tests ask of any client's result.

transformers is imported late, since unsloth must come before it.
"""

from pydoc_data.topics import topics

import pytest
import torch

LAYERS, PROJECTIONS = 2, ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
TEXTS = [" ".join(topics["objects"].split())[start : start + 63] for start in range(0, 256, 64)]


def save(kind, folder, **options):
    """Write a model with a tokenizer of bytes. Its weights are large enough for a wrong one to show in the loss."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    config = AutoConfig.for_model(
        kind, vocab_size=320, hidden_size=256, intermediate_size=512, num_hidden_layers=LAYERS, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.05, pad_token_id=0, bos_token_id=1, eos_token_id=2, **options,
    )  # fmt: skip
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def dtype_for(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def load_nf4(folder, device, nested=True, storage=torch.uint8):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=dtype_for(device), bnb_4bit_quant_storage=storage,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype_for(device), device_map=device
    )
    return without_repacking(model)


def without_repacking(model):
    """On some CPUs upstream repacks a weight at its first call in eval mode, and its gradients are wrong from then."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(**{"r": 8, "target_modules": PROJECTIONS, **options}))


def batch(device):
    """The texts, a byte for a token."""
    return torch.tensor([list(text.encode())[:63] for text in TEXTS], device=device) + 3


def train(model, optimizer, device, steps=6):
    tokens, losses = batch(device), []
    for _ in range(steps):
        loss = model.train()(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def trainer_options(device, **options):
    """Six steps, with a checkpoint after three."""
    return {
        "output_dir": "run", "max_steps": 6, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4,
        "learning_rate": 1e-3, "lr_scheduler_type": "constant", "optim": "adamw_8bit", "report_to": "none",
        "use_cpu": device == "cpu", "bf16": device != "cpu", "disable_tqdm": True, **options,
    }  # fmt: skip


def losses_of(trainer, resume=False):
    trainer.train(resume_from_checkpoint="run/checkpoint-3" if resume else None)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def bits_per_weight(model):
    """How wide each projection's weight is in memory."""
    layers = [
        getattr(layer, "base_layer", layer) for name, layer in model.named_modules() if name.endswith(PROJECTIONS)
    ]
    return [8 * layer.weight.nbytes / (layer.in_features * layer.out_features) for layer in layers]


def assert_packed(bits):
    assert bits == [4] * (LAYERS * len(PROJECTIONS))


def assert_learns_as_upstream(ours, theirs, tolerance=0.005):
    print(f"Losses: {ours}\nUpstream's: {theirs}")
    assert ours[-1] < ours[0] - 0.1
    assert ours == pytest.approx(theirs, abs=tolerance)


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())
