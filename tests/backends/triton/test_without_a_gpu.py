"""The kernels compile for AMD's GPUs, and pass a part of the conformance suite in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bnb_core import optim
from bnb_core.backends import Backend, using
from bnb_core.cli.doctor.trials import Operands, trials
from triton_plugin import need_triton

TESTS = Path(__file__).parents[2]
# What a program may have on each of these GPUs.
SHARED_BYTES = 64 << 10


@pytest.fixture(autouse=True)
def _triton():
    need_triton()


def compiling(*target):
    from backends.triton.launchers import Compiling
    from bnb_triton.backend import TritonBackend

    return TritonBackend(Compiling(*target), True, Backend())


def multiply(backend, m, shape, dtype=torch.bfloat16, transposed=False):
    make = Operands(torch.device("cpu"))
    x, weight = make.normal(dtype, m, shape[-2 if transposed else -1]), make.weight4(*shape)
    starts = torch.zeros(shape[0] - 1, dtype=torch.int32) if len(shape) == 3 else None
    backend.prepare_matmul4(x, weight, transposed=transposed, starts=starts)(x, weight, starts, None)


def multiply_int8(backend, m):
    make = Operands(torch.device("cpu"))
    x, weight = make.normal(torch.bfloat16, m, 128), make.weight8(64, 128)
    backend.prepare_int8(x, weight, None, 6.0)(x, weight, None)


@pytest.mark.parametrize(("arch", "warp_size"), [("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32)])
def test_every_kernel_and_tile_compiles_for_amd(arch, warp_size):
    pytest.importorskip("triton", minversion="3.5", reason="earlier releases need ROCm's linker")
    backend = compiling("hip", arch, warp_size)
    for each in trials():
        if each.case == "bfloat16" and each.operation.endswith(("bits", "rows")):
            each.run(backend, Operands(torch.device("cpu")))
    # Aligned operands are prefetched, so they take the most shared memory.
    for m in 1, 32, 64, 1000:
        multiply(backend, m, (2, 64, 128))
        multiply(backend, m, (2, 64, 128), transposed=True)
        multiply_int8(backend, m)
    multiply(backend, 1000, (2, 33, 77), torch.float32)
    backend.launch.multiprocessors = 300
    multiply(backend, 32, (64, 128))
    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    param.grad = param.detach().clone()
    with using(backend, "cpu"):
        optim.AdamW8bit([param], stochastic_rounding=True).step()
        optim.Lion32bit([param]).step()
    from bnb_triton.kernels.optim import count_step  # only a captured step has it

    backend.launch.bind(count_step, torch.zeros(1, dtype=torch.int64), 1)
    compiled = backend.launch.compiled
    assert {each.name for each in compiled} == backend.families | {"count_step"}
    assert [(each.name, each.metadata.shared) for each in compiled if each.metadata.shared > SHARED_BYTES] == []


def test_a_new_number_of_rows_needs_no_new_kernel(monkeypatch):
    monkeypatch.setattr("triton.compile", lambda source, target, options: source)
    backend = compiling("hip", "gfx942", 64)

    def kernels_after(lengths):
        for m in lengths:
            multiply(backend, m, (64, 128))
            multiply(backend, m, (4, 64, 128))
            multiply_int8(backend, m)
        return len(backend.launch.compiled)

    assert kernels_after(2**power for power in range(11)) == kernels_after(range(1, 1500, 13)) < 20


def test_kernels_assume_nothing_about_the_gpu():
    files = list((TESTS.parent / "plugins/triton/src/bnb_triton/kernels").glob("*.py"))
    assert files
    for word in "inline_asm", "libdevice", "tl.extra", "atomic_", "warp_size":
        assert [file.name for file in files if word in file.read_text(encoding="utf-8")] == []


# The interpreter is slow, and it neither rounds to bfloat16 nor multiplies in it.
QUICK = [
    "test_the_doctor_finds_nothing",
    "test_blocks and 64-20001 and float16",
    "test_int8_rows and 77 and float16",
    "test_one_weight_at_every_length and mid-byte-forward and float16",
    "test_a_codebook_replaces",
    "test_the_integer_product",
    "test_tiny_negative_momentum",
    "test_skip_zeros and Lion32bit",
]


def test_a_part_of_the_conformance_suite_in_the_interpreter():
    pytest.importorskip("triton", minversion="3.7.1", reason="the interpreter of 3.6 fails with NumPy 2.4")
    chosen = " or ".join(f"({each})" for each in QUICK)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        TESTS / "backends/conformance",
        "-k",
        f"not bfloat16 and ({chosen})",
    ]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
    assert "skipped" not in result.stdout
