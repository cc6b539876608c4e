"""Every name that a client's source takes from `bitsandbytes` is there, private ones too."""

import ast
import importlib.util
import pkgutil
import re
import warnings
from pathlib import Path

import pytest

CLIENTS = [
    "accelerate", "axolotl", "diffusers", "galore_torch", "lightning_fabric", "peft", "transformers", "trl", "unsloth",
    "unsloth_zoo", "vllm_bnb_plugin",
]  # fmt: skip
LEFT_OUT = (
    # Upstream's kernels for particular devices. unsloth imports them inside `try`, and does without.
    "bitsandbytes.backends.",
    # unsloth never imports it, and only patches it on ROCm if something else does.
    "bitsandbytes.cuda_specs",
)
_IMPORT = re.compile(r"""(from|import) +bitsandbytes|["']bitsandbytes\.\w""")
_NAME = re.compile(r"bitsandbytes(\.\w+)+")


def _text(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _dotted(node):
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    if isinstance(node, ast.Call) and _dotted(node.func) in (["getattr"], ["hasattr"]) and _text(node.args[1]):
        return [*_dotted(node.args[0]), _text(node.args[1])]
    return [node.id if isinstance(node, ast.Name) else None]


def names_in(source):
    """What the source imports from bitsandbytes, the attributes that it reaches from there, and what strings name."""
    nodes, imported = list(ast.walk(ast.parse(source))), []
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                imported.append((each.asname, each.name))
                imported.append((None if each.asname else each.name.split(".")[0], each.name.split(".")[0]))
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported += [(each.asname or each.name, f"{node.module}.{each.name}") for each in node.names]
    imported = [(local, name) for local, name in imported if name.split(".")[0] == "bitsandbytes"]
    chains = [_dotted(node) for node in nodes if isinstance(node, ast.Attribute | ast.Call)]
    pairs = [".".join(map(_text, node.elts)) for node in nodes if isinstance(node, ast.Tuple) and len(node.elts) == 2]
    spelled = set(filter(_NAME.fullmatch, [*map(_text, nodes), *pairs]))
    reached = {
        ".".join([name, *rest]) for local, name in imported for first, *rest in chains if local and first == local
    }
    return reached | spelled | {name for _, name in imported}


def _resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def resolve_all():
    warnings.simplefilter("ignore")
    results = {}
    for client in CLIENTS:
        files = Path(importlib.util.find_spec(client).origin).parent.rglob("*.py")
        sources = [source for file in files if _IMPORT.search(source := file.read_text(encoding="utf-8"))]
        results[client] = {name: _resolves(name) for source in sources for name in names_in(source)}
    return results


@pytest.mark.parametrize("client", CLIENTS)
def test_every_name_resolves(both, client):
    ours, theirs = (side[client] for side in both(resolve_all))
    # Clients also try names that only other releases of bitsandbytes have.
    needed = [name for name, found in theirs.items() if found and not name.startswith(LEFT_OUT)]
    assert needed
    assert [name for name in needed if not ours[name]] == []


def test_the_reader_follows_strings():
    source = "import bitsandbytes as b\ngetattr(b, '_x', None)\nLAZY = [('bitsandbytes.nn', 'Y')]"
    assert names_in(source) == {f"bitsandbytes{name}" for name in ("", "._x", ".nn", ".nn.Y")}


def test_the_reader_follows_aliases():
    source = "import bitsandbytes.functional as F\nfrom bitsandbytes.nn import _x as y\nF.lib.f(y.z, other.w)"
    expected = "", ".functional", ".functional.lib", ".functional.lib.f", ".nn._x", ".nn._x.z"
    assert names_in(source) == {f"bitsandbytes{name}" for name in expected}
