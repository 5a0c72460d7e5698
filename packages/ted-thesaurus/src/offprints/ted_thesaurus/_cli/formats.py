"""The formats of the commands' results, and what `find` stores for `verify`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format, parsing

from .._adapters.phrases import Pair
from .._method.embeddings import Embeddings
from .._method.failures import Failure

_DISTRIBUTIONS = ("offprints-ted-thesaurus",)
FIND = Format("ted-thesaurus/find", 2, _DISTRIBUTIONS)
BUILD = Format("ted-thesaurus/build", 2, _DISTRIBUTIONS)
VERIFY = Format("ted-thesaurus/verify", 2, _DISTRIBUTIONS)
LINT = Format("ted-thesaurus/lint", 2, _DISTRIBUTIONS)
DIFF = Format("ted-thesaurus/diff", 1, _DISTRIBUTIONS)
DEMO = Format("ted-thesaurus/demo", 2, _DISTRIBUTIONS)


@dataclass(frozen=True)
class Findings:
    """The result of `find`, and the embeddings that it is about."""

    source: Path
    embeddings: Embeddings
    labels: dict[Pair, int]
    failures: list[Failure]
    random_pairs: list[Pair]

    def stored(self, out: Path | None) -> dict[str, Any]:
        """The data of find.json. It names the embeddings by their path from `out`."""
        return {
            "embeddings": os.path.relpath(self.source.resolve(), (out or Path()).resolve()),
            "model": self.embeddings.model,
            "model_key": self.embeddings.model_key,
            "made_from": _made_from(self.embeddings),
            "failures": self.failures,
            "random_pairs": self.random_pairs,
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
            labels = {(row["asked"], row["observed"]): row["label"] for row in data["labels"]}
            failures, made_from = [Failure(**row) for row in data["failures"]], data["made_from"]
            random_pairs = [(str(a), str(b)) for a, b in data.get("random_pairs", ())]
        embeddings = Embeddings.load(source)
        advice = "Run `find` again, with --overwrite."
        if embeddings.model_key != model_key:
            raise InputError(f"{source} now holds another model's embeddings. {advice}")
        if _made_from(embeddings) != made_from:
            raise InputError(f"{source} has been built anew since. {advice}")
        return cls(source, embeddings, labels, failures, random_pairs)


def _made_from(embeddings: Embeddings) -> str:
    variables = list(filter(None, [embeddings.chat_template_kwargs]))  # Version 1 has none.
    if embeddings.encoder:  # The same key can stand for other weights behind a server.
        variables.append({"encoder": embeddings.encoder, "outputs": embeddings.outputs})
    return content_key(embeddings.recipe, embeddings.prompts, embeddings.phrases, *variables)
