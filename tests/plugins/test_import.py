import os
import subprocess
import sys

import bnb_core
from bnb_core.plugins.cuda.library import LIBRARY_FILE

EVERYTHING = """
import importlib, pkgutil, sys, torch
import bnb_core
assert hasattr(torch.ops.bnb_core, "dequantize_4bit"), "the operators are not registered"
# These are imported only on request, and bring the compiler, or transformers or DTensor, which import it.
on_request = "bnb_core.hf", "bnb_core.cli.jobs", "bnb_core.models.sharding"
on_request += "bnb_core.models.optimize", "bnb_core._torch.compiler"
on_request += "bnb_core._torch.decoding", "bnb_core._torch.overwriting"
packages = [bnb_core]
for package in packages:
    for module in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if module.name not in on_request:
            packages.append(importlib.import_module(module.name))
import bitsandbytes, bnb_core.models.sharding
assert not {"torch._dynamo", "torch.distributed.tensor", "transformers", "triton", "bnb_triton"} & sys.modules.keys()
assert not torch.cuda.is_initialized()
assert bnb_core.plugins.cuda.driver.library.cache_info().misses == 0, "the driver was opened"
assert {"12.6", "12.8"} <= bnb_core.plugins.discover().keys()
x = torch.ones(64)
assert bnb_core.functional.dequantize_4bit(*bnb_core.functional.quantize_4bit(x)).equal(x)
"""


def run(code, site, **variables):
    path = os.pathsep.join([str(site), *sys.path])
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path, **variables}, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_import_and_cpu_work_ignore_bad_plugins_and_leave_cuda_alone(site, install):
    (install("12.6") / "__init__.py").write_text("import os; os._exit(3)")
    (install("12.8") / LIBRARY_FILE).write_bytes(b"")
    run(EVERYTHING, site, BNB_CUDA_VERSION="nonsense")


def test_plugins_need_no_torch(site):
    run("import sys, bnb_core.plugins; assert 'torch' not in sys.modules", site)


def test_every_listed_name_loads():
    assert all(hasattr(bnb_core, name) for name in dir(bnb_core))
    assert not hasattr(bnb_core, "absent")
