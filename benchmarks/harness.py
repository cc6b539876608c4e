"""What the benchmarks share: timers, tables, and running bitsandbytes in a process of its own."""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any

import torch

# Rotating through this many bytes of distinct weights keeps the L2 cache cold.
ROTATION_BYTES = 256 << 20
_RESULT_MARK = "benchmark result: "


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--upstream",
        metavar="DIR",
        help="compare with the bitsandbytes in DIR (pip install --no-deps --target DIR bitsandbytes===0.50.2)",
    )
    result.add_argument("--worker", help=argparse.SUPPRESS)
    return result


def environment(upstream: str | None) -> dict[str, str]:
    """A worker's environment, with `upstream` first on its path."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [upstream, os.environ.get("PYTHONPATH")]))}


def in_own_process(library: str, upstream: str | None = None, *arguments: str) -> Any:
    """Run this script again as a worker for `library`, with `upstream` first on its path. Returns its result."""
    command = [sys.executable, *sys.argv, *arguments, "--worker", library]
    output = subprocess.run(command, env=environment(upstream), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout.rpartition(_RESULT_MARK)[2])


def finish_worker(result: Any) -> None:
    """Hand a worker's result to the script that started it."""
    print(_RESULT_MARK + json.dumps(result))
    sys.exit()


def measure_both(options: argparse.Namespace, measure: Callable[[ModuleType], Any]) -> tuple[Any, Any]:
    """`measure(bnb_core)`, and `measure(bitsandbytes)` in its own process (None without --upstream).

    Results must be JSON data.
    """
    if options.worker:
        finish_worker(measure(importlib.import_module(options.worker)))
    theirs = in_own_process("bitsandbytes", options.upstream) if options.upstream else None
    return measure(importlib.import_module("bnb_core")), theirs


def new_worker() -> ProcessPoolExecutor:
    """One process, which keeps its model between calls."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def work_in(folder: str) -> None:
    """Keep all that this worker compiles in `folder`, and what it prints out of the results.

    unsloth writes to the working folder, and sets torch's cache to a temporary one.
    """
    os.chdir(folder)
    tempfile.tempdir = folder
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TRITON_CACHE_DIR=f"{folder}/triton")
    sys.stdout = sys.stderr


def nf4_layer(library: ModuleType, weight: torch.Tensor) -> torch.nn.Module:
    layer = library.nn.Linear4bit(*weight.shape[::-1], False, torch.bfloat16, quant_type="nf4", device="meta")
    layer.weight = library.nn.Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
    return layer


def int8_layer(library: ModuleType, weight: torch.Tensor) -> torch.nn.Module:
    codes, scales, _ = library.functional.int8_vectorwise_quant(weight.half())
    layer = library.nn.Linear8bitLt(*weight.shape[::-1], False, has_fp16_weights=False, threshold=6.0, device="meta")
    layer.weight = library.nn.Int8Params(codes, requires_grad=False, CB=codes, SCB=scales)
    return layer.eval()


def copies_for_cold_cache(bytes_each: int) -> int:
    return max(2, -(-ROTATION_BYTES // bytes_each))


def gpu_time(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """Median microseconds per call, from replays of one CUDA graph that holds all of `calls`."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
        graph.replay()
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
    stream.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3 / len(calls)


def rest() -> None:
    """Let the GPU's clock recover from long products."""
    time.sleep(0.15)


def _clock(call: Callable[[], object], calls: int, rounds: int, wait: bool) -> float:
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if wait:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[1:])


def wall_time(call: Callable[[], object], calls: int = 20, rounds: int = 5) -> float:
    """Median microseconds per eager call, until the GPU has finished. One round warms up."""
    return _clock(call, calls, rounds, wait=True)


def host_time(call: Callable[[], object], calls: int = 200, rounds: int = 9) -> float:
    """Median microseconds that the host spends per call, without waiting for the GPU."""
    return _clock(call, calls, rounds, wait=False)


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.double() - exact.double()).norm() / exact.double().norm())


def card() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)
