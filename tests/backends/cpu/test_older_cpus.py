"""The library's own choice of a level, on CPUs that QEMU emulates."""

import os
import shutil
import subprocess
import sys

import pytest

from cpu_plugin import cpu_backend

SELECT = "from bnb_core.plugins.cpu.selection import select; print(select().level, select().is_broken)"


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "level"), [("Nehalem", None), ("SandyBridge", None), ("Haswell", "avx2")])
def test_no_level_is_chosen_that_the_cpu_lacks(cpu, level):
    cpu_backend("avx2")
    command = "qemu-x86_64", "-cpu", cpu, sys.executable, "-c", SELECT
    result = subprocess.run(command, env=os.environ | {"BNB_CPU_LEVEL": ""}, capture_output=True, text=True)
    assert result.stdout.split() == [str(level), "False"], result.stderr
