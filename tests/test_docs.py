"""Runs the `python` blocks of every page, in order and in one namespace, from an empty folder.

A block that starts with `>>>` is a doctest. A word after the language changes what happens to a block, and does not
show on the page: `python gpu` runs only where there is a GPU, and `python fragment` is only checked for syntax.
"""

import ast
import doctest
import re
import textwrap
from pathlib import Path

import pytest

from bnb_core._torch.versions import COMPILES_LAYERS

ROOT = Path(__file__).parents[1]
PAGES = sorted(page for pattern in ("*.md", "docs/**/*.md", "core/*.md", "meta/*.md") for page in ROOT.glob(pattern))
_BLOCK = re.compile(r"^ *```(?:python|py|pycon)\b(?P<mark>.*)\n(?P<code>(?s:.*?))^ *```", re.MULTILINE)


def blocks(page):
    """Each block's mark, and its code, moved down so that a traceback shows the page's line."""
    text = page.read_text(encoding="utf-8")
    for block in _BLOCK.finditer(text):
        yield block["mark"].strip(), "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])


def cases():
    for page in PAGES:
        name, marks = page.relative_to(ROOT).as_posix(), {mark for mark, _ in blocks(page)}
        if marks - {"gpu"}:
            yield pytest.param(page, False, id=name)
        if "gpu" in marks:
            yield pytest.param(page, True, id=f"{name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "with_gpu"), list(cases()))
def test_examples_run(page, with_gpu, tmp_path, monkeypatch):
    if not COMPILES_LAYERS and any("fullgraph=True" in code for _, code in blocks(page)):
        pytest.skip("this torch cannot compile the layers whole")
    if any(re.search(r"hf\.(QuantizationConfig|get_peft_model)", code) for _, code in blocks(page)):
        pytest.importorskip("transformers", minversion="5.17")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for mark, code in blocks(page):
        assert mark in ("", "gpu", "fragment"), f"a block is marked {mark!r}; use 'gpu', 'fragment' or nothing"
        runs = not mark or (mark == "gpu" and with_gpu)
        if code.lstrip().startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(code, namespace, page.name, str(page), 0)
            assert not (runs and doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed)
            namespace.update(test.globs)
        elif runs:
            exec(compile(code, page, "exec"), namespace)
        else:
            ast.parse(code, page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
