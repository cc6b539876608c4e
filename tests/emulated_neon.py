"""Runs the NEON kernels on any Linux machine, by an emulator that works on this process's own memory."""

import ctypes
import functools
import io
import struct
from unittest import mock

import numpy as np
import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import arm64_const as arm

from bnb_build.cpu.compiler import build_library
from bnb_build.cpu.platforms import PLATFORMS
from bnb_core.backends.cpu import kernels
from bnb_core.backends.cpu.backend import CpuBackend
from bnb_core.plugins.cpu.selection import Selection

# No process has memory of its own at these addresses. The stack grows down from the end of the window.
_CODE, _STACK = 1 << 47, (1 << 47) + (2 << 20)
_WINDOW = 1 << 30
_REGISTER_ARGUMENTS = 8


class Library:
    """Stands in for `ctypes.CDLL`."""

    def __init__(self, content):
        self._cpu = cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_A53)  # the oldest kind, without any extension
        cpu.reg_write(arm.UC_ARM64_REG_CPACR_EL1, 3 << 20)  # turns the vector unit on
        cpu.hook_add(unicorn.UC_HOOK_MEM_READ_UNMAPPED | unicorn.UC_HOOK_MEM_WRITE_UNMAPPED, self._share_memory)
        elf = ELFFile(io.BytesIO(content))
        assert not any(elf.iter_sections("SHT_RELA")), "this loader does not relocate"
        cpu.mem_map(_CODE, _STACK - _CODE)
        for segment in elf.iter_segments("PT_LOAD"):
            cpu.mem_write(_CODE + segment["p_vaddr"], segment.data())
        self._entries = {s.name: _CODE + s["st_value"] for s in elf.get_section_by_name(".dynsym").iter_symbols()}

    @staticmethod
    def _share_memory(cpu, access, address, *_):
        start = address - address % _WINDOW
        cpu.mem_map_ptr(start, _WINDOW, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE, start)
        return True

    def __getitem__(self, name):
        def function(*values):
            return self._call(self._entries[name], list(zip(function.argtypes, values, strict=True)))

        return function

    def _call(self, entry, arguments):
        cpu = self._cpu
        floats = [value for kind, value in arguments if kind is ctypes.c_float]
        words = [_word(kind, value) for kind, value in arguments if kind is not ctypes.c_float]
        for number, value in enumerate(floats):
            cpu.reg_write(arm.UC_ARM64_REG_S0 + number, int(np.float32(value).view(np.uint32)))
        for number, word in enumerate(words[:_REGISTER_ARGUMENTS]):
            cpu.reg_write(arm.UC_ARM64_REG_X0 + number, word)
        stack = _STACK - 256
        cpu.mem_write(stack, b"".join(struct.pack("<Q", word) for word in words[_REGISTER_ARGUMENTS:]))
        cpu.reg_write(arm.UC_ARM64_REG_SP, stack)
        cpu.reg_write(arm.UC_ARM64_REG_LR, _CODE)
        cpu.emu_start(entry, _CODE)
        return ctypes.c_int64(cpu.reg_read(arm.UC_ARM64_REG_X0)).value


def _word(kind, value):
    return (ctypes.cast(value, kind).value or 0 if kind is ctypes.c_void_p else int(value)) % 2**64


def _on_one_thread():
    """Arm code cannot call this machine's torch, so a backend made meanwhile gets no parallel loop."""
    return mock.patch.object(kernels, "parallel_functions", return_value=dict.fromkeys(kernels.parallel_functions(), 0))


class EmulatedBackend(CpuBackend):
    def with_kernel(self, kernel):
        with _on_one_thread():
            return super().with_kernel(kernel)


@functools.cache
def neon_backend():
    selection = Selection("it is emulated", "neon", ("neon",), library=Library(build_library(PLATFORMS["linux-arm64"])))
    with _on_one_thread():
        return EmulatedBackend(selection, "neon")
