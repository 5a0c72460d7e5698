"""`check` decides whether given features can flip a decision, and `export` writes the formula."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write

from .._adapters.load import Feature, load
from .._adapters.rows import as_rows
from .._math.encoding import Encoding
from .._math.forest import Array
from .config import Solver
from .domain import Domain
from .result import Result, describe_question, terms_of
from .validate import check_timeout, make_question
from .verifier import Verifier


def check(
    model: Any,
    features: Iterable[Feature],
    *,
    gap: float = 0.0,
    threshold: float = 0.5,
    difference: float | None = None,
    allow_missing: bool | None = None,
    timeout: float = 60,
    domain: Domain | None = None,
    rows: Any = None,
    classes: Sequence[Any] | None = None,
    solver: Solver | None = None,
    seed: int = 0,
) -> Result:
    r"""Find two rows that differ only in some features and get other decisions, or prove none do.

    $$ p(x_1) \ge t + g, \qquad p(x_2) \le t - g, \qquad x_1 = x_2 \text{ outside the features} $$

    Args:
        model: A fitted model or Pipeline, the path of a saved one, or what `load` made of either.
        features: Names, or indices from 0. The rows may differ in all of them at once.
        gap: $g$, in probability. At 0, any change of the decision counts.
        threshold: $t$, above which the second class is chosen.
        difference: For a regressor, in place of those two: the least change that counts.
        allow_missing: Whether all features may be NaN, or none. By default, those may that are NaN
            in the rows, or that the model shows to have been so in training.
        timeout: Seconds after which the verdict is "unknown". Reading the model, counting the
            rows, and compiling the search for a large model come before that.
        domain: Bounds, whole numbers and one-hot groups.
        rows: Real ones, as an array, a sparse matrix or a DataFrame. Those that flip are counted.
            The pair is one of them with only the features changed, or else stays close to one.
        classes: With more than two, the two between which the decision must flip. By default any.
        solver: Another solver, or the paper's encoding.
        seed: For the local search.
    """
    check_timeout(timeout)
    ensemble = load(model, rows=(rows := as_rows(rows)))
    question = make_question(ensemble._forest, gap, threshold, classes, difference)
    options = {"allow_missing": allow_missing, "rows": rows, "solver": solver, "seed": seed}
    verifier = Verifier(ensemble, domain, **options)
    return verifier.check(_free(verifier, features), question, timeout)


def export(
    model: Any,
    features: Iterable[Feature],
    path: str | os.PathLike[str],
    *,
    gap: float = 0.0,
    threshold: float = 0.5,
    difference: float | None = None,
    allow_missing: bool | None = None,
    domain: Domain | None = None,
    classes: Sequence[Any] | None = None,
    solver: Solver | None = None,
    rows: Any = None,
) -> None:
    """Write the question as an OPB file. If another solver finds no solution, that is a proof.

    The arguments are `check`'s. With more than two classes, `classes` must name two. The rows
    only shape the domain.
    """
    ensemble = load(model, rows=(rows := as_rows(rows)))
    question = make_question(ensemble._forest, gap, threshold, classes, difference)
    if len(question.pairs) > 1:
        raise InputError("A file holds the question for two classes. Name them in `classes`.")
    verifier = Verifier(ensemble, domain, allow_missing=allow_missing, rows=rows, solver=solver)
    free = _free(verifier, features)
    formula = Encoding(*verifier.encoding_arguments(free, question.goals()[0])).formula
    if ensemble._forest.zeros_in_doubt:
        verifier.domain += "; dense rows"
    terms = describe_question(*terms_of(question), question.difference)
    comments = [
        f"senspb/opb 1: the {verifier.solver.encoding} encoding of the {ensemble}",
        f"Unsatisfiable means insensitive to {', '.join(verifier.names(free))}, {terms}.",
        f"Domain: {verifier.domain}. Precision: {verifier.solver.precision}.",
    ]
    with (
        atomic_write(Path(path)) as draft,
        draft.open("w", encoding="ascii", errors="replace") as file,
    ):
        file.writelines(f"{line}\n" for line in formula.opb(comments))


def _free(verifier: Verifier, features: Iterable[Feature]) -> Array:
    if not (free := verifier.free(features)).any():
        raise InputError("`features` is empty. Name at least one.")
    return free
