"""A program written against a release finds every module, name, parameter and operator that it had."""

import enum
import functools
import gzip
import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch

from released.names import parameters_of

RELEASES = [json.loads(gzip.decompress(file.read_bytes())) for file in Path(__file__).parent.glob("*/names.json.gz")]
MODULES = [pytest.param(*module, id=module[0]) for release in RELEASES for module in release["modules"].items()]
_MISSING = object()
# Parts of the launch machinery, which no manual has described and no package has exported.
RETIRED = {
    "bnb_core.cuda.codec": "BOOKS dequantize_4bit scale_arguments",
    "bnb_core.cuda.gather": "gather_4bit gather_int8",
    "bnb_core.cuda.int8": "dequantize_rows integer_product prepare_linear product quantize_rows",
    "bnb_core.cuda.int8_plan": "Launch.bind ProductPlan ProductPlan.may_start_early",
    "bnb_core.cuda.launcher": "Launcher.bind",
    "bnb_core.cuda.matmul4": "Product by_gemm prepare",
    "bnb_core.cuda.optim": "Plan.count_step Plan.fits Plan.squares",
    "bnb_core.cuda.optim_table": "Table Table.chunks Table.items Table.words build_table",
    "bnb_core.ops.optim": "Update Update.grad_addresses repeat",
    "bnb_core.optim.members": "Lineup Lineup.find split",
    "bnb_core.optim.step_counts": "StepCounts.counters StepCounts.reserve StepCounts.uncounted refuse_capture",
    "bnb_core.optimizer_step": "Batch Batch.books",
    "bnb_core.ops.prepared": "key_of recall remember",
}


def accepts(now, then):
    """Whether every call that `then` took is still taken, and means the same. New parameters need defaults."""
    by_position = [each for each in then if " POSITIONAL" in each]
    added = [each for each in now if each not in then and " VAR_" not in each]
    return (
        now[: len(by_position)] == by_position
        and set(then) <= set(now)
        and not any(each.endswith(" required") for each in added)
    )


@pytest.mark.parametrize(("path", "names"), MODULES)
def test_module(path, names):
    module, broken = importlib.import_module(path), []
    for name, parameters in names.items():
        found = functools.reduce(lambda owner, part: getattr(owner, part, _MISSING), name.split("."), module)
        # An enum's signature is Python's and a builtin's is torch's, so both vary with what is installed.
        is_ours = parameters is not None and not (isinstance(found, enum.EnumMeta) or inspect.isbuiltin(found))
        if found is _MISSING or (is_ours and not accepts(parameters_of(found) or [], parameters)):
            broken.append(name)
    assert set(broken) <= set(RETIRED.get(path, "").split())


@pytest.mark.parametrize(
    "schema", [schema for release in RELEASES for schema in release["operators"]], ids=lambda text: text.split("(")[0]
)
def test_operator(schema):
    importlib.import_module("bnb_core.ops")
    name, _, overload = schema.partition("(")[0].partition(".")
    found = getattr(getattr(torch.ops.bnb_core, name), overload or "default")
    assert str(found._schema) == str(torch._C.parse_schema(f"bnb_core::{schema}"))
