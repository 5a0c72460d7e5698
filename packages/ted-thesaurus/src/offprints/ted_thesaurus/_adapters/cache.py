"""A cache of outputs, gradients and replies, keyed by what they were computed from.

There are too many for a JSON file each, so they share one SQLite file.
"""

import json
import sqlite3
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import check_version

VERSION = 1

OnProgress = Callable[[int, int], None]  # Takes the work done, and its total.


class Store:
    """Bytes or JSON values under keys: in `folder/cache.sqlite`, or else only in memory."""

    def __init__(self, folder: Path | str | None) -> None:
        self._path = None if folder is None else Path(folder) / "cache.sqlite"
        self._memory: dict[str, Any] = {}
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._open() as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                check_version(self._path, version, VERSION)
                database.execute("CREATE TABLE IF NOT EXISTS pieces (key TEXT PRIMARY KEY, value)")
                database.execute(f"PRAGMA user_version = {VERSION}")

    def fill(
        self,
        scope: object,
        items: Sequence[Any],
        compute: Callable[[list[Any]], Iterable[Mapping[int, Any]]],
        on_progress: OnProgress | None = None,
    ) -> list[Any]:
        """The value of each item, computing only those that are new, and each of them once.

        Args:
            scope: All that a value depends on besides its item.
            items: Anything that is JSON.
            compute: Given the new items, it yields their values a batch at a time, each under its
                index among the new items. Each batch is saved as it comes.
            on_progress: Called with how many of the new items are done, and their number.
        """
        prefix = content_key(scope)
        keys = [content_key(prefix, item) for item in items]
        known = self._get(keys)
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        new_keys, done = list(new), 0
        for values in compute(list(new.values())) if new else ():
            batch = {new_keys[index]: value for index, value in values.items()}
            self._put(batch)
            known |= batch
            done += len(batch)
            if on_progress:
                on_progress(done, len(new))
        return [known[key] for key in keys]

    def _get(self, keys: Sequence[str]) -> dict[str, Any]:
        if self._path is None:
            return {key: self._memory[key] for key in keys if key in self._memory}
        with self._open() as database:
            query = "SELECT key, value FROM pieces WHERE key = ?"
            rows = [row for key in keys for row in database.execute(query, (key,))]
        return {
            key: value if isinstance(value, bytes) else json.loads(value) for key, value in rows
        }

    def _put(self, values: dict[str, Any]) -> None:
        if self._path is None:
            self._memory |= values
            return
        rows = [
            (key, value if isinstance(value, bytes) else json.dumps(value))
            for key, value in values.items()
        ]
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO pieces VALUES (?, ?)", rows)

    @contextmanager
    def _open(self) -> Generator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(str(self._path), timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise InputError(
                f"{self._path}: the cache cannot be used ({first_line(error)}). Move it, or choose "
                "another folder."
            ) from error


def batches(items: Sequence[Any], size: int) -> list[list[Any]]:
    """The items in order, `size` at a time."""
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
