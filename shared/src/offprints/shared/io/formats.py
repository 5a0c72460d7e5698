"""Stored results: versioned JSON that is written whole or not at all."""

import dataclasses
import enum
import json
import math
import os
import platform
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from .atomic import atomic_write

# What taking apart a document of another shape than expected can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_SCALARS = {str, int, bool, type(None)}


def to_json(value: object) -> str:
    """Strict JSON. Dataclasses become objects; NaN and the infinities become null."""
    return json.dumps(to_builtins(value), indent=2, allow_nan=False)


def to_builtins(value: Any, *, keep_non_finite: bool = False) -> Any:
    """The value as the dictionaries, lists and scalars that JSON holds."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, float):
        return value if keep_non_finite or math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        return [
            item if type(item) in _SCALARS else to_builtins(item, keep_non_finite=keep_non_finite)
            for item in value
        ]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        items = to_builtins(list(value.values()), keep_non_finite=keep_non_finite)
        return dict(zip(map(str, value), items, strict=True))
    if isinstance(value, enum.Enum):
        return value.value
    return os.fspath(value) if isinstance(value, Path) else value


def format_of(path: Path) -> str | None:
    """The format that a JSON or safetensors file states, if it is one of our stored results."""
    if path.suffix not in (".json", ".safetensors"):
        return None
    try:
        with path.open("rb") as file:
            if path.suffix == ".json":
                document = json.load(file)
            else:  # The length of a JSON header, and then the header.
                length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
                document = json.loads(file.read(length))["__metadata__"]
        return str(document["format"]) if "version" in document else None
    except (OSError, *MALFORMED):
        return None


def check_version(path: Path, found: int, newest: int) -> None:
    """Refuse a file from a later release."""
    if found > newest:
        raise InputError(
            f"{path}: its format has version {found}, and this release reads up to {newest}. "
            "Upgrade the package."
        )


@contextmanager
def parsing(path: str | os.PathLike[str], advice: str = "Make it again.") -> Generator[None]:
    """Turn whatever is amiss in a stored result's data into one line."""
    try:
        yield
    except MALFORMED as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path}: it is damaged ({problem.rstrip('.'):.200}). {advice}") from error


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of stored result.

    Attributes:
        name: Such as "chipo-trl/sweep".
        version: Raised with any change that an older reader would misread.
        distributions: Those whose versions are recorded with each result.
        is_dated: False where the time of writing would reveal something, as of a private release.
    """

    name: str
    version: int
    distributions: Sequence[str] = ()
    is_dated: bool = True

    @property
    def header(self) -> bytes:
        """The first line of a file of JSON lines in this format."""
        return json.dumps({"format": self.name, "version": self.version}).encode()

    def check_header(self, path: Path, line: bytes) -> None:
        """Refuse a file of JSON lines whose first line is not a `header` that can be read."""
        try:
            header = json.loads(line)
            is_ours, version = header["format"] == self.name, int(header["version"])
        except MALFORMED:
            is_ours, version = False, 0
        if not is_ours:
            raise InputError(f"{path}: this is no {self.name} file. Move or delete it.")
        check_version(path, version, self.version)

    def document(self, data: object) -> dict[str, Any]:
        """The result with its format and provenance, as it is stored and as `--json` prints it."""
        created = datetime.now(UTC).isoformat(timespec="seconds")
        provenance = {
            **({"created": created} if self.is_dated else {}),
            "python": platform.python_version(),
            **{name: installed_version(name) for name in self.distributions},
        }
        return {
            "format": self.name,
            "version": self.version,
            "provenance": provenance,
            "data": data,
        }

    def write(self, path: Path, data: object) -> None:
        """Store a result. If that fails, what was at `path` stays whole."""
        with atomic_write(path) as draft:
            draft.write_text(f"{to_json(self.document(data))}\n", encoding="utf-8")

    def read(self, path: Path) -> Any:
        """The data of a stored result of this kind."""
        try:
            document = json.loads(path.read_bytes())
            name, version, data = document["format"], int(document["version"]), document["data"]
        except MALFORMED as error:
            raise InputError(f"{path}: this is no {self.name} file. Move or delete it.") from error
        if name != self.name:
            raise InputError(f"{path}: this is a {name} file, not {self.name}. Use another path.")
        check_version(path, version, self.version)
        return data
