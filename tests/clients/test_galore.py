"""galore-torch's `AdamW8bit`, under transformers' `Trainer`."""

import pytest
import torch

from clients import models


def train_and_resume(folder, device):
    from galore_torch.galore_projector import GaLoreProjector
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    class MoveProjectors(TrainerCallback):
        """`Trainer` loads an optimizer's state to the CPU, and galore-torch leaves its own objects there."""

        def on_train_begin(self, *args, optimizer, **kwargs):
            for state in optimizer.state.values():
                state["projector"].ortho_matrix = state["projector"].ortho_matrix.to(device)

    if device == "cpu":
        # It waits for a GPU after each parameter, whether or not there is one.
        torch.cuda.synchronize = lambda: None
    torch.serialization.add_safe_globals([GaLoreProjector])
    galore = {"optim": "galore_adamw_8bit", "optim_target_modules": ["attn", "mlp"], "optim_args": "rank=32"}
    data = [{"input_ids": row, "labels": row} for row in models.batch("cpu")]
    result = {}
    for name in "losses", "resumed":
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        # The loss can then fall only through the projected steps.
        for key, parameter in model.named_parameters():
            parameter.requires_grad = "_proj" in key
        options = TrainingArguments(**models.trainer_options(device, bf16=False, **galore))
        trainer = Trainer(model, options, train_dataset=data, callbacks=[MoveProjectors()])
        result[name] = models.losses_of(trainer, resume=name == "resumed")
    result["state"] = sorted({str(state["state1"].dtype) for state in trainer.optimizer.state.values()})
    return result


def test_trains_and_resumes(both, llama, device):
    ours, theirs = both(train_and_resume, llama, device)
    assert ours["state"] == ["torch.uint8"]
    models.assert_learns_as_upstream(ours["losses"], theirs["losses"])
    assert ours["resumed"] == pytest.approx(ours["losses"], abs=1e-4)
