"""The plans that `bnb-core tune` found fastest on a GPU, and the file that keeps them.

The file holds only names. A name counts if the planner lists a candidate of that name for the same product, so nothing
in the file can reach a kernel.
"""

import hashlib
import json
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from ...._version import __version__
from ..runtime.gpu import Gpu
from .large_plan import LargePlan
from .plan import Plan
from .planner import bucket

# A way to run a product: by a plan, by the general kernel, or by dequantizing for torch's GEMM.
Candidate = Plan | LargePlan | Literal["general", "gemm"]

FOLDER_VARIABLE = "BNB_CORE_TUNING"
# Every length up to 256 tokens shares the plan of one of these. Longer ones follow their two neighbours.
LENGTHS = (1, 2, 4, 8, 16, *range(32, 257, 32), 384, 512, 768, 1024, 1536, 2048, 4096)
_MOST_BYTES = 8 << 20


class TuningWarning(UserWarning):
    """Stored plans are damaged or stale, so the default ones serve."""


class Shape(NamedTuple):
    """A weight [n, k] in which `granule` consecutive values share a scale."""

    n: int
    k: int
    granule: int

    def __str__(self) -> str:
        return f"{self.n}x{self.k}/{self.granule}"


def name_of(candidate: Candidate) -> str:
    if isinstance(candidate, str):
        return candidate
    if isinstance(candidate, LargePlan):
        return f"{candidate.kernel('')}: {candidate}"
    return f"{'_'.join(map(str, candidate.tiling[:4]))} in {candidate.groups} groups: {candidate}"


class Tuning:
    """For each shape, as `Shape` spells it, the name of the winner at each of `LENGTHS`."""

    def __init__(self, winners: Mapping[str, Mapping[str, str]], source: object = "tuning") -> None:
        self.winners, self.source = winners, source
        self._found: dict[tuple[Shape, int], Candidate | None] = {}

    def winner(self, shape: Shape, m: int, candidates: Callable[[int], Iterable[Candidate]]) -> Candidate | None:
        """One of `candidates` for a length that serves `m` tokens, or None to leave the choice to the planner."""
        if (names := self.winners.get(str(shape))) is None:
            return None
        key = shape, bucket(m)
        if key not in self._found:
            self._found[key] = self._find(names, *key, candidates)
        return self._found[key]

    def _find(
        self, names: Mapping[str, str], shape: Shape, m: int, candidates: Callable[[int], Iterable[Candidate]]
    ) -> Candidate | None:
        if name := names.get(str(m)):
            found = next((each for each in candidates(m) if name_of(each) == name), None)
            if found is None:
                _warn(self.source, f"its plan for {shape.n}x{shape.k} at m = {m} is none that this version has", "It")
            return found
        below = max((each for each in LENGTHS if each <= m), default=m)
        above = min((each for each in LENGTHS if each >= m), default=below)
        neighbours = {names.get(str(each)) for each in (below, above)}
        if neighbours == {"gemm"}:
            return "gemm"
        if above < m or neighbours & {None, "gemm", "general"}:
            return None
        return next(iter(candidates(m)))


def path_for(gpu: Gpu) -> Path | None:
    """None if the user has turned tuning off. GPUs of one model share a file."""
    chosen = os.environ.get(FOLDER_VARIABLE, "").strip()
    if chosen.lower() == "off":
        return None
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache"), "bnb-core", "tuning")
    card = re.sub(r"[^A-Za-z0-9]+", "-", gpu.device.name)
    return Path(os.path.expanduser(chosen or cache), f"{card}-{gpu.multiprocessors}sm-{gpu.plugin.name}.json")


def _build(gpu: Gpu) -> str:
    """Changes with anything that would make other plans the fastest."""
    facts = __version__, gpu.capability, gpu.multiprocessors, gpu.shared_per_block, sorted(gpu.families)
    return hashlib.sha256(repr(facts).encode() + gpu.plugin.library).hexdigest()[:16]


def read(gpu: Gpu, path: Path) -> dict[str, dict[str, str]]:
    """Raises `ValueError`, with a clause that says why, for a file that cannot be used. A missing one is empty."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_MOST_BYTES))
        if stored["build"] == _build(gpu):
            return {shape: {m: name.strip() for m, name in names.items()} for shape, names in stored["plans"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {str(error)[:100]})") from error
    raise ValueError("it was measured with another build of bnb-core or of its plugin")


def load(gpu: Gpu) -> Tuning | None:
    """The stored winners of a GPU, if it has any. A file that cannot be used gets a warning."""
    if path := path_for(gpu):
        try:
            if winners := read(gpu, path):
                return Tuning(winners, path)
        except ValueError as error:
            _warn(path, error, "The file")
    return None


def store(gpu: Gpu, path: Path, winners: Mapping[str, Mapping[str, str]]) -> None:
    """Add to the file's shapes. A reader sees the old file or the new one, never a part."""
    try:
        known = read(gpu, path)
    except ValueError:
        known = {}
    stored = {"gpu": gpu.device.name, "plugin": gpu.plugin.name, "build": _build(gpu), "plans": {**known, **winners}}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            json.dump(stored, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _warn(source: object, fault: object, ignored: str) -> None:
    warnings.warn(
        f"Cannot use {source}: {fault}. {ignored} is ignored, and default plans serve. Run bnb-core tune again, or "
        "delete the file.",
        TuningWarning,
        stacklevel=1,
    )
