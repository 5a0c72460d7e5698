"""An audit's folder: whose searches are in it, and where the next ones go."""

import glob
from contextlib import AbstractContextManager
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.run_dir import PiecewiseRun

from ._result import Result
from ._search import fingerprint
from ._subjects import Subject

AUDIT = Format("gsbak/audit", 1, ["offprints-gsbak", "torch"])
AUDIT_FILE = "audit.json"


def search_path(folder: Path, subject: Subject) -> Path:
    """Where an image's search is saved."""
    key = content_key(subject.name, fingerprint(subject.pixels), subject.labels)
    return folder / "searches" / f"{key}.safetensors"


def earlier_search(folder: Path | None, subject: Subject, budget: int) -> Result | None:
    """The saved search to go on from. One that is past the budget cannot be."""
    saved = _saved(folder, subject)
    return saved if saved and saved.queries <= budget else None


def claim(
    out: Path, key: str, subjects: list[Subject], budget: int, *, overwrite: bool
) -> tuple[AbstractContextManager[Path], int]:
    """The folder to work in, which is not touched until it is entered, and the queries left."""
    run = PiecewiseRun(out, key, AUDIT_FILE)
    if run.belongs_to_other_run():
        conflict = f"{out} holds results of another model or other options. Choose"
    elif max(spent := _spent(out, subjects, budget)) > budget:
        conflict = (
            f"--budget is {budget}, but {out} holds a search of {max(spent)} queries. Raise it, "
            "choose"
        )
    else:
        return run.in_place(), sum(budget - each for each in spent)
    if not overwrite:
        raise InputError(f"{conflict} another --out, or add --overwrite.")
    spent = _spent(run.staging_dir(), subjects, budget)
    left = sum(budget - each if each <= budget else budget for each in spent)
    return run.staged(_stale(out, subjects)), left


def _saved(folder: Path | None, subject: Subject) -> Result | None:
    path = search_path(folder, subject) if folder else None
    return Result.load(path) if path and path.exists() else None


def _spent(folder: Path | None, subjects: list[Subject], budget: int) -> list[int]:
    """Each image's queries so far. A search that has ended needs none of the budget's rest."""

    def of(saved: Result) -> int:
        is_open = saved.status in ("running", "budget")
        return saved.queries if is_open else max(saved.queries, budget)

    return [of(saved) if (saved := _saved(folder, subject)) else 0 for subject in subjects]


def _stale(out: Path, subjects: list[Subject]) -> list[str]:
    """Patterns of the searches, and of the pictures of this audit's images and the last one's."""
    names = {subject.name for subject in subjects}
    if (out / AUDIT_FILE).exists():
        names |= {image["name"] for image in AUDIT.read(out / AUDIT_FILE)["images"]}
    ours = {f"adversarial/{name}.png" for name in names}
    found = {path.relative_to(out).as_posix() for path in out.glob("adversarial/**/*.png")}
    return [*map(glob.escape, ours & found), f"searches/{'[0-9a-f]' * 32}.safetensors", "audit.png"]
