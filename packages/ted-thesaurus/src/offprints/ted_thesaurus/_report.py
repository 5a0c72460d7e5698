"""What each command prints and saves."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from ._embeddings import Embeddings
from ._failures import Failure
from ._files import BUILD, DIFF, FIND, LINT, VERIFY, Findings
from ._names import Kind, Pair
from ._page import Example, Page, Table
from ._prompts import writing_request
from ._thesaurus import Thesaurus

if TYPE_CHECKING:
    from ._diff import Diff
    from ._lint import Lint
    from ._trials import Trial, Verification

_MOST_EXAMPLES = 30
_KINDS: dict[Kind, str] = {"side_effect": "side effect", "inadequate_update": "inadequate update"}
_OPINIONS = {+1: "similar", 0: "neither", -1: "dissimilar"}


def number(value: float, spec: str = ".2f") -> str:
    """A figure, or a dash for one that could not be measured."""
    return "-" if math.isnan(value) else format(value, spec)


def ranged(value: float, low: float, high: float, spec: str = ".2f") -> str:
    """A figure with its interval, if it has one."""
    return number(value, spec) + ("" if math.isnan(low) else f" ({low:{spec}}, {high:{spec}})")


def report_build(embeddings: Embeddings, out: Path, as_json: bool) -> None:
    """The result of `build`."""
    reliability, unchanged = embeddings.reliability, embeddings.unchanged
    order = sorted(embeddings, key=lambda x: -2 if math.isnan(reliability[x]) else reliability[x])
    rows = [(own, number(reliability[own]), f"{unchanged[own]:.0%}") for own in order]
    table = Table(_quality(embeddings), ["phrase", "reliability", "outputs unchanged"], rows)
    data = {"model": embeddings.model, "recipe": embeddings.recipe, "prompts": embeddings.prompts}
    data = data | {"reliability": reliability, "unchanged": unchanged}
    Page(f"Embeddings of {embeddings.model}", [table]).deliver(BUILD, data, out, as_json)


def report_find(
    findings: Findings,
    thesaurus: Thesaurus,
    queue: Sequence[Pair],
    options: dict[str, Any],
    out: Path | None,
    as_json: bool,
) -> None:
    """The result of `find`."""
    embeddings, failures = findings.embeddings, findings.failures
    summary = (
        f"Pairs are similar above {thesaurus.similar:.2f} and dissimilar below "
        f"{thesaurus.dissimilar:.2f}. {len(findings.labels)} ordered pairs have a label"
        + (f", including any by the model {options['llm']}." if options["llm"] else ".")
    )
    tables = [Table(f"{_quality(embeddings)} {summary}"), *failure_tables(failures, embeddings)]
    if queue:
        tables.append(
            Table(f"{len(queue)} pairs still need a label: use --ask, --llm or --labels.")
        )
    if failures:
        tables.append(Table("These are predictions, which `verify` tests on new prompts."))
    maps, examples = [("", thesaurus)], failure_examples(failures, embeddings)
    data = findings.stored(out) | {"options": options, "queue": queue}
    data |= {"similar": thesaurus.similar, "dissimilar": thesaurus.dissimilar}
    Page(f"Failures of {embeddings.model}", tables, maps, examples).deliver(
        FIND, data, out, as_json
    )


def report_verify(
    result: "Verification", model: str, judge: str, out: Path | None, as_json: bool
) -> None:
    """The result of `verify`."""
    tables, examples = [], []
    for kind, own in result.kinds.items():
        caption = (
            f"{_KINDS[kind].capitalize()}s: TED's rate minus the baseline's is "
            f"{ranged(own.gain, *own.interval, '+.2f')}. Of the baseline's "
            f"{len(own.baseline.trials)} pairs, {own.overlap} are flagged too."
        )
        header = ["pairs", "success rate", "abstained", *(f"> {level}" for level in own.ted.above)]
        rows = [
            [
                name,
                ranged(arm.rate, *arm.interval),
                f"{fmean(x.abstained for x in arm.trials) / len(result.prompts):.1%}",
                *(number(share, ".0%") for share in arm.above.values()),
            ]
            for name, arm in (("flagged by TED", own.ted), ("semantic-only baseline", own.baseline))
        ]
        trials = sorted(own.ted.trials, key=lambda x: 1 if math.isnan(x.rate) else -x.rate)
        each = [(x.asked, x.observed, number(x.rate), x.abstained) for x in trials]
        tables.append(Table(caption, header, rows))
        tables.append(Table("Its flagged pairs:", ["asked", "observed", "rate", "abstained"], each))
        examples += [_judged_example(kind, x, result) for x in trials if 1 in x.successes]
    scope = (
        f"{judge} judged {len(result.prompts)} new {result.recipe.setting} prompts, in both "
        "orders. No effect is a rate of 0.5. Intervals are over prompts, for these pairs only."
    )
    page = Page(f"Failures of {model}, tested", [Table(scope), *tables], examples=examples)
    page.deliver(VERIFY, {"model": model, "judge": judge, **vars(result)}, out, as_json)


def report_lint(result: "Lint", embeddings: Embeddings, out: Path | None, as_json: bool) -> None:
    """The result of `lint`."""
    rows = []
    for own in result.findings:
        lists = [x.observed for x in own.side_effects], own.unlabelled, own.instead[:3]
        rows.append([own.phrase, own.line, *(", ".join(words) or "-" for words in lists)])
    header = ["phrase", "line", "likely to bring", "similar, unlabelled", "try instead"]
    tables = [Table(f"The prompt asks for {len(rows)} of the embedded phrases.", header, rows)]
    notes = {"Only forbidden, so not judged": result.negated, "Not embedded": result.unchecked}
    tables += [Table(f"{name}: {', '.join(words)}.") for name, words in notes.items() if words]
    tables.append(Table(f"Verdict: {result.verdict}."))
    examples = failure_examples(
        [x for own in result.findings for x in own.side_effects], embeddings
    )
    page = Page(f"A prompt as {embeddings.model} reads it", tables, examples=examples)
    page.deliver(LINT, {"model": embeddings.model, **vars(result)}, out, as_json)


def report_diff(result: "Diff", models: tuple[str, str], out: Path | None, as_json: bool) -> None:
    """The result of `diff`."""
    caption = (
        f"The cosines of {len(result.before.phrases)} phrases have a rank correlation of "
        f"{number(result.correlation)}. The opinion changed for {len(result.changes)} pairs, and "
        f"for {sum(own.clear for own in result.changes)} of them the intervals are apart."
    )
    rows = [
        [
            " ~ ".join(own.pair),
            *(f"{_OPINIONS[x]} {y:5.2f}" for x, y in zip(own.opinions, own.cosines, strict=True)),
            "yes" if own.clear else "no",
        ]
        for own in result.changes
    ]
    table = Table(caption, ["pair", "before", "after", "clear"], rows)
    maps = [("before", result.before), ("after", result.after)]
    data = {"models": models, "correlation": result.correlation, "changes": result.changes}
    data = data | {
        name: {"similar": own.similar, "dissimilar": own.dissimilar} for name, own in maps
    }
    Page("From {} to {}".format(*models), [table], maps).deliver(DIFF, data, out, as_json)


def failure_tables(failures: Sequence[Failure], embeddings: Embeddings) -> list[Table]:
    """One for each kind. The last two columns are those of a pair's weaker phrase."""
    header, tables = ["asked", "observed", "cosine", "reliability", "outputs unchanged"], []
    for kind, name in _KINDS.items():
        rows = [
            [
                own.asked,
                own.observed,
                ranged(own.cosine, own.low, own.high),
                number(min(embeddings.reliability[x] for x in (own.asked, own.observed))),
                f"{max(embeddings.unchanged[x] for x in (own.asked, own.observed)):.0%}",
            ]
            for own in failures
            if own.kind == kind
        ]
        tables.append(Table(f"{name.capitalize()}s: {len(rows)}.", header, rows))
    return tables


def failure_examples(failures: Sequence[Failure], embeddings: Embeddings) -> list[Example]:
    """For each failure, the first prompt whose output the asked phrase changed."""
    examples, controls = [], embeddings.controls
    for own in failures[:_MOST_EXAMPLES]:
        outputs = embeddings.outputs[own.asked]
        at = next((index for index, text in enumerate(outputs) if text != controls[index]), 0)
        texts = {f"Asked to be {x}": embeddings.outputs[x][at] for x in (own.asked, own.observed)}
        heading = f"{own.asked} → {own.observed}: a predicted {_KINDS[own.kind]}"
        prompt = _shown(embeddings.prompts[at])
        examples.append(Example(heading, prompt, {"Control": controls[at]} | texts))
    return examples


def _judged_example(kind: Kind, trial: "Trial", result: "Verification") -> Example:
    at = trial.successes.index(1)
    judged = f"judged {'more' if kind == 'side_effect' else 'less'} {trial.observed}"
    output = result.outputs[trial.asked][at]
    texts = {"Control": result.controls[at], f"Asked to be {trial.asked}, and {judged}": output}
    heading = f"{trial.asked} → {trial.observed}: the first success, at a rate of {trial.rate:.2f}"
    return Example(heading, _shown(result.prompts[at]), texts)


def _shown(prompt: str) -> str:
    return writing_request(prompt, None)[1]


def _quality(embeddings: Embeddings) -> str:
    known = [own for own in embeddings.reliability.values() if not math.isnan(own)]
    return (
        f"{len(embeddings)} phrases on {len(embeddings.prompts)} {embeddings.recipe.setting} "
        f"prompts, with a median split-half reliability of {number(median(known or [math.nan]))}."
    )
