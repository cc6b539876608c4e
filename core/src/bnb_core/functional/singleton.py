"""The shape that bitsandbytes gives its managers."""

from typing import Any, ClassVar, TypeVar

Manager = TypeVar("Manager", bound="Singleton")


class Singleton:
    """A class with one instance, which `get_instance` returns and `initialize` resets."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __init__(self) -> None:
        raise RuntimeError(f"There is only one {type(self).__name__}; call get_instance() instead")

    def initialize(self) -> None:
        raise NotImplementedError

    @classmethod
    def get_instance(cls: type[Manager]) -> Manager:
        if cls not in cls._instances:
            fresh = object.__new__(cls)
            fresh.initialize()
            cls._instances.setdefault(cls, fresh)
        instance: Manager = cls._instances[cls]
        return instance
