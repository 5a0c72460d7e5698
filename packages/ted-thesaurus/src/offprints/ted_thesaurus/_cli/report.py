"""What each command prints and saves."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._adapters.phrases import Pair
from .._adapters.questions import Questioner
from .._method.config import FDR, Kind
from .._method.embeddings import Embeddings
from .._method.failures import Failure
from .._method.prompts import writing_request
from .._method.thesaurus import Thesaurus
from .formats import BUILD, DIFF, FIND, LINT, VERIFY, Findings
from .html import Example, Page, write_html
from .plot import draw_maps

if TYPE_CHECKING:
    from .._method.diff import Diff
    from .._method.lint import Lint
    from .._method.result import Trial, Verification

_MOST_EXAMPLES = 30
_MOST_PRINTED_ROWS = 25
_MOST_PRINTED, _MOST_CHARACTERS = 2, 160  # Of the examples, and of each text in one.
_KINDS: dict[Kind, str] = {"side_effect": "side effect", "inadequate_update": "inadequate update"}
_OPINIONS = {+1: "similar", 0: "neither", -1: "dissimilar"}


def report(kind: Format, data: object, page: Page, out: Path | None, as_json: bool) -> None:
    """Save a result with its similarity map and HTML report, and print it."""
    name = kind.name.rpartition("/")[2]
    finish(
        kind,
        data,
        [
            page.title,
            *map(_for_terminal, page.tables),
            *map(_printed, page.examples[:_MOST_PRINTED]),
        ],
        out=out,
        as_json=as_json,
        figures={f"{name}.png": partial(draw_maps, page.maps)} if page.maps else None,
        files={f"{name}.html": partial(write_html, page)},
    )


def _for_terminal(table: Table | str) -> Table | str:
    """A long table's first rows, or an empty table's title alone."""
    if isinstance(table, str):
        return table
    if (hidden := len(table.rows) - _MOST_PRINTED_ROWS) > 0:
        footer = f"{hidden} more are in --json and in the report."
        return replace(table, rows=table.rows[:_MOST_PRINTED_ROWS], footer=footer)
    return table if table.rows else table.title


def _printed(example: Example) -> Table:
    def shortened(text: str) -> str:
        text = " ".join(text.split())
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"

    rows = [(name, shortened(text)) for name, text in example.texts.items()]
    return Table(["", shortened(example.prompt)], rows, f"{example.heading}:")


def number(value: float, spec: str = ".2f") -> str:
    """A figure, or a dash for one that could not be measured."""
    return "-" if math.isnan(value) else format(value, spec)


def with_interval(value: float, low: float, high: float, spec: str = ".2f") -> str:
    """A figure with its interval, if it has one."""
    return number(value, spec) + ("" if math.isnan(low) else f" ({low:{spec}}, {high:{spec}})")


def report_build(embeddings: Embeddings, out: Path, as_json: bool) -> None:
    """The result of `build`."""
    reliability, unchanged = embeddings.reliability, embeddings.unchanged
    order = sorted(embeddings, key=lambda x: -2 if math.isnan(reliability[x]) else reliability[x])
    rows = [(phrase, number(reliability[phrase]), f"{unchanged[phrase]:.0%}") for phrase in order]
    table = Table(
        ["phrase", "reliability", "outputs unchanged"], rows, _reliability_sentence(embeddings)
    )
    data = {"model": embeddings.model, "recipe": embeddings.recipe, "prompts": embeddings.prompts}
    data = data | {"reliability": reliability, "unchanged": unchanged}
    data = data | {"chat_template_kwargs": embeddings.chat_template_kwargs}
    data = data | {"encoder": embeddings.encoder}
    examples = phrase_examples(embeddings, list(dict.fromkeys([order[-1], order[0]])))
    page = Page(f"Embeddings of {embeddings.model}", [table], examples=examples)
    report(BUILD, data, page, out, as_json)


def report_find(
    findings: Findings,
    thesaurus: Thesaurus,
    queue: Sequence[Pair],
    options: dict[str, Any],
    labeller: Questioner | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """The result of `find`."""
    embeddings, failures = findings.embeddings, findings.failures
    fdr = FDR if options["fdr"] is None else options["fdr"]
    rule = (
        f"A signed test flags pairs, at a false discovery rate of {fdr:g}."
        if thesaurus.is_tested
        else f"Pairs are similar above {thesaurus.similar:.2f} and dissimilar below "
        f"{thesaurus.dissimilar:.2f}."
    )
    summary = f"{rule} {len(findings.labels)} ordered pairs have a label" + (
        f", including any by the model {options['llm']}." if options["llm"] else "."
    )
    tables = [
        f"{_reliability_sentence(embeddings)} {summary}",
        *failure_tables(failures, embeddings),
    ]
    if queue:
        tables.append(f"{len(queue)} pairs still need a label: use --ask, --llm or --labels.")
    if failures:
        tables.append("These are predictions, which `verify` tests on new prompts.")
    maps, examples = [("", thesaurus)], failure_examples(failures, embeddings)
    examples = examples or phrase_examples(embeddings, thesaurus.measured[:2])
    data = findings.stored(out) | {"options": options, "queue": queue}
    data |= {"similar": thesaurus.similar, "dissimilar": thesaurus.dissimilar}
    data |= {"problems": labeller and labeller.problems, "chat": labeller and labeller.about}
    page = Page(f"Failures of {embeddings.model}", tables, maps, examples)
    report(FIND, data, page, out, as_json)


def report_verify(
    result: "Verification", model: str, judge: str, out: Path | None, as_json: bool
) -> None:
    """The result of `verify`."""
    tables, examples = [], []
    for kind, comparison in result.kinds.items():
        caption = (
            f"{_KINDS[kind].capitalize()}s: TED's rate minus the baseline's is "
            f"{with_interval(comparison.gain, *comparison.interval, '+.2f')}. Of the baseline's "
            f"{len(comparison.baseline.trials)} pairs, {comparison.overlap} are flagged too."
        )
        header = [
            "pairs",
            "success rate",
            "abstained",
            *(f"> {level}" for level in comparison.ted.above),
        ]
        rows = [
            [
                name,
                with_interval(arm.rate, *arm.interval),
                f"{fmean(trial.abstained for trial in arm.trials) / len(result.prompts):.1%}",
                *(number(share, ".0%") for share in arm.above.values()),
            ]
            for name, arm in (
                ("flagged by TED", comparison.ted),
                ("semantic-only baseline", comparison.baseline),
            )
        ]
        trials = sorted(
            comparison.ted.trials, key=lambda trial: 1 if math.isnan(trial.rate) else -trial.rate
        )
        pair_rows = [
            (trial.asked, trial.observed, number(trial.rate), trial.abstained) for trial in trials
        ]
        tables.append(Table(header, rows, caption))
        tables.append(
            Table(["asked", "observed", "rate", "abstained"], pair_rows, "Its flagged pairs:")
        )
        examples += [
            _judged_example(kind, trial, result) for trial in trials if 1 in trial.successes
        ]
    scope = (
        f"{judge} judged {len(result.prompts)} new {result.recipe.setting} prompts, in both "
        "orders. No effect is a rate of 0.5. Intervals are over prompts, for these pairs only."
    )
    if result.missing:
        tables.append(f"Undecided: {'; '.join(result.missing)}.")
    if not examples:
        texts = {f"Asked to be {phrase}": row[0] for phrase, row in result.outputs.items()}
        texts = {"Control": result.controls[0]} | dict(list(texts.items())[:2])
        examples = [Example("No failure showed", _without_slot(result.prompts[0]), texts)]
    page = Page(f"Failures of {model}, tested", [scope, *tables], examples=examples)
    report(VERIFY, {"model": model, "judge": judge, **vars(result)}, page, out, as_json)


def report_lint(result: "Lint", embeddings: Embeddings, out: Path | None, as_json: bool) -> None:
    """The result of `lint`."""
    rows = []
    for finding in result.findings:
        lists = (
            [effect.observed for effect in finding.side_effects],
            finding.unlabelled,
            finding.instead[:3],
        )
        rows.append([finding.phrase, finding.line, *(", ".join(words) or "-" for words in lists)])
    header = ["phrase", "line", "likely to bring", "similar, unlabelled", "try instead"]
    caption = f"The prompt asks for {len(rows)} of the embedded phrases."
    tables: list[Table | str] = [Table(header, rows, caption)]
    notes = {
        "Only forbidden, so not judged": result.negated,
        "Not embedded, or ignored by the model": result.unchecked,
    }
    tables += [f"{name}: {', '.join(words)}." for name, words in notes.items() if words]
    reasons = f", as {'; '.join(result.missing)}" if result.verdict == "undecided" else ""
    tables.append(f"Verdict: {result.verdict}{reasons}.")
    examples = failure_examples(
        [effect for finding in result.findings for effect in finding.side_effects], embeddings
    )
    examples = examples or phrase_examples(embeddings, [x.phrase for x in result.findings])
    page = Page(f"A prompt as {embeddings.model} reads it", tables, examples=examples)
    report(LINT, {"model": embeddings.model, **vars(result)}, page, out, as_json)


def report_diff(
    result: "Diff", old: Embeddings, new: Embeddings, out: Path | None, as_json: bool
) -> None:
    """The result of `diff`."""
    caption = (
        f"The cosines of {len(result.before.phrases)} phrases have a rank correlation of "
        f"{number(result.correlation)}. The opinion changed for {len(result.changes)} pairs, and "
        f"for {sum(change.clear for change in result.changes)} of them the intervals are apart."
    )
    rows = [
        [
            (" → " if result.before.is_tested else " ~ ").join(change.pair),
            *(
                f"{_OPINIONS[opinion]} {cosine:5.2f}"
                for opinion, cosine in zip(change.opinions, change.cosines, strict=True)
            ),
            "yes" if change.clear else "no",
        ]
        for change in result.changes
    ]
    table = Table(["pair", "before", "after", "clear"], rows, caption)
    maps = [("before", result.before), ("after", result.after)]
    models = old.model, new.model
    data = {"models": models, "correlation": result.correlation, "changes": result.changes}
    data = data | {
        name: {"similar": thesaurus.similar, "dissimilar": thesaurus.dissimilar}
        for name, thesaurus in maps
    }
    changed = [change.pair[0] for change in result.changes] or result.before.phrases[:1]
    examples = [
        Example(
            f"Asked to be {phrase}",
            _without_slot(prompt),
            {
                name: x.outputs[phrase][x.prompts.index(prompt)]
                for name, x in zip(("Before", "After"), (old, new), strict=True)
            },
        )
        for phrase in list(dict.fromkeys(changed))[:_MOST_EXAMPLES]
        for prompt in [prompt for prompt in old.prompts if prompt in new.prompts][:1]
    ]
    report(DIFF, data, Page("From {} to {}".format(*models), [table], maps, examples), out, as_json)


def failure_tables(failures: Sequence[Failure], embeddings: Embeddings) -> list[Table]:
    """A table for each kind. The last two columns give the worse of the two phrases' values."""
    is_tested = any(not math.isnan(failure.shift) for failure in failures)
    measures = ["shift", "q-value"] if is_tested else ["cosine"]
    header, tables = ["asked", "observed", *measures, "reliability", "outputs unchanged"], []
    for kind, name in _KINDS.items():
        rows = [_failure_row(failure, embeddings) for failure in failures if failure.kind == kind]
        tables.append(Table(header, rows, f"{name.capitalize()}s: {len(rows)}."))
    return tables


def _failure_row(failure: Failure, embeddings: Embeddings) -> list[str]:
    pair = failure.asked, failure.observed
    measures = [f"{failure.shift:+.3f}", f"{failure.q_value:.1g}"]
    if math.isnan(failure.shift):
        measures = [with_interval(failure.cosine, failure.low, failure.high)]
    return [
        *pair,
        *measures,
        number(min(embeddings.reliability[phrase] for phrase in pair)),
        f"{max(embeddings.unchanged[phrase] for phrase in pair):.0%}",
    ]


def failure_examples(failures: Sequence[Failure], embeddings: Embeddings) -> list[Example]:
    """For each failure, the first prompt whose output the asked phrase changed."""
    examples, controls = [], embeddings.controls
    for failure in failures[:_MOST_EXAMPLES]:
        outputs = embeddings.outputs[failure.asked]
        index = next((index for index, text in enumerate(outputs) if text != controls[index]), 0)
        texts = {
            f"Asked to be {phrase}": embeddings.outputs[phrase][index]
            for phrase in (failure.asked, failure.observed)
        }
        heading = f"{failure.asked} → {failure.observed}: a predicted {_KINDS[failure.kind]}"
        prompt = _without_slot(embeddings.prompts[index])
        examples.append(Example(heading, prompt, {"Control": controls[index]} | texts))
    return examples


def phrase_examples(embeddings: Embeddings, phrases: Sequence[str]) -> list[Example]:
    """For each phrase, the first prompt's output beside its control."""
    prompt, control = _without_slot(embeddings.prompts[0]), {"Control": embeddings.controls[0]}
    return [
        Example(
            f"What {phrase} does",
            prompt,
            control | {f"Asked to be {phrase}": embeddings.outputs[phrase][0]},
        )
        for phrase in phrases[:_MOST_EXAMPLES]
    ]


def _judged_example(kind: Kind, trial: "Trial", result: "Verification") -> Example:
    index = trial.successes.index(1)
    judged = f"judged {'more' if kind == 'side_effect' else 'less'} {trial.observed}"
    output = result.outputs[trial.asked][index]
    texts = {"Control": result.controls[index], f"Asked to be {trial.asked}, and {judged}": output}
    heading = f"{trial.asked} → {trial.observed}: the first success, at a rate of {trial.rate:.2f}"
    return Example(heading, _without_slot(result.prompts[index]), texts)


def _without_slot(prompt: str) -> str:
    return writing_request(prompt, None)[1]


def _reliability_sentence(embeddings: Embeddings) -> str:
    known = [value for value in embeddings.reliability.values() if not math.isnan(value)]
    typical = number(median(known or [math.nan]))
    return (
        f"{len(embeddings)} phrases on {len(embeddings.prompts)} {embeddings.recipe.setting} "
        f"prompts, with a median split-half reliability of {typical}."
    )
