"""Compiles units in parallel, through the cache."""

import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from . import cache, nvrtc
from .sources import Unit
from .toolkit import Component

# Python refuses a larger pool there.
_MOST_WINDOWS_WORKERS = 61


@dataclass(frozen=True)
class Compiled:
    """`path` is the image's place in the cache."""

    unit: Unit
    image: bytes
    log: str
    path: Path


def compile_units(compiler: Component, units: Sequence[Unit]) -> list[Compiled]:
    """The results, in the order of `units`."""
    results = {str(unit): hit for unit in units if (hit := _cached(compiler, unit))}
    # The slowest start first, so that no core is left waiting for one of them at the end.
    missing = sorted((unit for unit in units if str(unit) not in results), key=_effort, reverse=True)
    print(f"NVRTC {compiler.version}: {len(missing)} units to compile, {len(results)} cached", file=sys.stderr)
    if missing:
        # Processes, because NVRTC holds a lock for much of its work and two toolkits cannot share one process.
        pool = ProcessPoolExecutor(workers_for(len(missing)), multiprocessing.get_context("spawn"))
        try:
            jobs = [pool.submit(_compile, compiler, unit) for unit in missing]
            for done, job in enumerate(as_completed(jobs), 1):
                compiled, seconds = job.result()
                results[str(compiled.unit)] = compiled
                print(f"[{done}/{len(jobs)}] {compiled.unit}, {seconds:.1f} s", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    return [results[str(unit)] for unit in units]


def workers_for(jobs: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, jobs, _MOST_WINDOWS_WORKERS if sys.platform == "win32" else jobs)


def _effort(unit: Unit) -> tuple[bool, int]:
    return not unit.target.is_ptx, len(unit.family.kernels) * sum(map(len, unit.includes.values()))


def cache_path(compiler: Component, unit: Unit) -> Path:
    label = f"{unit.family.name}.{unit.target}.{'ptx' if unit.target.is_ptx else 'cubin'}"
    return cache.path_for(label, compiler.version, *unit.flags, unit.source, *unit.includes, *unit.includes.values())


def _cached(compiler: Component, unit: Unit) -> Compiled | None:
    path = cache_path(compiler, unit)
    image, log = cache.read(path), cache.read(path.with_suffix(".log"))
    return None if image is None or log is None else Compiled(unit, image, log.decode(), path)


def _compile(compiler: Component, unit: Unit) -> tuple[Compiled, float]:
    start = time.perf_counter()
    image, log = nvrtc.compile_unit(compiler.path, unit)
    path = cache_path(compiler, unit)
    cache.write(path, image)
    cache.write(path.with_suffix(".log"), log.encode())
    return Compiled(unit, image, log, path), time.perf_counter() - start
