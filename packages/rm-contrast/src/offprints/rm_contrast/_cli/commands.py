"""The work behind `explain`: choose attributes, check the size, run, and minimise examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.progress import note, stages

from .._method.attributes import Attribute
from .._method.bank import Bank
from .._method.explain import explain
from .._method.minimize import minimize
from .._method.result import Explanation
from .._method.rewrite import Rewrite
from .._method.validity import too_many_unanswered
from .inputs import read_attributes

_MOST_REWRITES = 10_000


def choose_attributes(
    bank: Bank, names: str | None, file: Path | None, skip: str | None
) -> Sequence[Attribute]:
    """The attributes that the flags name, or else the rewriter's, without those to skip."""
    wanted = [*_split(names), *(read_attributes(file) if file else ())]
    found = bank._resolve(wanted if wanted or names is not None else None)
    known = [attribute.name for attribute in found]
    if unknown := [name for name in _split(skip) if name not in known]:
        raise InputError(f"--skip names {unknown[0]!r}, but the attributes are {', '.join(known)}.")
    return [attribute for attribute in found if attribute.name not in _split(skip)]


def check_size(rewrites: int, bank: Bank, path: Path | None) -> None:
    """Refuse a very long job for a language model, and say if its work will not be saved."""
    if rewrites - len(bank) > _MOST_REWRITES:
        raise InputError(
            f"This needs about {rewrites - len(bank):,} replies from the rewriter. Use --limit or "
            "fewer attributes, or add --ignore-size."
        )
    if path is None:
        note("The rewrites will not be saved. Give --out or --bank to keep them.")


def check_same_rewrites(result: Explanation, out: Path) -> None:
    """Refuse to replace a result that came from other rewrites, as from another bank."""
    if not (out / "explain.json").exists():
        return
    earlier = [rewrite for rewrite in Explanation.load(out).rewrites if rewrite.valid]
    texts = {(x.preference.index, x.side, x.attribute): x.text for x in result.rewrites}
    if any(texts.get((x.preference.index, x.side, x.attribute)) != x.text for x in earlier):
        raise InputError(
            f"{out} holds a result from other rewrites. Choose another --out, or add --overwrite."
        )


def check_answered(result: Explanation) -> None:
    """Fail a job in which the chat model gave too few answers."""
    if reason := too_many_unanswered([rewrite.status for rewrite in result.rewrites]):
        raise InputError(
            f"{reason} Raise --max-new-tokens or the server's context size, or add --no-thinking."
        )


def minimal_examples(reward: Any, result: Explanation, count: int) -> list[Rewrite]:
    """Minimal counterfactuals, for the sides and attributes with the highest flip rates.

    Each starts from the counterfactual that overturned the widest margin.
    """
    found = sorted(result.counterfactuals, key=lambda rewrite: rewrite.preference.margin)
    widest = {(rewrite.side, rewrite.attribute): rewrite for rewrite in found}
    order = sorted(widest, key=lambda cell: -result.flip_rates[cell[0]][cell[1]])
    smaller = []
    for cell in order[:count]:
        try:
            smaller.append(minimize(reward, widest[cell]))
        except InputError as error:  # A noisy reward must not cost the whole result.
            note(f"warning: no minimal counterfactual for {cell[1]}. {error}")
    return smaller


def _split(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def explain_with_progress(
    reward: Any, comparisons: Sequence[Any], *, is_resumable: bool, **options: Any
) -> Explanation:
    """Call `explain` with a progress bar. If it is stopped, say whether its rewrites are saved."""
    advice = "Finished rewrites are saved: the same command goes on." if is_resumable else ""
    try:
        with stages() as on_progress:
            return explain(reward, comparisons, on_progress=on_progress, **options)
    except ConnectionError as error:
        raise InputError(f"{error}. {advice}") from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt(advice) from None
