"""Cuts a user's text into a model's inputs."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jinja2 import TemplateError

from .original import Checkpoint
from .text import Document, read_documents

_TOKENS_IN_A_BATCH = 4096


class Samples:
    """Up to `count` rows of about `length` tokens from the start of a file, and at least `fewest_rows` shorter ones."""

    def __init__(
        self, checkpoint: Checkpoint, path: str, count: int, length: int, fewest_tokens: int, fewest_rows: int = 1
    ) -> None:
        model = checkpoint.skeleton()
        if model.main_input_name != "input_ids":
            raise ValueError(
                f"A {type(model).__name__} takes no text; in Python, pass its inputs to bnb_core.quantize or evaluate"
            )
        self.is_generative: bool = model.can_generate()
        self._accepted, self._has_encoder = inspect.signature(model.forward).parameters, model.config.is_encoder_decoder
        self._tokenizer = checkpoint.tokenizer()
        # What the tokenizer puts around a text, such as a first token that the model cannot do without.
        bare, whole = (self._tokenizer("a", add_special_tokens=each).input_ids for each in (False, True))
        first = whole.index(bare[0]) if bare else len(whole)
        self._before, self._after = whole[:first], whole[first + len(bare) :]
        positions = getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None) or length
        length = min(length, positions, self._tokenizer.model_max_length) - len(self._before + self._after)

        tokens = self._read(path, read_documents(path), count * length)
        if len(tokens) < min(fewest_tokens, count * length):
            raise ValueError(
                f"{path} is too short: it has {len(tokens)} tokens, and at least {fewest_tokens} are needed"
            )
        count = min(count, max(-(-len(tokens) // length), fewest_rows))
        length = min(length, len(tokens) // count)
        self.rows = [tokens[row * length : (row + 1) * length] for row in range(count)]

    def _read(self, path: str, documents: Iterable[Document], enough: int) -> list[int]:
        tokens: list[int] = []
        for line, content, ends in documents:
            try:
                text = content if isinstance(content, str) else self._render(content)
            except (TemplateError, ValueError, TypeError) as error:
                raise ValueError(f"Cannot use the messages in line {line} of {path}: {error}") from error
            tokens += self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            if ends and self._tokenizer.eos_token_id is not None:
                tokens.append(self._tokenizer.eos_token_id)
            if len(tokens) >= enough:
                break
        return tokens

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError("the model has no chat template; give it text instead")
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))

    def batches(self, rows: Sequence[list[int]], *, with_logits: bool) -> list[dict[str, Any]]:
        """An encoder gets the first three quarters of a row, and its decoder the rest."""
        # A position, not a count: given a count, Gemma 4 takes only those tokens through its later blocks.
        options = {"use_cache": False} | ({} if with_logits else {"logits_to_keep": torch.tensor([0])})
        options = {name: value for name, value in options.items() if name in self._accepted}
        cut = len(rows[0]) * 3 // 4
        parts = (
            {"input_ids": slice(cut), "labels": slice(cut, None)} if self._has_encoder else {"input_ids": slice(None)}
        )
        size = max(_TOKENS_IN_A_BATCH // (2 if with_logits else 1) // len(rows[0]), 1)
        return [
            {
                name: torch.tensor([self._before + row[part] + self._after for row in rows[first : first + size]])
                for name, part in parts.items()
            }
            | options
            for first in range(0, len(rows), size)
        ]
