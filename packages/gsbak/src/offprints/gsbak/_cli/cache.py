"""The searches that an audit saves in --out, and whether a new audit may resume from them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.run_dir import PiecewiseRun, is_claimed
from offprints.shared.torch_utils import tensor_digest

from .._method.result import Result
from .inputs import Sample
from .options import PICTURES

AUDIT = Format("gsbak/audit", 2, ["offprints-gsbak", "torch"])
AUDIT_FILE = "audit.json"
_STALE = (PICTURES, f"searches/{'[0-9a-f]' * 32}.safetensors", "audit.png")


def search_path(folder: Path, sample: Sample) -> Path:
    """Where an image's search is saved."""
    key = content_key(sample.name, tensor_digest([sample.pixels]), sample.labels)
    return folder / "searches" / f"{key}.safetensors"


def earlier_search(folder: Path | None, sample: Sample, budget: int) -> Result | None:
    """The saved search to resume, unless it has already spent more than the budget."""
    saved = _saved(folder, sample)
    return saved if saved and saved.queries <= budget else None


def choose_run_folder(
    out: Path,
    key: str,
    samples: list[Sample],
    budget: int,
    *,
    overwrite: bool,
    is_this_models: Callable[[Sample, Result], bool],
) -> tuple[AbstractContextManager[Path], int]:
    """The folder to work in, which is not touched until it is entered, and the queries left.

    The key covers the weights, but not all of a model's settings. So `is_this_models` is also asked
    about one saved search.
    """
    run = PiecewiseRun(out, key, AUDIT_FILE)
    searched = [sample for sample in samples if search_path(out, sample).exists()]
    is_demo = (out / "report.html").exists() and not is_claimed(out)
    if (
        is_demo
        or run.belongs_to_other_run()
        or not all(is_this_models(one, Result.load(search_path(out, one))) for one in searched[:1])
    ):
        conflict = f"{out} holds results of another model or other options. Choose"
    elif lost := sorted(_audited_names(out) - {sample.name for sample in searched}):
        conflict = f"{out} holds an audit of {lost[0]}, which is gone or has changed. Choose"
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
    return run.staged(_STALE), left


def _audited_names(out: Path) -> set[str]:
    path = out / AUDIT_FILE
    return {image["name"] for image in AUDIT.read(path)["images"]} if path.exists() else set()


def _saved(folder: Path | None, sample: Sample) -> Result | None:
    path = search_path(folder, sample) if folder else None
    return Result.load(path) if path and path.exists() else None


def _queries_spent(folder: Path | None, samples: list[Sample], budget: int) -> list[int]:
    """Each image's queries so far. A search that has ended counts as the whole budget."""

    def count(saved: Result) -> int:
        is_open = saved.status in ("running", "budget")
        return saved.queries if is_open else max(saved.queries, budget)

    return [count(saved) if (saved := _saved(folder, sample)) else 0 for sample in samples]
