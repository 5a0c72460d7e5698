"""Keys that change when a user's file, folder or function does. Models: `lm.model_key`."""

import dataclasses
import dis
import enum
import functools
import hashlib
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ..torch_utils import tensor_digest
from .cache import content_key
from .folders import files_under

_MOST_HASHED_BYTES = 2**26  # Hashing more would delay a command's start.
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def path_key(path: Path, *, skip: Callable[[Path], bool] = lambda _: False) -> str:
    """A hash of a file, or of all files under a folder that are not skipped.

    Contents count up to 64 MiB in all, smallest file first. Larger files count by their size and
    time of change, so a copy of one gets another key.
    """
    files = [path]
    if path.is_dir():
        files = [file for file in files_under(path) if file.is_file() and not skip(file)]
    stats, budget, parts = {file: file.stat() for file in files}, _MOST_HASHED_BYTES, []
    for file in sorted(files, key=lambda file: stats[file].st_size):
        budget -= max(stats[file].st_size, 2**14)  # Opening a file costs as much as that.
        stamp = file_digest(file) if budget >= 0 else (stats[file].st_size, stats[file].st_mtime_ns)
        parts.append((file.relative_to(path).as_posix(), stamp))
    return content_key(parts)


def file_digest(path: Path) -> str:
    """A hash of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@dataclass(frozen=True)
class Identity:
    """What is known of a function.

    Attributes:
        key: A hash of its code and of the values that it refers to.
        is_complete: False if it refers to an object that cannot be hashed, such as a client of a
            server, or opens files. Its answers may then be kept only `Cache.until_finished`.
    """

    key: str
    is_complete: bool


def function_identity(function: object) -> Identity:
    """Identify a callable by its code, defaults, closure and the globals that it names.

    The user's own functions, classes and modules are followed, and a library's count by name. Call
    this before the function runs, which may change what it closes over.
    """
    walk = _Walk()
    try:
        key = content_key(walk.describe(function))
    except RecursionError:
        return Identity(content_key(type(function).__qualname__), is_complete=False)
    return Identity(key, walk.is_complete)


class _Walk:
    """Describes an object and all that it refers to, as JSON."""

    # Libraries whose functions depend on their arguments alone. Any other may reach outside.
    _PURE = frozenset(
        [
            "builtins",
            "collections",
            "dataclasses",
            "difflib",
            "enum",
            "functools",
            "hashlib",
            "itertools",
            "json",
            "math",
            "numpy",
            "operator",
            "re",
            "scipy",
            "statistics",
            "string",
            "textwrap",
            "torch",
            "typing",
            "unicodedata",
        ]
    )
    # Names, such as `open` and `np.genfromtxt`, by which even those reach files or other code.
    _READS = re.compile("open|load|read|from(file|txt|regex)|memmap|^(input|eval|exec|__import__)$")

    def __init__(self) -> None:
        self.is_complete = True
        self._seen: dict[int, tuple[int, object]] = {}  # Holding each keeps its id from reuse.

    def describe(self, value: Any) -> object:
        if isinstance(value, _SCALARS):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, tuple):
            return ["tuple", *map(self.describe, value)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(content_key(self.describe(item)) for item in value)]
        if id(value) in self._seen:
            return ["seen", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        return [type(value).__name__, *self._parts(value)]

    def _parts(self, value: Any) -> Iterator[object]:
        torch = sys.modules.get("torch")
        if isinstance(value, list):
            yield from map(self.describe, value)
        elif isinstance(value, Mapping):
            yield from map(self.describe, value.items())
        elif torch and isinstance(value, torch.Tensor) and _is_dense(value):
            yield tensor_digest([f"{value.dtype} {tuple(value.shape)}", value])
        elif type(value).__module__ == "numpy" and hasattr(type(value), "tobytes"):
            is_objects = value.dtype.hasobject
            yield str(value.dtype), value.shape
            yield self.describe(value.tolist()) if is_objects else _hash(value.tobytes())
        elif isinstance(value, types.CodeType):
            self.is_complete &= not any(map(self._READS.search, value.co_names))
            self.is_complete &= not _imports(value) - self._PURE
            yield _hash(value.co_code), value.co_names, self.describe(value.co_consts)
        elif isinstance(value, types.MethodType):
            yield self.describe((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            yield self.describe((value.func, value.args, value.keywords))
        elif isinstance(value, property):
            yield self.describe(value.fget)
        elif isinstance(value, types.ModuleType):
            yield from self._module(value)
        elif isinstance(value, types.FunctionType) and not _is_library(value.__code__.co_filename):
            yield from self._function(value)
        elif hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
            yield self.describe(value.__wrapped__)  # Under a library's decorator.
        elif isinstance(value, type) and _is_users(value):
            members = {
                name: member
                for name, member in vars(value).items()
                if name[:2] != "__"
                or isinstance(member, types.FunctionType | staticmethod | classmethod)
            }
            yield self.describe((value.__bases__, members))
        elif callable(value) and isinstance(getattr(value, "__name__", None), str):
            library = (getattr(value, "__module__", None) or "builtins").partition(".")[0]
            self.is_complete &= library.lstrip("_") in self._PURE
            self.is_complete &= not self._READS.search(value.__name__)
            owner = getattr(value, "__self__", None)  # As of `pattern.sub` or `table.get`.
            yield library, value.__name__, self.describe(owner), self.describe(_closure(value))
        else:
            yield from self._instance(value)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        yield self.describe((function.__code__, function.__defaults__, function.__kwdefaults__))
        yield self.describe((_closure(function), vars(function)))
        for name in sorted(_names(function.__code__) & function.__globals__.keys()):
            yield name, self.describe(function.__globals__[name])

    def _module(self, module: types.ModuleType) -> Iterator[object]:
        yield module.__name__
        if _is_library(getattr(module, "__file__", None)):
            self.is_complete &= module.__name__.partition(".")[0].lstrip("_") in self._PURE
        else:
            yield self.describe({k: v for k, v in vars(module).items() if k[:2] != "__"})

    def _instance(self, value: Any) -> Iterator[object]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.nn.Module):
            yield repr(value), self.describe((type(value), value.state_dict()))
            self.is_complete = False  # Its settings and hooks are not in its state.
        elif type(value).__module__ == "dataclasses":
            yield type(value).__name__  # A marker in a generated `__init__`.
        elif dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            yield self.describe((type(value), fields))
        elif _is_users(type(value)) and hasattr(value, "__dict__"):
            yield self.describe((type(value), vars(value)))
        else:
            self.is_complete = False
            yield str(value) if isinstance(value, PurePath) else None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_dense(tensor: Any) -> bool:
    return not (tensor.is_meta or tensor.is_quantized) and str(tensor.layout) == "torch.strided"


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(("<frozen", *_LIBRARY_FOLDERS))


def _is_users(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return cls.__module__ == "__main__" or not _is_library(getattr(module, "__file__", None))


def _closure(function: Any) -> list[object]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # A variable that is not assigned yet.
            values.append(None)
    return values


def _names(code: types.CodeType) -> set[str]:
    """The global and attribute names in a function, and in those that are defined inside it."""
    inner = (
        _names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)
    )
    return set(code.co_names).union(*inner)


def _imports(code: types.CodeType) -> set[str]:
    steps = dis.get_instructions(code)
    return {step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"}
