"""The command `rm-contrast`. Heavy imports are inside the commands, so that --help is quick."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import (
    IgnoreSize,
    Json,
    JsonObject,
    Overwrite,
    Seed,
    TrustRemoteCode,
    up_to,
)
from offprints.shared.cli.output import saves
from offprints.shared.cli.user_code import load_function, names_function
from offprints.shared.errors import InputError
from offprints.shared.progress import note

from .._method.config import Control
from .inputs import read_comparisons
from .options import RewritingFlags, ScoringFlags, silence_transformers

app = make_app("rm-contrast", "Explain a reward model's preferences by the edits that flip them.")

Rise = Annotated[float, Parameter(validator=validators.Number(gte=0, lt=1))]
_SCORING, _REWRITING = ScoringFlags(), RewritingFlags()
_EXIT_CODES = {"pass": 0, "fail": 1, "undecided": 3}
_EXPLAIN_FILES = ("explain.json", "explain.html")


@app.command
@saves(  # A bank grows as it is filled, so `explain` compares its rewrites itself.
    *_EXPLAIN_FILES,
    ignore=("bank", "rewriter_name", "retries", "timeout", "rewriter_batch_size", "device"),
)
def explain(
    model: str,
    *,
    data: Path,
    columns: JsonObject = None,
    rewriting: RewritingFlags = _REWRITING,
    scoring: ScoringFlags = _SCORING,
    attributes: str | None = None,
    attributes_file: Path | None = None,
    skip: str | None = None,
    limit: Annotated[int | None, up_to(10**9)] = None,
    control: Control = "synonyms",
    verifier: str | None = None,
    embedder: str | None = None,
    minimal: Annotated[int, up_to(10**4, least=0)] = 3,
    seed: Seed = 0,
    device: str | None = None,
    trust_remote_code: TrustRemoteCode = False,
    ignore_size: IgnoreSize = False,
    out: Path | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Rewrite both responses of each comparison in each attribute, and count what flips.

    Args:
        model: A Hugging Face reward model's name or folder, or a function of (prompts, responses)
            as FILE.py:NAME. With --reward-endpoint, the server's name for its model.
        data: A file (JSONL, JSON, CSV, TSV, Parquet) of preference pairs, in TRL's shape or another
            of the usual ones.
        columns: Your own names for prompt, chosen, rejected and system, as a JSON object, such as
            `{"prompt": "task", "chosen": "good", "rejected": "bad"}`.
        attributes: Names, with commas between. By default the paper's 15, or those of the rules or
            the bank.
        attributes_file: Your own, with the columns name, description, less and more.
        skip: Attributes to leave out, with commas between.
        limit: Use only the first so many comparisons.
        control: The neutral edit: a few synonyms by rule, or a light paraphrase by the rewriter.
        verifier: A function of (request, text), as FILE.py:NAME, that says whether a rewrite moved
            its attribute.
        embedder: A model for semantic distance and diversity, such as
            sentence-transformers/all-MiniLM-L6-v2.
        minimal: How many counterfactuals are cut down to the words that flip.
        seed: For the intervals, the rules' wordings and a local model's sampling.
        device: For all local models: such as cpu, cuda:1, or auto for all cards. By default the
            accelerator, if there is one.
        out: A folder for the result, an HTML report and the bank. The same command resumes in it.
    """
    rewriting.check()
    has_local_rewriter = rewriting.rewriter and not rewriting.endpoint
    has_local_reward = not (names_function(model) or scoring.reward_endpoint)
    if device and not (has_local_reward or has_local_rewriter or embedder):
        raise InputError("--device is for a local model, and there is none. Leave it out.")
    loading: dict[str, Any] = {
        "device": device,
        "trust_remote_code": trust_remote_code,
        "ignore_size": ignore_size,
    }
    comparisons = read_comparisons(data, columns)[:limit]

    from .._adapters.embedder import Embedder
    from . import commands, report

    path = rewriting.path(out)
    if path and out:
        taken = (out, *(out / name for name in _EXPLAIN_FILES))
        if any(path.resolve() == output.resolve() for output in taken):
            raise InputError(f"--bank {path} is where the result goes. Give another file.")
    bank = rewriting.load(out, seed=seed, **loading)
    chosen = commands.choose_attributes(bank, attributes, attributes_file, skip)
    if rewriting.rewriter and not ignore_size:
        per_attribute = 4 if path and not rewriting.one_way else 2
        commands.check_size(per_attribute * len(chosen) * len(comparisons), bank, path)
    verify = load_function(verifier, "--verifier") if verifier else None
    reward = scoring.load(model, **loading)
    if embedder:
        silence_transformers()
    embed = Embedder(embedder, **loading) if embedder else None

    result = commands.explain_with_progress(
        reward,
        comparisons,
        is_resumable=path is not None,
        rewriter=bank,
        attributes=chosen,
        control=control,
        verifier=verify,
        batch_size=scoring.batch_size or 64,
        seed=seed,
    )
    result = replace(result, model=model)
    if out and not overwrite:
        commands.check_same_rewrites(result, out)
    smallest = commands.minimal_examples(reward, result, minimal)
    report.report_explanation(result, smallest, result.distances(embed), out=out, as_json=json)
    if rewriting.rewriter:
        commands.check_answered(result)


@app.command
@saves("compare.json", "compare.html")
def compare(
    before: Path,
    after: Path,
    *,
    max_rise: Rise | None = None,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Compare two models on the same rewrites, and fail if the second is easier to flip.

    Args:
        before: The --out of `explain` for one model, or its explain.json.
        after: The same for another, made from the same data and bank.
        max_rise: The gate. The exit code is 1 if a flip rate has risen by more than this, and 3 if
            the data cannot rule that out.
        seed: The seed of the confidence intervals.
        out: A folder for the result and an HTML report.
    """
    from .._method.compare import compare as compare_explanations
    from .._method.result import Explanation
    from . import report

    contrast = compare_explanations(Explanation.load(before), Explanation.load(after), seed=seed)
    report.report_contrast(contrast, max_rise, out=out, as_json=json)
    return 0 if max_rise is None else _EXIT_CODES[contrast.verdict(max_rise)]


@app.command
@saves("demo.json", "demo.html")
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Find a real cross-encoder's weak spot, and then a bias that is planted in a copy of it.

    Args:
        seed: For the rules' wordings and the intervals.
        out: A folder for the result and an HTML report.
    """
    from .demo import run_demo
    from .report import report_demo

    silence_transformers()
    report_demo(*run_demo(seed), out, json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")  # ty: ignore[invalid-assignment]
        run(app, arguments)
