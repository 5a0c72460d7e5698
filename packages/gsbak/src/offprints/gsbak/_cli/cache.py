"""The searches that an audit saves in --out, and whether a new audit may resume from them."""

import glob
from contextlib import AbstractContextManager
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.run_dir import PiecewiseRun
from offprints.shared.torch_utils import tensor_digest

from .._method.result import Result
from .inputs import Sample

AUDIT = Format("gsbak/audit", 1, ["offprints-gsbak", "torch"])
AUDIT_FILE = "audit.json"


def search_path(folder: Path, sample: Sample) -> Path:
    """Where an image's search is saved."""
    key = content_key(sample.name, tensor_digest([sample.pixels]), sample.labels)
    return folder / "searches" / f"{key}.safetensors"


def earlier_search(folder: Path | None, sample: Sample, budget: int) -> Result | None:
    """The saved search to resume, unless it has already spent more than the budget."""
    saved = _saved(folder, sample)
    return saved if saved and saved.queries <= budget else None


def choose_run_folder(
    out: Path, key: str, samples: list[Sample], budget: int, *, overwrite: bool
) -> tuple[AbstractContextManager[Path], int]:
    """The folder to work in, which is not touched until it is entered, and the queries left."""
    run = PiecewiseRun(out, key, AUDIT_FILE)
    if run.belongs_to_other_run():
        conflict = f"{out} holds results of another model or other options. Choose"
    elif max(spent := _queries_spent(out, samples, budget)) > budget:
        conflict = (
            f"--budget is {budget}, but {out} holds a search of {max(spent)} queries. Raise it, "
            "choose"
        )
    else:
        return run.in_place(), sum(budget - queries for queries in spent)
    if not overwrite:
        raise InputError(f"{conflict} another --out, or add --overwrite.")
    spent = _queries_spent(run.staging_dir(), samples, budget)
    left = sum(budget - queries if queries <= budget else budget for queries in spent)
    return run.staged(_stale_patterns(out, samples)), left


def _saved(folder: Path | None, sample: Sample) -> Result | None:
    path = search_path(folder, sample) if folder else None
    return Result.load(path) if path and path.exists() else None


def _queries_spent(folder: Path | None, samples: list[Sample], budget: int) -> list[int]:
    """Each image's queries so far. A search that has ended counts as the whole budget."""

    def count(saved: Result) -> int:
        is_open = saved.status in ("running", "budget")
        return saved.queries if is_open else max(saved.queries, budget)

    return [count(saved) if (saved := _saved(folder, sample)) else 0 for sample in samples]


def _stale_patterns(out: Path, samples: list[Sample]) -> list[str]:
    """Glob patterns of what --overwrite deletes: searches, the figure and our own pictures."""
    names = {sample.name for sample in samples}
    if (out / AUDIT_FILE).exists():
        names |= {image["name"] for image in AUDIT.read(out / AUDIT_FILE)["images"]}
    ours = {f"adversarial/{name}.png" for name in names}
    found = {path.relative_to(out).as_posix() for path in out.glob("adversarial/**/*.png")}
    return [*map(glob.escape, ours & found), f"searches/{'[0-9a-f]' * 32}.safetensors", "audit.png"]
