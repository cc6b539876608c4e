"""The command `tune`, once its arguments are parsed."""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator, Sequence

import torch

from ...backends import open_backend
from ...backends.cuda.backend import CudaBackend, serves
from ...backends.cuda.matmul4 import tuned
from ...backends.cuda.matmul4.tuned import LENGTHS, Shape, name_of
from ...plugins import PluginError
from . import shapes
from .race import Race, Result

_SHOWN = (1, 16, 64, 256, 1024)


def tune(args: argparse.Namespace) -> None:
    backend = _backend(args.device)
    if (path := tuned.path_for(backend.gpu)) is None:
        raise ValueError(f"{tuned.FOLDER_VARIABLE} is off, so no plan would be used; unset it, or set it to a folder")
    # Before the wait, not after it.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise ValueError(f"Cannot write {path}; set {tuned.FOLDER_VARIABLE} to a folder that you can write to")
    layers = list(args.shape)
    if args.model is not None:
        layers += shapes.of_model(args.model, args.trust_remote_code)
    elif not layers:
        layers = list(shapes.USUAL)
    if left_out := [f"{n}x{k}" for n, k in layers if k % 32]:
        print(f"Left out, since their rows are not a multiple of 32 long: {', '.join(left_out)}")
    if not (wanted := [(n, k) for n, k in dict.fromkeys(layers) if not k % 32]):
        raise ValueError("There is no linear layer to tune; pass another MODEL, or --shape NxK")

    print(f"Speed of the tuned plans over the default ones on {backend.gpu.device.name}, by rows of input:")
    print(f"{'Weight':>14}" + "".join(f"{m:>7}" for m in _SHOWN) + f"{'most':>7}")
    winners, start = {}, time.perf_counter()
    with torch.cuda.device(backend.gpu.index):
        for shape, results in measure(backend, wanted, args.blocksize, args.seconds):
            winners[str(shape)] = {str(m): name_of(each.winner) for m, each in results.items()}
            gains = {m: each.default / each.best for m, each in results.items()}
            cells = "".join(f"{gain:>7.2f}" for gain in (*map(gains.__getitem__, _SHOWN), max(gains.values())))
            print(f"{f'{shape.n}x{shape.k}':>14}{cells}", flush=True)
    tuned.store(backend.gpu, path, winners)
    print(f"Measured for {time.perf_counter() - start:.0f} s. Programs that start from now on use {path}")


def measure(
    backend: CudaBackend, wanted: Sequence[tuple[int, int]], blocksize: int, seconds: float
) -> Iterator[tuple[Shape, dict[int, Result]]]:
    """The results of each shape at each length. Every race gets an equal share of the time that is left."""
    end, races = time.perf_counter() + seconds, len(wanted) * len(LENGTHS)
    for n, k in wanted:
        race, results = Race(backend, n, k, blocksize), {}
        for m in reversed(LENGTHS):  # the later ones then reuse the memory of the first
            results[m] = race.run(m, (end - time.perf_counter()) / races)
            races -= 1
        yield Shape(n, k, race.form.granule), dict(sorted(results.items()))
        del race
        torch.cuda.empty_cache()


def _backend(name: str) -> CudaBackend:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"--device {name} is no device; write it as cuda or cuda:1") from error
    if not (serves(device) and (device.index or 0) < torch.cuda.device_count()):
        raise ValueError(f"Only NVIDIA GPUs have plans to tune, and torch has none at {name}. Run: bnb-core doctor")
    try:
        backend = open_backend("cuda", device)
    except PluginError as error:
        raise ValueError(str(error).removeprefix("BNB_CORE_BACKEND=cuda rules out the reference path. ")) from error
    assert isinstance(backend, CudaBackend)
    return backend
