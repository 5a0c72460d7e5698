"""Finished pieces of a long job, stored under a hash of what they were computed from."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .formats import Format, to_builtins


def content_key(*parts: object) -> str:
    """A name that changes whenever any of the parts does."""
    return hashlib.sha256(json.dumps(to_builtins(parts), sort_keys=True).encode()).hexdigest()[:32]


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
