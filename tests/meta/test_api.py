"""The names of bitsandbytes, as the core's own objects."""

import importlib
import json
import sys
from importlib import metadata

import pytest
import torch
from packaging.specifiers import SpecifierSet

import bitsandbytes as bnb
import bnb_core
from integration.upstream import TESTS, run

API = TESTS / "meta" / "api.json"
# What `torch.ops.bitsandbytes` has in bitsandbytes 0.50.2.
SCHEMAS = (TESTS / "meta" / "schemas.txt").read_text().splitlines()


def test_no_difference_from_the_recorded_api():
    assert run(API.with_name("dump_api.py"), "--check", API).strip() == "differences: 0"


def test_version_meets_pins_and_shows_the_build():
    assert bnb.__version__ == metadata.version("bitsandbytes") == f"0.50.2+bnbcore.{bnb_core.__version__}"
    assert bnb.__version__ in SpecifierSet("==0.50.2")


@pytest.mark.parametrize("package", ["functional", "nn", "optim"])
def test_every_submodule_is_one_object(package):
    names = [name for name in sys.modules if f"{name}.".startswith(f"bnb_core.{package}.")]
    assert len(names) > 5
    for name in names:
        assert importlib.import_module(name.replace("bnb_core", "bitsandbytes")) is sys.modules[name]
    assert getattr(bnb, package) is getattr(bnb_core, package)


def test_a_released_path_that_has_moved_keeps_its_second_name():
    old = importlib.import_module("bitsandbytes.nn.torch_versions")
    assert old is importlib.import_module("bnb_core.nn.torch_versions")


FIRST_IMPORT = """
import sys, torch
from bitsandbytes.nn.parametrize import replace_parameter_4bit
import bitsandbytes.nn.modules as modules, bitsandbytes as bnb, bnb_core.nn.parametrize
assert replace_parameter_4bit is bnb_core.nn.parametrize.replace_parameter_4bit
assert modules.Linear4bit is bnb.nn.modules.Linear4bit is bnb_core.nn.Linear4bit
assert bnb.autograd._functions.matmul is bnb_core.matmul and bnb.utils and bnb.functional.lib is bnb.cextension.lib
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
assert bnb_core.plugins.cuda.driver.library.cache_info().misses == 0, "the driver was opened"
"""


def test_a_submodule_can_be_imported_first_and_leaves_cuda_alone():
    run("-c", FIRST_IMPORT)


def test_running_the_package_runs_the_doctor():
    machine = "--json", "--torch-cuda", "12.8", "--arch", "sm_90", "--driver", "13.0"
    code = "import runpy, contextlib\nwith contextlib.suppress(SystemExit): runpy.run_module('{}', run_name='__main__')"
    findings = json.loads(run("-c", code.format("bitsandbytes"), *machine))
    assert findings == json.loads(run("-c", code.format("bnb_core"), "doctor", *machine))
    assert "selected" in findings


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_operator_schemas(schema):
    name, _, overload = schema.partition("(")[0].removeprefix("bitsandbytes::").partition(".")
    assert str(getattr(getattr(torch.ops.bitsandbytes, name), overload or "default")._schema) == schema


def test_operators_compute_and_trace(device):
    operators, w = torch.ops.bitsandbytes, torch.randn(8, 64, device=device)

    def round_trip(w):
        packed, absmax = operators.quantize_4bit(w, 64, "nf4", torch.uint8)
        return operators.dequantize_4bit(packed, absmax, 64, "nf4", w.shape, w.dtype)

    assert torch.equal(round_trip(w), bnb.functional.dequantize_4bit(*bnb.functional.quantize_nf4(w)))
    assert round_trip(w.to("meta")).shape == w.shape
    codes, scales, _ = operators.int8_vectorwise_quant(w)
    y = operators.int8_scaled_mm(codes, codes, scales, scales, dtype=torch.float32)
    torch.testing.assert_close(y, w @ w.T, atol=0.5, rtol=0)
