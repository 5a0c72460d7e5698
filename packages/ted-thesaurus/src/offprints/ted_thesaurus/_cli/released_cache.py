"""Tell whether a cache of release 0.1 holds an unfinished command's work, beside a build's."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from typing import Any

_MISSING = "the model's buffers, or which model a server ran"
# A build ends with its gradients, which alone are bytes. The other pieces are JSON.
_AFTER_THE_BUILD = """
    SELECT 1 FROM pieces WHERE typeof(value) = 'text' AND substr(value, 1, 1) = ?
    AND rowid > (SELECT coalesce(max(rowid), 0) FROM pieces WHERE typeof(value) = 'blob')
"""
OUTPUTS, REPLIES = "[", '"'  # How the JSON of each kind of piece begins.


def untrusted(options: Mapping[str, Any], pieces: str | None = None) -> str | None:
    """What `saves` takes as `untrusted_cache`. Beside finished embeddings, only `pieces` count."""
    out = options["out"]
    if not (out / "embeddings.safetensors").exists():
        return _MISSING
    if pieces is None or not (path := out / "cache.sqlite").exists():
        return None
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            return _MISSING if database.execute(_AFTER_THE_BUILD, [pieces]).fetchone() else None
    except sqlite3.Error:  # It is reported when the cache is read.
        return None
