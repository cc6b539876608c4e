"""Files as people save them give the tokens of clean ones."""

import json

import pytest

pytest.importorskip("transformers", minversion="5.17")

from bnb_core.hf.streaming.original import Checkpoint
from bnb_core.hf.streaming.samples import Samples
from cli import subjects

FORMS = {
    "plain": (lambda line: line, "{}\n"),
    "text": (lambda line: json.dumps({"id": 1, "text": line}, ensure_ascii=False), "{}</s>"),
    "messages": (lambda line: json.dumps({"messages": [{"role": "user", "content": line}]}), "user {}</s>"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("start", "between", "end", "encoding"),
    [
        pytest.param("", "\n", "\n", "utf-8", id="clean"),
        pytest.param("", "\r\n", "", "utf-8-sig", id="notepad"),
        pytest.param("", "\r\n", "\r\n", "utf-16", id="powershell"),
        pytest.param("\n", " \r\r", "\n\t\n\n", "utf-8", id="empty-lines"),
        pytest.param("\ufeff", "\n\ufeff", "\n", "utf-8", id="joined-files"),
    ],
)
def test_the_tokens(saved, tmp_path, form, start, between, end, encoding):
    (write, rendered), lines = FORMS[form], subjects.lines(20)
    (tmp_path / "file").write_bytes((start + between.join(map(write, lines)) + end).encode(encoding))
    samples = Samples(Checkpoint(str(saved("llama"))), str(tmp_path / "file"), 4, 2048, 32)
    (batch,) = samples.batches(samples.rows, with_logits=True)
    assert batch["input_ids"].tolist() == [subjects.tokenizer()("".join(map(rendered.format, lines))).input_ids]


def test_rows_fit_the_model_and_reading_stops_when_they_are_full(saved, tmp_path):
    records = [FORMS["text"][0](line) for line in subjects.lines(20)]
    (tmp_path / "file").write_text("\n".join([*records, "not JSON"]), "utf-8")
    samples = Samples(Checkpoint(str(saved("gpt2"))), str(tmp_path / "file"), 3, 2048, 32)
    (batch,) = samples.batches(samples.rows, with_logits=True)
    assert batch["input_ids"].shape == (3, 32)
    assert batch["input_ids"][:, 0].tolist() == [1, 1, 1]
