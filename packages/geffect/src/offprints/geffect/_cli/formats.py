"""The formats that the commands store."""

from pathlib import Path

from offprints.shared.io.formats import Format

_VERSIONS = ("offprints-geffect", "torch", "transformers")

PREVIEW = Format("geffect/preview", 3, _VERSIONS)
UNLEARN = Format("geffect/unlearn", 2, _VERSIONS)
EVALUATE = Format("geffect/evaluate", 2, _VERSIONS)
RELEARN = Format("geffect/relearn", 1, _VERSIONS)
DEMO = Format("geffect/demo", 1, _VERSIONS)

RUN_FILES, RUN_FOLDERS = ("unlearn.json", "curves.png", "layers.png"), ("model", "checkpoints")


def json_path(out: Path, kind: Format) -> Path:
    """Where a result of this kind is stored."""
    return out / f"{kind.name.removeprefix('geffect/')}.json"
