"""Stored results: versioned JSON that is written whole or not at all, and a cache made of it."""

import dataclasses
import enum
import hashlib
import json
import math
import os
import platform
import uuid
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from .errors import InputError, first_line

# What taking apart a document of another shape than expected can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def to_json(value: object) -> str:
    """Strict JSON. Dataclasses become objects; NaN and the infinities become null."""
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, Path) else value


def content_key(*parts: object) -> str:
    """A name that changes whenever any of the parts does."""
    return hashlib.sha256(json.dumps(_plain(parts), sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def replacing(path: Path) -> Generator[Path]:
    """Give a path to write to, which takes the place of `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
    """

    name: str
    version: int
    distributions: Sequence[str] = ()

    def document(self, data: object) -> dict[str, Any]:
        """The result with its format and provenance, as it is stored and as `--json` prints it."""
        provenance = {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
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
        with replacing(path) as draft:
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


class Cache:
    """Finished pieces of a long job, one file each, found again by what they were computed from."""

    _FORMAT = Format("offprints/cache", 1)

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: object) -> Any:
        """What was stored under `key`, or None."""
        path = self._path(key)
        return self._FORMAT.read(path) if path.exists() else None

    def put(self, key: object, value: object) -> None:
        """Store `value`. Both it and the key are anything that `to_json` takes."""
        self._FORMAT.write(self._path(key), value)

    def _path(self, key: object) -> Path:
        return self._folder / f"{content_key(key)}.json"
