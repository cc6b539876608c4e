"""transformers' Trainer with the optimizers that it knows by name."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import bitsandbytes as bnb

OPTIMIZERS = [
    pytest.param("adamw_bnb_8bit", bnb.optim.AdamW),
    pytest.param("paged_adamw_8bit", bnb.optim.AdamW, marks=pytest.mark.filterwarnings("ignore:.*[Pp]ag")),
    pytest.param("lion_8bit", bnb.optim.Lion),
    pytest.param("ademamix_8bit", bnb.optim.AdEMAMix),
]


def train(name, device, folder, resume=None):
    torch.manual_seed(0)
    # The MLP's weights are just large enough to be paged.
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 800, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, attn_implementation="eager", **sizes))
    counting = [{"input_ids": row, "labels": row} for row in (torch.arange(96)[:, None] + torch.arange(16))]
    arguments = TrainingArguments(
        folder, optim=name, learning_rate=3e-3, weight_decay=0.01, max_steps=10, save_steps=5, logging_steps=1,
        use_cpu=device == "cpu", report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=counting)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize(("name", "kind"), OPTIMIZERS)
@pytest.mark.torch_since("2.6")  # Trainer refuses to resume under an older one
def test_trains_and_resumes_exactly(name, kind, device, tmp_path):
    unbroken = train(name, device, tmp_path / "unbroken")
    losses = [entry["loss"] for entry in unbroken.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]

    resumed = train(name, device, tmp_path / "resumed", str(tmp_path / "unbroken" / "checkpoint-5"))
    assert not (tmp_path / "resumed" / "checkpoint-5").exists()
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)

    for trainer in unbroken, resumed:
        optimizer, model = trainer.optimizer.optimizer, trainer.model.model
        table, matrix = (optimizer.state[each.weight] for each in (model.embed_tokens, model.layers[0].mlp.up_proj))
        assert type(optimizer) is kind
        assert (table["state1"].dtype, matrix["state1"].dtype, matrix["step"]) == (torch.float32, torch.uint8, 10)
        assert getattr(matrix["state1"], "is_paged", False) == (name.startswith("paged") and device == "cuda")
