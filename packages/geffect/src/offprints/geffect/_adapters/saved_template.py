"""How an unlearned model's questions were put, kept beside its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared.io.formats import Format, parsing

FILE = "question_template.json"
_FORMAT = Format("geffect/template", 1, is_dated=False)


def save_template(folder: Path, about: Mapping[str, Any]) -> None:
    """Store the result of `Encoder.about` in a model's folder."""
    _FORMAT.write(folder / FILE, about)


def saved_template(folder: Path) -> dict[str, Any] | None:
    """What `save_template` stored there, if anything."""
    if not (path := folder / FILE).is_file():
        return None
    data = _FORMAT.read(path)
    with parsing(path, "Delete it, and give --template."):
        system, variables = data["system"], data["chat_template_kwargs"]
        return {
            "template": str(data["template"]),
            "system": None if system is None else str(system),
            "chat_template_kwargs": variables and dict(variables),
        }
