"""Writes a checkpoint's tensors as they come, into a folder that looks like a model only once it is whole."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

_UNFINISHED = ".unfinished"
# What is under this name in the staging folder is not kept.
SCRATCH = "scratch"


def check_empty(out: Path) -> None:
    if (out / _UNFINISHED).exists():
        raise ValueError(
            f"{out} holds the files of a run that was killed or is still going; delete it, or pick another"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} is not an empty folder; pick a new one")


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, whose files move up on success, with config.json last. A failure leaves nothing."""
    check_empty(out)
    staging, moved = out / _UNFINISHED, []
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    staging.mkdir(parents=True)
    try:
        yield staging
        for file in sorted(set(staging.iterdir()) - {staging / SCRATCH}, key=lambda each: each.name == "config.json"):
            moved.append(file.rename(out / file.name))
        moved, created = [], []
    finally:
        for file in moved:
            file.rename(staging / file.name)
        shutil.rmtree(staging)
        with contextlib.suppress(OSError):  # someone else has put something there
            for folder in created:
                folder.rmdir()


class Shards:
    """Holds tensors until they have `limit` bytes, and then writes them to a file."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._waiting: dict[str, Tensor] = {}
        self._files: dict[str, Path] = {}
        self._count = self.size = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """These stay in one file, as some readers need a weight and its scales to be."""
        if sum(each.nbytes for each in (*self._waiting.values(), *tensors.values())) > self._limit:
            self._write()
        # A copy where it is small, since safetensors refuses tensors that share memory, as codebooks do.
        self._waiting |= {
            key: each.detach().to("cpu", copy=each.nbytes < self._limit).contiguous() for key, each in tensors.items()
        }

    def _write(self) -> None:
        if self._waiting:
            self._count += 1
            file = self._folder / f"model-{self._count:05}"
            try:
                save_file(self._waiting, file, {"format": "pt"})
            except (OSError, SafetensorError) as error:
                raise OSError(f"Cannot write to {self._folder.parent}, so nothing was kept: {error}") from error
            self._files |= dict.fromkeys(self._waiting, file)
            self.size += sum(each.nbytes for each in self._waiting.values())
            self._waiting = {}

    def finish(self) -> None:
        self._write()
        names = {old: old.rename(f"{old}-of-{self._count:05}.safetensors") for old in set(self._files.values())}
        self._files = {key: names[old] for key, old in sorted(self._files.items())}
        index = {"metadata": {"total_size": self.size}, "weight_map": {k: v.name for k, v in self._files.items()}}
        (listing := self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        for file in names.values():
            shutil.copymode(listing, file)  # safetensors ignores the umask, and lets only the owner read

    def read(self, prefix: str) -> dict[str, Tensor]:
        """The tensors that were added together under a module's name."""
        keys = [key for key in self._files if key.startswith(f"{prefix}.")]
        with safe_open(self._files[keys[0]], "pt") as file:
            return {key: file.get_tensor(key) for key in keys}
