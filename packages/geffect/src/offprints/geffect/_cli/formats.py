"""The formats that the commands store, and checks that they overwrite no file of the user's."""

from pathlib import Path

from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.io.run_dir import is_claimed

_VERSIONS = ("offprints-geffect", "torch", "transformers")

PREVIEW = Format("geffect/preview", 1, _VERSIONS)
UNLEARN = Format("geffect/unlearn", 1, _VERSIONS)
EVALUATE = Format("geffect/evaluate", 1, _VERSIONS)
DEMO = Format("geffect/demo", 1, _VERSIONS)

RUN_FILES, RUN_FOLDERS = ("unlearn.json", "curves.png", "layers.png"), ("model", "checkpoints")


def json_path(out: Path, kind: Format) -> Path:
    """Where a result of this kind is stored."""
    return out / f"{kind.name.removeprefix('geffect/')}.json"


def check_overwrite(out: Path | None, kind: Format, *others: str) -> None:
    """Refuse an `out` that has any of the files `others`, unless this command wrote them."""
    check_out(out)
    if out is None:
        return
    if json_path(out, kind).exists():
        kind.read(json_path(out, kind))
    else:
        _refuse_taken(out, others)


def check_overwrite_run(out: Path) -> None:
    """Refuse an `out` that has any of `unlearn`'s files, unless a run was begun there."""
    check_out(out)
    if not is_claimed(out):
        _refuse_taken(out, (*RUN_FILES, *RUN_FOLDERS))


def _refuse_taken(out: Path, names: tuple[str, ...]) -> None:
    if taken := [out / name for name in names if _holds_something(out / name)]:
        raise InputError(f"{taken[0]} would be overwritten. Move it, or choose another --out.")


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()
