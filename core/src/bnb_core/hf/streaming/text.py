"""Reads plain text, or JSON Lines with `text` or `messages`."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_LINES_AT_ONCE = 256
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')


class Document(NamedTuple):
    """Text or a conversation. `ends` is whether the tokenizer's end of text follows."""

    line: int
    content: str | list[dict[str, Any]]
    ends: bool = False


def read_documents(path: str) -> Iterator[Document]:
    """It reads no further than it is asked to."""
    lines = _lines(path)
    first = next(lines, None)
    if first is None:
        raise ValueError(f"{path} is empty; pass a file of text")
    lines = itertools.chain([first], lines)
    if path.lower().endswith((".jsonl", ".ndjson", ".json")) or _JSON_START.match(first[1]):
        yield from (_record(path, *each) for each in lines)
    while some := list(itertools.islice(lines, _LINES_AT_ONCE)):
        yield Document(some[0][0], "".join(f"{text}\n" for _, text in some))


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Those that are not empty, with their numbers and without trailing space."""
    try:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            for number, line in enumerate(io.TextIOWrapper(raw, encoding), 1):
                if "\0" in line:
                    raise ValueError(f"Line {number} of {path} has a NUL byte; pass text, not a binary file")
                if text := line.lstrip("\ufeff").rstrip():  # files that were joined have marks inside
                    yield number, text
    except UnicodeError:
        raise ValueError(f"{path} is not Unicode text; unpack it if it is compressed, or save it as UTF-8") from None
    except OSError as error:
        raise OSError(f"Cannot read {path}: {error.strerror}") from error


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or "tool_calls" in value)


def _record(path: str, number: int, line: str) -> Document:
    def refuse(problem: str) -> ValueError:
        return ValueError(f'Line {number} of {path} {problem}; write each line as {{"text": …}} or {{"messages": […]}}')

    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise refuse(f"is not JSON ({error.msg}, at column {error.colno})") from None
    if not isinstance(record, dict):
        raise refuse("is not a JSON object")
    messages, text = record.get("messages"), record.get("text")
    if text is None and record.keys() & {"text", "messages"}:
        text = ""  # exported tables have null where a text is empty
    if messages:
        if not (isinstance(messages, list) and all(map(_is_message, messages))):
            raise refuse('has messages that are not a list of objects with "role" and "content"')
        return Document(number, messages)
    if text is None:
        raise refuse(f"has no text or messages, only the keys {list(record)}")
    if not isinstance(text, str):
        raise refuse("has a text that is not a string")
    # Half of a surrogate pair, as scraped text may hold, would stop the tokenizer.
    return Document(number, text.encode(errors="replace").decode().replace("\r\n", "\n"), ends=bool(text))
