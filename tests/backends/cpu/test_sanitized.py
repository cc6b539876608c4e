"""The kernels under AddressSanitizer, which stops at any access outside a tensor, the scratch memory or the stack."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bnb_build.cpu.plugin import chosen_platform, package_files
from cpu_plugin import SELECTION, write_cpu_plugin

pytestmark = [
    pytest.mark.wheels,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC's sanitizer library"),
]

BACKENDS = Path(__file__).parents[1]
OVERRUN = """
import torch
from bnb_core.backends import open_backend
from bnb_core.formats.weight8 import Weight8
table = Weight8(torch.zeros(2, 64, dtype=torch.int8), torch.ones(3))
open_backend("cpu", torch.device("cpu")).gather_int8(torch.tensor([2]), table, torch.empty(1, 64))
"""


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs Python with an instrumented plugin first on its path."""
    site = tmp_path_factory.mktemp("site")
    write_cpu_plugin(site, package_files(chosen_platform(), ["-fsanitize=address"]))
    # The sanitizer intercepts C++ exceptions, so their library must be there when it starts.
    find = ([shutil.which("gcc"), f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so.6"))
    environment = os.environ | {
        "LD_PRELOAD": " ".join(subprocess.check_output(command, text=True).strip() for command in find),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONPATH": os.pathsep.join([str(site), *sys.path]),
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.usefixtures("cpu_kernels")
def test_the_sanitizer_sees_a_kernel_overrun(sanitized):
    assert "heap-buffer-overflow" in sanitized("-c", OVERRUN).stderr


@pytest.mark.usefixtures("cpu_kernels")
def test_no_kernel_leaves_its_memory(sanitized):
    suites = BACKENDS / "conformance", BACKENDS / "cpu" / "test_cpu_kernels.py"
    native = "-m", "cpu_plugin", "-k", "" if "neon" in SELECTION.levels else "not neon"
    result = sanitized("-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *native, *suites)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]
    assert " passed" in result.stdout
