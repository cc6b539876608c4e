"""Which GPUs and drivers a build of the kernels runs on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import Cause, Unusable
from .versions import CudaVersion, dotted, parse

# Jetson boards share no cubin with other GPUs of their major.
_JETSONS = frozenset({53, 62, 72, 87, 101, 110})


@dataclass(frozen=True)
class Target:
    """What a family is compiled to: a cubin for an architecture such as `80` or `90a`, or PTX."""

    arch: str
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.arch}"

    @property
    def number(self) -> int:
        return int(self.arch.removesuffix("a"))

    def runs_on(self, capability: int) -> bool:
        if self.is_ptx:
            return self.number <= capability
        if self.arch.endswith("a") or self.number in _JETSONS or capability in _JETSONS:
            return self.number == capability
        return self.number // 10 == capability // 10 and self.number <= capability


def targets_of(archs: Iterable[str]) -> list[Target]:
    """A cubin for each architecture, oldest first, and then PTX of the newest for later GPUs."""
    cubins = sorted((Target(arch) for arch in archs), key=lambda target: (target.number, target.arch))
    return [*cubins, Target(str(cubins[-1].number), is_ptx=True)]


@dataclass(frozen=True)
class Support:
    """The reach of one build. `lowest_driver` is the Linux driver release that brought `lowest_driver_cuda`."""

    toolkit: str
    archs: tuple[str, ...]
    lowest_driver: int
    lowest_driver_cuda: str

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Support":
        """The default build of a plugin, from the options in its pyproject.toml."""
        toolkit = options["toolkit"]
        return cls(toolkit, tuple(map(str, options["archs"])), options["lowest-driver"], f"{parse(toolkit)[0]}.0")

    def target_for(self, capability: int) -> Target:
        """The newest cubin that runs on a GPU, or else the PTX."""
        *cubins, ptx = targets_of(self.archs)
        for target in (*reversed(cubins), ptx):
            if target.runs_on(capability):
                return target
        raise Unusable(Cause.NO_CODE, f"it has no code for sm_{capability}, only for {', '.join(map(str, cubins))}")

    def check(self, capability: int | None, driver: CudaVersion | None) -> None:
        """Raise `Unusable` unless the build runs on this GPU and driver. None stands for any."""
        from_ptx = capability is not None and self.target_for(capability).is_ptx
        if driver is None:
            return
        # A driver loads the cubins of a later minor toolkit, but cannot compile its PTX.
        if from_ptx and driver < parse(self.toolkit):
            needed = f"reaches sm_{capability} only through PTX, which needs a driver for CUDA {self.toolkit}"
        elif driver < parse(self.lowest_driver_cuda):
            needed = f"needs driver {self.lowest_driver} (CUDA {self.lowest_driver_cuda})"
        else:
            return
        raise Unusable(Cause.DRIVER_TOO_OLD, f"it {needed} or newer, and the driver supports CUDA {dotted(driver)}")
