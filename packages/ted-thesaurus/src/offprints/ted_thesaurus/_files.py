"""The commands' files: a user's phrases, prompts and judge, and what `find` leaves for `verify`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format, parsing
from offprints.shared.io.records import read_column

from ._embeddings import Embeddings
from ._failures import Failure
from ._names import Pair, fold, tidy

FIND, BUILD, VERIFY, LINT, DIFF, DEMO = (
    Format(f"ted-thesaurus/{name}", 1, ("offprints-ted-thesaurus",))
    for name in ("find", "build", "verify", "lint", "diff", "demo")
)


def read_texts(path: Path, column: str) -> list[str]:
    """A .txt file's lines, or one column of a table."""
    texts = {}
    for record in read_column(path, column):
        where, text = record.where, record.fields[column]
        if isinstance(text, str) and re.fullmatch(r"```\w*", text):  # Pasted from a chat.
            continue
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{where}: the {column} is {text!r:.40}. Give a text.")
        if fold(text) in texts:
            raise InputError(f"{where}: {text!r:.60} is there twice. Keep one.")
        texts[fold(text)] = tidy(text) if column == "phrase" else text.strip()
    if not texts:
        raise InputError(f"{path}: there is no {column}. Give one a line.")
    return list(texts.values())


def choose(path: Path | None, limit: int | None) -> list[str] | int:
    """The `prompts` that --prompts and --limit stand for."""
    return read_texts(path, "prompt")[:limit] if path else limit or 50


@dataclass(frozen=True)
class Findings:
    """The result of `find`, and the embeddings that it is about."""

    source: Path
    embeddings: Embeddings
    labels: dict[Pair, int]
    failures: list[Failure]

    def stored(self, out: Path | None) -> dict[str, Any]:
        """As `load` reads it from `out`. The two folders can be moved together."""
        return {
            "embeddings": os.path.relpath(self.source.resolve(), (out or Path()).resolve()),
            "model": self.embeddings.model,
            "model_key": self.embeddings.model_key,
            "made_from": _made_from(self.embeddings),
            "failures": self.failures,
            "labels": [
                {"asked": asked, "observed": observed, "label": label}
                for (asked, observed), label in self.labels.items()
            ],
        }

    @classmethod
    def load(cls, path: Path) -> "Findings":
        """Read find.json, or its folder."""
        path = path / "find.json" if path.is_dir() else path
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the --out of `ted-thesaurus find`.")
        data = FIND.read(path)
        with parsing(path, "Run `find` again."):
            source, model_key = path.parent / data["embeddings"], data["model_key"]
            labels = {(own["asked"], own["observed"]): own["label"] for own in data["labels"]}
            failures, made_from = [Failure(**own) for own in data["failures"]], data["made_from"]
        embeddings = Embeddings.load(source)
        if embeddings.model_key != model_key:
            raise InputError(f"{source} now holds another model's embeddings. Run `find` again.")
        if _made_from(embeddings) != made_from:
            raise InputError(f"{source} has been built anew since. Run `find` again.")
        return cls(source, embeddings, labels, failures)


def _made_from(embeddings: Embeddings) -> str:
    return content_key(embeddings.recipe, embeddings.prompts, embeddings.phrases)
