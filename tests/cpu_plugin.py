"""The installed CPU plugin, for the tests that ask for it. All others get the reference on a CPU."""

from collections import Counter
from pathlib import Path

import pytest

from bnb_core.backends.cpu.backend import CpuBackend
from bnb_core.plugins.cpu import table
from bnb_core.plugins.cpu.selection import GROUP, select
from plugins.fakes import write_distribution

LEVELS = [level for levels in table.LEVELS.values() for level in levels]
# Now, since some tests hide what is installed.
SELECTION = select()
# Their tests run by the reference and again by the kernels. The other folders take too long to run twice.
_QUICK_FOLDERS = {"backends", "formats", "functional", "nn", "optim", "properties", "released"}
# Emulation is slow, so it gets one in this many cases of each test. A prime comes round to every value of a parameter.
_EMULATED_STRIDE = 5


def without_slow_repeats(items):
    seen = Counter()
    for item in items:
        ids = item.callspec.id.split("-") if hasattr(item, "callspec") else ()
        if "cpu_kernels" in ids and item.path.relative_to(Path(__file__).parent).parts[0] not in _QUICK_FOLDERS:
            continue
        if "neon" in ids and "neon" not in SELECTION.levels and item.get_closest_marker("cpu_plugin"):
            seen[item.function] += 1
            if seen[item.function] % _EMULATED_STRIDE != 1:
                continue
        yield item


def cpu_backend(level=None):
    """Skips the test if there is no plugin or the level cannot run here, but fails it if the plugin is broken."""
    assert not SELECTION.is_broken, SELECTION.problem
    if not SELECTION.level:
        pytest.skip(f"needs the CPU plugin, but {SELECTION.reason}")
    if level == "neon" and level not in SELECTION.levels:
        pytest.importorskip("unicorn", reason="needs an Arm CPU, or the emulator unicorn")
        from emulated_neon import neon_backend

        return neon_backend()
    if level and level not in SELECTION.levels:
        pytest.skip(f"needs a CPU with {level}")
    return CpuBackend(SELECTION, level or SELECTION.level)


def write_cpu_plugin(site, files):
    """Install a package with these files as the plugin, and return its folder."""
    package = site / "mock_cpu"
    package.mkdir()
    for name, content in files.items():
        (package / name).write_bytes(content)
    write_distribution(site, "bnb-cpu", entry_points=f"[{GROUP}]\ncpu = {package.name}\n".encode())
    return package
