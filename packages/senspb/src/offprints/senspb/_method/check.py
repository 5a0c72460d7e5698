"""`check` decides whether given features can flip a decision, and `export` writes the formula."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write

from .._adapters.load import Feature, load
from .._math.encoding import Encoding
from .._math.forest import Array
from .config import Solver
from .domain import Domain
from .result import Result, describe_question
from .validate import check_timeout, make_question
from .verifier import Verifier


def check(
    model: Any,
    features: Iterable[Feature],
    *,
    gap: float = 0.15,
    threshold: float = 0.5,
    allow_missing: bool = False,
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
        model: A fitted classifier, the path of a saved one, or what `load` made of either.
        features: Names, or indices from 0. The rows may differ in all of them at once.
        gap: $g$, in probability. At 0, any change of the decision counts.
        threshold: $t$, above which the second class is chosen.
        allow_missing: Whether any feature may also be NaN.
        timeout: Seconds after which the verdict is "unknown". Reading the model, and compiling
            the search on its first use, come before that.
        domain: Bounds, whole numbers and one-hot groups.
        rows: Real ones, as an array or a DataFrame. The pair is one of them with only the features
            changed if that is found to do, and otherwise stays close to one.
        classes: With more than two, the two between which the decision must flip. By default any.
        solver: Another solver, or the paper's encoding.
        seed: For the local search.
    """
    check_timeout(timeout)
    ensemble = load(model)
    question = make_question(ensemble._forest, gap, threshold, classes)
    options = {"allow_missing": allow_missing, "rows": rows, "solver": solver, "seed": seed}
    verifier = Verifier(ensemble, domain, **options)
    free = _free(verifier, features)
    verifier.compile()
    return verifier.check(free, question, timeout)


def export(
    model: Any,
    features: Iterable[Feature],
    path: str | os.PathLike[str],
    *,
    gap: float = 0.15,
    threshold: float = 0.5,
    allow_missing: bool = False,
    domain: Domain | None = None,
    classes: Sequence[Any] | None = None,
    solver: Solver | None = None,
) -> None:
    """Write the question as an OPB file. If another solver finds no solution, that is a proof.

    The arguments are `check`'s. With more than two classes, `classes` must name two.
    """
    ensemble = load(model)
    question = make_question(ensemble._forest, gap, threshold, classes)
    if len(question.pairs) > 1:
        raise InputError("A file holds the question for two classes. Name them in `classes`.")
    verifier = Verifier(ensemble, domain, allow_missing=allow_missing, solver=solver)
    free = _free(verifier, features)
    formula = Encoding(*verifier.encoding_arguments(free, question.goals()[0])).formula
    terms = describe_question(gap, question.binary_threshold, question.classes)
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
