"""The torchrun example, on a tiny Llama."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from distributed.ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_qlora.py"
WORDS = ["seven", "purple", "walruses", "juggle", "marmalade"]


def torchrun(processes, folder, steps):
    """The loss of each step that it took."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", processes]
    command += ["--master-addr", "127.0.0.1", "--master-port", port, EXAMPLE, "--model", folder, "--steps", steps]
    command += ["--text", folder / "text.txt", "--length", 10, "--lr", 2e-3, "--checkpoint", folder / "run"]
    environment = {**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss (\S+)", result.stdout)}


def test_trains_on_two_processes_and_resumes_on_one(tmp_path):
    pytest.importorskip("peft")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(WORDS), tie_word_embeddings=True)).save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    # Every sequence is the same, so each step must lower the loss.
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 20))

    first, second = torchrun(2, tmp_path, steps=3), torchrun(1, tmp_path, steps=5)
    assert (list(first), list(second)) == ([1, 2, 3], [4, 5])
    curve = [*first.values(), *second.values()]
    assert curve == sorted(set(curve), reverse=True)
