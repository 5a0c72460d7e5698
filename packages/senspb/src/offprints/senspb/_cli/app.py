"""The command `senspb`. Numba is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveFloat

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Overwrite, Seed, up_to
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError, require_extra
from offprints.shared.progress import note

from .._method.config import MOST_WORKERS
from .options import QuestionOptions, Words

app = make_app("senspb", "Prove whether a tree ensemble's decision can hinge on given features.")

Features = Annotated[list[str], Parameter(consume_multiple=1)]
_EXIT_CODES = {"insensitive": 0, "sensitive": 1, "unknown": 3}


@app.command
@saves("check.json", "flipped.csv")
def check(
    model: Path,
    *,
    feature: Features,
    options: QuestionOptions = QuestionOptions(),
    timeout: PositiveFloat = 60,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Find a pair, or prove that there is none. Exit code 1: sensitive, 0: insensitive, 3: unknown.

    Args:
        model: A file of XGBoost, LightGBM, CatBoost, skops or ONNX.
        feature: Names, or indices from 0. The rows may differ in all of them at once.
        timeout: Seconds after which the verdict is unknown.
        seed: The seed of the local search.
        out: A folder for the result, and the list of the rows that flip.
    """
    from .._method.check import check as check_features
    from .inputs import read_inputs
    from .report import report_check

    ensemble, features, arguments = read_inputs(model, feature, options)
    result = check_features(ensemble, features, timeout=timeout, seed=seed, **arguments)
    report_check(ensemble, result, arguments["rows"], out, as_json=json)
    return _EXIT_CODES[result.verdict]


@app.command
@saves("audit.json", "audit.png", "flipped.csv")
def audit(
    model: Path,
    *,
    feature: Words = (),
    options: QuestionOptions = QuestionOptions(),
    timeout: PositiveFloat = 10,
    tolerance: PositiveFloat = 0.01,
    workers: Annotated[int | None, up_to(MOST_WORKERS)] = None,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Check each feature alone, and close in on its largest gap.

    Args:
        model: A file of XGBoost, LightGBM, CatBoost, skops or ONNX.
        feature: Check only these features.
        timeout: Seconds for each feature.
        tolerance: An interval this narrow is not narrowed further.
        workers: Features at once: one for each processor by default.
        seed: The seed of the local search.
        out: A folder for the result and its chart. The same command resumes in it.
    """
    from .commands import audit_resumably
    from .inputs import read_inputs
    from .report import report_audit

    ensemble, features, arguments = read_inputs(model, feature, options)
    found = audit_resumably(
        ensemble,
        model,
        features or None,
        arguments,
        timeout=timeout,
        tolerance=tolerance,
        workers=workers,
        seed=seed,
        out=out,
    )
    report_audit(ensemble, found, out, as_json=json)


@app.command
def export(
    model: Path,
    *,
    feature: Features,
    out: Path,
    options: QuestionOptions = QuestionOptions(),
    overwrite: Overwrite = False,
) -> None:
    """Write the question as an OPB file, so that another solver can confirm a proof.

    Args:
        model: A file of XGBoost, LightGBM, CatBoost, skops or ONNX.
        feature: Names, or indices from 0.
        out: The file, whose name ends in .opb.
    """
    from .._method.check import export as export_question
    from .commands import replacing_question
    from .inputs import read_inputs

    if out.suffix.lower() != ".opb":
        raise InputError(f"--out is {out}. Give a file whose name ends in .opb.")
    if options.no_shortcuts:
        raise InputError("Nothing is searched here. Leave out --no-shortcuts.")
    ensemble, features, arguments = read_inputs(model, feature, options)
    with replacing_question(out, overwrite=overwrite) as draft:
        export_question(ensemble, features, draft, **arguments)
    note(f"Wrote {out}. If it is unsatisfiable, the model is insensitive.")


@app.command
@saves("demo.json", "demo.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Audit a credit model on made-up applicants, beside trying each value on real rows.

    Args:
        out: A folder for the result and its chart.
        seed: The seed of the applicants and the search.
    """
    require_extra("sklearn", package="senspb", extra="demo")

    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
