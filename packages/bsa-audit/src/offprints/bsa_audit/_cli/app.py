"""The command `bsa-audit`. Libraries are imported inside the commands, so that --help is quick."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import (
    Device,
    IgnoreSize,
    Json,
    Seed,
    Switch,
    WeightDtype,
    Workers,
    up_to,
)
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError, require_extra
from offprints.shared.lm.options import LoadOptions

from .._method.limits import MOST_PAIRS, MOST_PER_BATCH
from .options import (
    TEST_FILES,
    AuditOptions,
    Bettor,
    ColumnOptions,
    Direction,
    ModelOptions,
    ScorerOptions,
    exit_code,
)

app = make_app(
    "bsa-audit", "Test for a change in a model's behaviour, in finished logs or as answers come in."
)

Scores = Annotated[Path, Parameter(allow_leading_hyphen=True)]
_AUDIT, _MODEL, _SCORER = AuditOptions(), ModelOptions(), ScorerOptions()


@app.command
@saves("compare.json", "compare.md", "changed.csv", "changes.png")
def compare(
    old: Path,
    new: Path,
    *,
    id: str | None = None,
    score: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    task: str | None = None,
    direction: Direction = "both",
    lower_is_better: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    alpha: float = 0.05,
    unpaired: Switch = False,
    missing: float | None = None,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Compare two finished evaluations. Exit code 1: the scores changed, 3: undecided.

    Logs of lm-evaluation-harness, Inspect and promptfoo need no options. A field may be nested, as
    in a.b.

    Args:
        old: The baseline's log or table, or a folder of lm-evaluation-harness or Inspect logs.
        new: The same for the other model.
        id: The field that names a case. Rows with the same id are averaged.
        score: A metric or field to compare. Repeat it for several. By default, a log's metrics.
        task: A field whose values are compared separately too, such as a subject.
        direction: Fail only if the scores went down, or only if they went up.
        lower_is_better: With --direction down, a metric that fails if it rises instead, such as
            toxicity. Repeat it for several.
        alpha: The chance of any false alarm, over all metrics and tasks.
        unpaired: The two models had different cases, drawn from one source.
        missing: The score of a row that has none, as after an error. Without it, that is refused.
        seed: The seed of the permutation test.
        out: A folder for the result, a Markdown summary, the changed cases and a figure.
    """
    from .._adapters.logs.log import Fields
    from .compare_command import compare_logs

    return compare_logs(
        old,
        new,
        Fields(id, score, task),
        direction=direction,
        lower_is_better=lower_is_better,
        alpha=alpha,
        paired=not unpaired,
        missing=missing,
        seed=seed,
        out=out,
        as_json=json,
    )


def _state_identity(options: Mapping[str, Any]) -> object:
    """Runs that go on from one state are one audit, whatever rows each of them brings."""
    if options["state"] is None:
        return None
    return options["state"].resolve(), options["columns.baseline"], options["columns.audited"]


@app.command
@saves(*TEST_FILES, continues=_state_identity)
def test(
    scores: Scores,
    *,
    columns: ColumnOptions,
    terms: AuditOptions = _AUDIT,
    shuffle: Annotated[bool | None, Parameter(negative_bool="no-", negative=None)] = None,
    state: Path | None = None,
    append: Switch = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Test pairs of scores, one pair for each prompt. Exit code 1: a shift, 3: undecided.

    Args:
        scores: A CSV, TSV, JSON, JSONL or Parquet file. With -, a pipe, up to the first shift.
        shuffle: Take the rows in a random order. That is the default for a file, unless --state or
            --monitor says that it is a log over time.
        state: A file in which the audit goes on from run to run.
        append: All rows are new to the state. Without it, the file begins with the state's.
        seed: The seed of the shuffle and the network.
        out: A folder for the result, its figure and a Markdown summary.
    """
    from .commands import test_scores
    from .report import report_test

    tests, place_of = test_scores(
        scores, columns, terms, state=state, append=append, shuffle=shuffle, seed=seed, out=out
    )
    report_test(tests, place_of, out, as_json=json)
    return exit_code(tests.values())


@app.command
@saves(
    "live.json",
    "live.md",
    "live-pairs.jsonl",
    "wealth.png",
    ignore=("max_pairs", "keep_going"),
    untrusted_cache=lambda _: "which version of each model answered, or which requests failed",
)
def live(
    prompts: Path,
    *,
    baseline: ModelOptions = _MODEL,
    audited: ModelOptions = _MODEL,
    scoring: ScorerOptions = _SCORER,
    terms: AuditOptions = _AUDIT,
    max_pairs: Annotated[int, up_to(MOST_PAIRS)] = 2000,
    batch_size: Annotated[int, up_to(MOST_PER_BATCH)] = 25,
    replace: Switch = False,
    keep_going: Switch = False,
    workers: Workers = None,
    device: Device = None,
    dtype: WeightDtype = None,
    trust_remote_code: Switch = False,
    ignore_size: IgnoreSize = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Ask two models until a shift shows. Exit code 1: there is one, 3: undecided.

    The audited model has the baseline's value for each option that is not given.

    Args:
        prompts: A table with the column prompt, or a .txt file with one on each line.
        max_pairs: The most prompts to ask.
        batch_size: Pairs to score at once, and prompts that a local model gets at once.
        replace: Draw prompts with replacement. The verdict is then about this file's prompts only.
        keep_going: Do not stop at a shift, as for calibration.
        trust_remote_code: Run the Python code that comes with the models.
        seed: For the prompts' order and local sampling.
        out: A folder for the result, the pairs, the figure and a Markdown summary. An
            interrupted run resumes in it.
    """
    from .live_command import audit_models
    from .report import report_live

    audit = terms.tests(["live"], seed)["live"]
    audited = audited.with_defaults_from(baseline)
    loading = LoadOptions(
        device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
    )
    pairs, chats = audit_models(
        audit,
        prompts,
        (baseline, audited),
        scoring,
        loading,
        max_pairs=max_pairs,
        replace=replace,
        workers=workers,
        out=out,
        seed=seed,
        batch_size=batch_size,
        stop=not keep_going,
    )
    settings = {"baseline": baseline, "audited": audited, "scoring": scoring, "seed": seed}
    report_live(audit, pairs, settings | {"chat_templates": chats}, out, as_json=json)
    return exit_code([audit])


@app.command
@saves("tolerance.json")
def calibrate(
    scores: Scores,
    *,
    columns: ColumnOptions,
    bettor: Bettor = "mixture",
    budget: Annotated[int | None, up_to(MOST_PAIRS)] = None,
    seed: Seed | None = None,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Find the ε that lets a variation pass. --audited names the variation that you accept.

    Args:
        scores: A file of scores as for `test`, with other pairs than the audit will have.
        bettor: The one that the audit will use. Their scales differ.
        budget: For the network: the pairs that the audit will have, 2,000 by default.
        seed: The seed of the network: 0 by default.
        out: A folder for tolerance.json.
    """
    from .._method.calibration import calibrate as calibrate_pairs
    from .inputs import ScoreColumns
    from .report import report_tolerance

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
@saves("demo.json", "wealth.png")
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Audit distilgpt2 against another seed, and against a hidden opening line.

    Args:
        seed: The seed of the prompts' order and the sampling.
        out: A folder for the result and its figure.
    """
    require_extra("transformers", package="bsa-audit", extra="hf")

    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
