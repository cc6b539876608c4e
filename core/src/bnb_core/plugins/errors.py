"""What goes wrong with plugins, as exceptions and as data."""

import enum


class Cause(str, enum.Enum):
    """Why a plugin is not used."""

    ABSENT = "absent"
    OTHER_MAJOR = "other-major"
    NOT_PINNED = "not-pinned"
    CRASHED = "crashed"
    DAMAGED = "damaged"
    STALE = "stale"
    NO_DECOMPRESSOR = "no-decompressor"
    DRIVER_TOO_OLD = "driver-too-old"
    NO_CODE = "no-code"


class PluginError(RuntimeError):
    """The kernels that were asked for cannot run. The message gives the cause and the fix."""


class PluginWarning(UserWarning):
    """A device has no usable plugin, so the slower reference serves it."""


class Unusable(Exception):
    """One plugin cannot be used. `reason` is a clause about it, such as "its library is damaged"."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(cause, reason)
        self.cause = cause
        self.reason = reason

    def __str__(self) -> str:
        return self.reason
