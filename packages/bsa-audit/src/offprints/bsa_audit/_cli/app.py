"""The command `bsa-audit`. Numba is imported inside the commands, so that --help is quick."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, Switch
from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError, require_extra
from offprints.shared.progress import note

from .options import AuditOptions, Bettor, ColumnOptions, ModelOptions, ScorerOptions

app = make_app(
    "bsa-audit", "Test for a change in a model's behaviour, and stop as soon as it shows."
)

Scores = Annotated[Path, Parameter(allow_leading_hyphen=True)]
_AUDIT, _MODEL, _SCORER = AuditOptions(), ModelOptions(), ScorerOptions()


@app.command
def test(
    scores: Scores,
    *,
    columns: ColumnOptions,
    terms: AuditOptions = _AUDIT,
    shuffle: Switch = False,
    state: Path | None = None,
    append: Switch = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Test pairs of scores, one pair for each prompt. Exit code 1: there is a shift.

    Args:
        scores: A CSV, TSV, JSON, JSONL or Parquet file. With -, a pipe, up to the first shift.
        shuffle: For rows that are sorted, as by topic.
        state: A file in which the audit goes on from run to run.
        append: All rows are new to the state. Without it, the file begins with the state's.
        seed: For the shuffle and the network.
        out: A folder for the result and its figure.
    """
    from .commands import test_scores
    from .report import report_test

    check_out(out)
    tests, place_of = test_scores(
        scores, columns, terms, state=state, append=append, shuffle=shuffle, seed=seed
    )
    report_test(tests, place_of, out, as_json=json)
    return _exit_code(tests.values(), terms)


@app.command
def live(
    prompts: Path,
    *,
    baseline: ModelOptions = _MODEL,
    audited: ModelOptions = _MODEL,
    scoring: ScorerOptions = _SCORER,
    terms: AuditOptions = _AUDIT,
    max_pairs: PositiveInt = 2000,
    batch_size: PositiveInt = 25,
    replace: Switch = False,
    keep_going: Switch = False,
    trust_remote_code: Switch = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Ask two models until a shift shows. Exit code 1: there is one.

    The audited model has the baseline's value for each option that is not given.

    Args:
        prompts: A table with the column prompt, or a .txt file with one on each line.
        max_pairs: The most prompts to ask.
        batch_size: Prompts to ask at once.
        replace: Draw prompts with replacement. The verdict is then about this file's prompts only.
        keep_going: Do not stop at a shift, as for calibration.
        trust_remote_code: Run the Python code that comes with the models.
        seed: For the prompts' order and local sampling.
        out: A folder for the result, the pairs and the figure. The same command resumes in it.
    """
    from .commands import audit_models
    from .report import check_pairs_file, report_live

    check_out(out)
    check_pairs_file(out, prompts)
    audit = terms.tests(["live"], seed)["live"]
    audited = audited.with_defaults_from(baseline)
    pairs = audit_models(
        audit,
        prompts,
        (baseline, audited),
        scoring,
        max_pairs=max_pairs,
        replace=replace,
        trust_remote_code=trust_remote_code,
        out=out,
        seed=seed,
        batch_size=batch_size,
        stop=not keep_going,
    )
    settings = {"baseline": baseline, "audited": audited, "scoring": scoring, "seed": seed}
    report_live(audit, pairs, settings, out, as_json=json)
    return _exit_code([audit], terms)


@app.command
def calibrate(
    scores: Scores,
    *,
    columns: ColumnOptions,
    bettor: Bettor = "mixture",
    budget: PositiveInt | None = None,
    seed: Seed | None = None,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Find the ε that lets a variation pass. --audited names the variation that you accept.

    Args:
        scores: A file of scores as for `test`, with other pairs than the audit will have.
        bettor: The one that the audit will use. Their scales differ.
        budget: For the network: the pairs that the audit will have, 2,000 by default.
        seed: For the network: 0 by default.
        out: A folder for tolerance.json.
    """
    from .._method.calibration import calibrate as calibrate_pairs
    from .inputs import ScoreColumns
    from .report import report_tolerance

    check_out(out)
    if bettor == "mixture" and (budget, seed) != (None, None):
        raise InputError("--budget and --seed are for --bettor network. Leave them out.")
    if len((layout := ScoreColumns(columns)).behaviours) > 1:
        raise InputError("A tolerance is for one behaviour. Give one pair of columns, or --joint.")
    (pairs,), _ = layout.read_all(scores)
    tolerance = calibrate_pairs(
        pairs[:, 0], pairs[:, 1], bettor=bettor, budget=budget or 2000, seed=seed or 0
    )
    report_tolerance(tolerance, out, as_json=json)


@app.command
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Audit distilgpt2 against another seed, and against a hidden opening line.

    Args:
        seed: For the prompts' order and the sampling.
        out: A folder for the result and its figure.
    """
    check_out(out)
    require_extra("transformers", package="bsa-audit", extra="hf")

    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def _exit_code(tests: Collection[Any], terms: AuditOptions) -> int:
    if any(test.rejected for test in tests):
        return 1
    if terms.bettor == "network" and all(test.pairs < 200 for test in tests):
        note("Undecided: the network's first trained bet is on the pairs 101 to 200.")
        return 3
    return 0


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
