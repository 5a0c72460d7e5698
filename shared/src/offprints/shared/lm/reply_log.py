"""Every request to a server and its raw response, so that a result can be traced to its source."""

import json
import threading
from datetime import UTC, datetime
from pathlib import Path

from ..io.atomic import naming_failures
from ..io.formats import Format

REPLIES = Format("offprints/replies", 1)
_SHORTEST_KEY = 8
_LOCK = threading.Lock()  # Several clients may share a file.


def log_file_in(out: Path | None) -> Path | None:
    """Where a command with this `--out` keeps its raw replies."""
    return out and out / "replies.jsonl"


class ReplyLog:
    """A file of JSON lines that is only added to. The first line states its format.

    The key `hide` is never written. One of a few letters is a stand-in, and is found in any text.
    """

    def __init__(self, path: Path, *, hide: str = "") -> None:
        self._path, self._key = path, hide.encode() if len(hide) >= _SHORTEST_KEY else b""
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                REPLIES.check_header(path, file.readline(1000))

    def add(self, url: str, request: object, status: int, response: object) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"time": time, "url": url, "request": request, "status": status}
        line = json.dumps(entry | {"response": response}).encode()
        line = line.replace(self._key, b"<key>") if self._key else line
        with _LOCK, naming_failures(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                # The line feed comes first, so that it also ends an entry that a kill cut short.
                file.write((b"" if file.tell() else REPLIES.header) + b"\n" + line)
