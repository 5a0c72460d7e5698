"""Mark the classes that a package exports."""

from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(cls: Class) -> Class:
    """Give a class the path that users import it from, such as `offprints.sahara.Scan`.

    A pickle stores that path, and so still loads after the private module has moved. Put this
    above `@dataclass`, which needs the defining module.
    """
    cls.__module__ = ".".join(cls.__module__.split(".")[:2])
    return cls
