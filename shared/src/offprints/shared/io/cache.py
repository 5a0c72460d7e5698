"""Finished pieces of a long job, stored under a hash of what they were computed from."""

import base64
import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from .atomic import naming_failures
from .formats import MALFORMED, Format, to_builtins

CACHE = Format("offprints/cache", 2)
_DIGEST = slice(2, 34)  # Where a line has it: ["DIGEST", value]
_SORTED = json.JSONEncoder(sort_keys=True)


def content_key(*parts: object) -> str:
    """A name that changes whenever any of the parts does."""
    return hashlib.sha256(_SORTED.encode(to_builtins(parts)).encode()).hexdigest()[:32]


class Cache:
    """Values that are found again by all that they were computed from.

    Each is appended to `cache.jsonl` at once, so a kill loses none. Threads may share a cache. Put
    in only what succeeded: a stored failure would never be tried again.

    Args:
        folder: Where it is kept. It is made by the first `put`. With None, values stay in memory.
    """

    def __init__(self, folder: Path | str | None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._log = _Log(self._folder and self._folder / "cache.jsonl")
        self._version_1 = None if folder is None else _Version1(Path(folder))

    def get(self, key: object) -> Any:
        """What was stored under `key`, or None."""
        return self._get(content_key(key))

    def put(self, key: object, value: object) -> None:
        """Store bytes, or anything that `to_json` takes. NaN and the infinities are kept."""
        self._log.append(content_key(key), value)

    def fill(
        self,
        scope: object,
        items: Sequence[Any],
        compute: Callable[[list[Any]], Iterable[Mapping[int, Any]]],
        on_progress: Callable[[int, int], None] | None = None,
        *,
        keep: Callable[[Any], bool] = lambda value: value is not None,
    ) -> list[Any]:
        """The value of each item, computing only those that are new, and each of them once.

        Args:
            scope: All that a value depends on besides its item.
            items: Anything that `to_json` takes.
            compute: Given the new items, it yields their values a batch at a time, each under its
                index among the new items. Each batch is saved as it comes.
            on_progress: Called with how many of the new items are done, and their number.
            keep: Whether a value is a success. Others are returned, but not stored.
        """
        prefix = content_key(scope)
        digests = [content_key(prefix, item) for item in items]
        values = {digest: self._get(digest) for digest in digests}
        pairs = zip(digests, items, strict=True)
        new = {digest: item for digest, item in pairs if values[digest] is None}
        new_digests, done = list(new), 0
        for batch in compute(list(new.values())) if new else ():
            for index, value in batch.items():
                values[new_digests[index]] = value
                if keep(value):
                    self._log.append(new_digests[index], value)
            done += len(batch)
            if on_progress:
                on_progress(done, len(new))
        return [values[digest] for digest in digests]

    @contextmanager
    def until_finished(self, run: object, *, is_audited: bool = True) -> Generator["Cache"]:
        """Give a cache that lasts only until the block ends without an error.

        It is for the answers of a server or a user's function, which can change while every key
        stays the same. An interrupted run resumes from them, and a finished one asks again.

        Args:
            run: Tells this run from others that are unfinished in the same folder.
            is_audited: A verdict is about whoever answers. Then only a signal or a lost connection
                counts as an interruption. After any other error this attempt's answers are dropped,
                or a run that failed at its very end would pass later without one request.
        """
        cache = Cache(None)
        path = self._folder and self._folder / f"unfinished-{content_key(run)}.jsonl"
        cache._log = _Log(path)
        before = path.stat().st_size if path and path.exists() else 0
        try:
            yield cache
        except (Exception, SystemExit) as error:
            if path and path.exists() and is_audited and not isinstance(error, ConnectionError):
                os.truncate(path, before) if before else path.unlink()
            raise
        if path:
            path.unlink(missing_ok=True)

    def _get(self, digest: str) -> Any:
        value = self._log.find(digest)
        return self._version_1.find(digest) if value is None and self._version_1 else value


def has_version_1_cache(folder: Path) -> bool:
    """Whether a folder holds a cache that release 0.1 wrote."""
    return bool(_Version1(folder))


class _Log:
    """A file of one entry a line, of which only the offsets are held in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._lines: dict[str, bytes] = {}  # Without a file.
        self._offsets: dict[str, int] = {}
        self._indexed = 0  # How many of the file's bytes are in `_offsets`.

    def find(self, digest: str) -> Any:
        with self._lock:
            line = self._read(self._path, digest) if self._path else self._lines.get(digest, b"")
        if not line:
            return None
        try:
            stored, value, *encoded = json.loads(line)
            value = base64.b64decode(encoded[0]) if encoded else value
        except MALFORMED:  # A kill or a full disk cut it short.
            return None
        return value if stored == digest else None

    def append(self, digest: str, value: object) -> None:
        if isinstance(value, bytes):
            line = json.dumps([digest, None, base64.b64encode(value).decode()]).encode()
        else:
            line = json.dumps([digest, to_builtins(value, keep_non_finite=True)]).encode()
        with self._lock:
            if self._path is None:
                self._lines[digest] = line
                return
            if not self._indexed:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._index(self._path)
            # The line feed comes first, so that it also ends an entry that was cut short.
            with naming_failures(self._path), self._path.open("ab") as file:
                file.write((b"\n" if file.tell() else CACHE.header + b"\n") + line)

    def _read(self, path: Path, digest: str) -> bytes:
        self._index(path)
        if digest not in self._offsets:
            return b""
        with path.open("rb") as file:
            file.seek(self._offsets[digest])
            return file.readline()

    def _index(self, path: Path) -> None:
        """Take note of the entries that were added since the last call, by anyone."""
        size = path.stat().st_size if path.exists() else 0
        if size < self._indexed:
            self._offsets, self._indexed = {}, 0
        if size == self._indexed:
            return
        with path.open("rb") as file:
            file.seek(self._indexed)
            if not self._indexed:
                CACHE.check_header(path, file.readline(1000))
            offset = file.tell()
            for line in file:
                self._offsets[line[_DIGEST].decode(errors="replace")] = offset
                offset += len(line)
        self._indexed = offset


class _Version1:
    """Reads version 1: a JSON file for each value, or ted-thesaurus's one SQLite file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._database = folder, folder / "cache.sqlite"
        self._has_files = any(folder.glob("[0-9a-f]" * 32 + ".json"))
        self._has_database = self._database.exists()

    def __bool__(self) -> bool:
        return self._has_files or self._has_database

    def find(self, digest: str) -> Any:
        if (path := self._folder / f"{digest}.json").exists():
            return CACHE.read(path)
        if not self._has_database:
            return None
        try:
            address = f"{self._database.absolute().as_uri()}?mode=ro"
            with closing(sqlite3.connect(address, uri=True)) as database:
                rows = database.execute("SELECT value FROM pieces WHERE key = ?", [digest])
                (value,) = rows.fetchone() or ["null"]
            return value if isinstance(value, bytes) else json.loads(value)
        except (sqlite3.Error, *MALFORMED) as error:
            raise InputError(
                f"{self._database}: it cannot be read ({first_line(error)}). Move or delete it."
            ) from error
