"""The module paths of earlier releases."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def _each(old: str, new: str, names: str) -> dict[str, str]:
    return {f"{old}{name}": f"{new}{name}" for name in names.split()}


_TABLES = "table table.codec table.gather table.int8 table.matmul4 table.optim table.spec"
# Each old path, and the module that it is now. With several, the old module has the names of all, the first winning.
MOVED = {
    **_each("", "_torch.", "autocast sharding"),
    **_each("", "formats.", "codebooks four_bit_types optimizer_step scales"),
    **_each("", "models.", "conversion layer_search"),
    **_each("", "cli.", "doctor doctor.diagnosis doctor.machine doctor.text doctor.trial"),
    **_each("", "backends.", "cuda cuda.codec cuda.gather reference"),
    **_each("cuda.", "backends.cuda.runtime.", "gpu launcher load_failure paging tensor_map"),
    **_each("reference.", "backends.reference.", "blocks blockwise four_bit gather int8 optim optim_rules stochastic"),
    **_each("plugins.", "plugins.cuda.", f"advice library manifest plugin remedy selection support versions {_TABLES}"),
    "cuda.driver": "plugins.cuda.driver",
    "cuda.forms": "_torch.forms",
    "cuda.int8": "backends.cuda.int8.launch",
    "cuda.int8_plan": "backends.cuda.int8.plan",
    "cuda.matmul4": "backends.cuda.matmul4.launch",
    "cuda.matmul4_cost": "backends.cuda.matmul4.cost",
    "cuda.matmul4_plan": "backends.cuda.matmul4.plan",
    "cuda.optim": "backends.cuda.optim.launch",
    "cuda.optim_table": "backends.cuda.optim.table",
    "nn.torch_versions": "_torch.versions _torch.private",
    "ops.grouped": "ops.matmul4",
    "plugins.discovery": "plugins.cuda.discovery",
    "singleton": "functional.singleton",
    "tiles": "formats.sizes",
}
# Names that their module no longer has, and the module that has them.
LEFT = {
    "cuda.matmul4_cost": dict.fromkeys(("beats_gemm", "choose", "estimate"), "_released.costs"),
    "ops.four_bit": {"decode": "_released.loose"},
    "ops.int8": {"int8_linear": "ops.matmul8", "linear_and_outliers": "_released.loose"},
    "ops.matmul4": {"linear": "_released.loose"},
    "reference.blocks": {"block_scales": "_released.loose"},
    "reference.four_bit": {"dequantize_4bit": "_released.loose", "linear_4bit": "_released.loose"},
    "reference.gather": {"gather_4bit": "_released.loose", "gather_int8": "_released.loose"},
}
_ROOT = "bnb_core."


def old_name(module: str, name: str) -> object:
    """The `__getattr__` of a module that has lost a name or a submodule."""
    if f"{module}.{name}".removeprefix(_ROOT) in MOVED:
        return importlib.import_module(f"{module}.{name}")
    if home := LEFT.get(module.removeprefix(_ROOT), {}).get(name):
        return getattr(importlib.import_module(_ROOT + home), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def keep_old_names(module: str) -> None:
    """A module in `LEFT`, or a package with a child in `MOVED`, calls this with its name."""
    vars(sys.modules[module])["__getattr__"] = functools.partial(old_name, module)


class OldPaths(MetaPathFinder, Loader):
    """Imports the paths in `MOVED`, on demand, since most need torch."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_ROOT) or (old := name.removeprefix(_ROOT)) not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{old}.") for other in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        sources = [importlib.import_module(_ROOT + new) for new in MOVED[old.removeprefix(_ROOT)].split()]
        if len(sources) == 1 and not hasattr(module, "__path__") and old.removeprefix(_ROOT) not in LEFT:
            sys.modules[old] = sources[0]
            return
        # An old package keeps a namespace of its own, or importing its children would overwrite the new one's.
        for source in reversed(sources):
            names = {name: value for name, value in vars(source).items() if not name.startswith("__")}
            vars(module).update({key: value for key, value in names.items() if not isinstance(value, ModuleType)})
        keep_old_names(old)
