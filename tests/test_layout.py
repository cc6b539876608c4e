"""The rules of docs/architecture.md that a reader of one file cannot see."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = ROOT / "core" / "src" / "bnb_core"
# Imports go from left to right.
ORDER = ["cli", "hf", "models", "nn", "optim", "functional", "ops", "backends", "formats", "plugins", "_torch"]


def imports_of(file):
    package = ".".join(file.parent.relative_to(CORE.parent).parts)
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def matches(pattern, *folders):
    files = [file for folder in folders for file in folder.rglob("*.py")]
    assert files
    return [(file.name, found) for file in files for found in re.findall(pattern, file.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("package", [each for each in ORDER[1:] if (CORE / each).is_dir()])
def test_imports_go_one_way(package):
    above = tuple(f"bnb_core.{each}." for each in ORDER[: ORDER.index(package)])
    files = (CORE / package).rglob("*.py")
    assert [(file.name, name) for file in files for name in imports_of(file) if f"{name}.".startswith(above)] == []


def test_private_torch_is_used_in_one_place():
    folders = [CORE / each for each in ORDER[1:-1]]
    assert matches(r"\btorch(?:\.[a-z]\w*)*(?:\._\w+| import _\w+)", *folders, ROOT / "meta" / "src") == []


def test_only_backends_pick_a_device():
    assert matches(r"is_cuda|torch\.cuda|backends\.cuda", CORE / "ops", CORE / "optim") == []
    # The meta-package describes the machine in `cextension`, as upstream does, but computes nothing by it.
    assert {name for name, _ in matches(r"is_cuda|torch\.cuda|backends\.cuda", ROOT / "meta" / "src")} <= {
        "cextension.py"
    }
