"""Read a user's files of phrases and prompts."""

import re
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column

from .._adapters.phrases import normalize_phrase, phrase_key


def read_texts(path: Path, column: str) -> list[str]:
    """A .txt file's lines, or one column of a table."""
    texts = {}
    for record in read_column(path, column):
        where, text = record.where, record.fields[column]
        if isinstance(text, str) and re.fullmatch(r"```\w*", text):  # Pasted from a chat.
            continue
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{where}: the {column} is {text!r:.40}. Give a text.")
        if phrase_key(text) in texts:
            raise InputError(f"{where}: {text!r:.60} is there twice. Keep one.")
        texts[phrase_key(text)] = normalize_phrase(text) if column == "phrase" else text.strip()
    if not texts:
        raise InputError(f"{path}: there is no {column}. Give one a line.")
    return list(texts.values())


def read_prompts(path: Path | None, limit: int | None) -> list[str] | int:
    """The `prompts` that --prompts and --limit stand for."""
    return read_texts(path, "prompt")[:limit] if path else limit or 50
