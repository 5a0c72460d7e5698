"""What the commands print and save."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from offprints.shared.cli.report import Table, finish

from .._method.result import GEffect
from .._method.rows import Row
from .formats import EVALUATE, PREVIEW, RELEARN, UNLEARN
from .html import write_answers, write_preview
from .plot import draw_curves, draw_layers

if TYPE_CHECKING:
    from .commands import Measurement, Preview, RelearningRun
    from .unlearn_command import Unlearning

_SIGNS = (
    "Below zero, a step raises that NLL. Sizes depend on the normalisation, so compare the cost: "
    "the rise on the kept rows for each nat forgotten."
)


def report_preview(found: "Preview", *, out: Path | None, as_json: bool) -> None:
    """The objectives side by side, and the layers and the kept rows for one."""
    focus, risk = found.focus, found.focus.risk
    title = (
        f"G-effects on {found.model}, whose NLL is {risk.forget:.3f} on the rows to forget and "
        f"{risk.retain:.3f} on the kept ones"
    )
    footer = _SIGNS
    if not found.change.reference and any(effect.objective.needs_logps for effect in found.effects):
        footer += " The model is taken as the original, where NPO and TNPO push as GA does."
    header = ["objective", "divided by", "on forget", "on retain", "cost"]
    overview = Table(header, [_effect_row(effect) for effect in found.effects], title, footer)
    groups = [[name, *_numbers(*astuple(pair))] for name, pair in (focus.groups or {}).items()]
    harms = [[_shorten(harm.question), *_numbers(harm.damage)] for harm in found.harms[:5]]
    where = f"The maps are in {out / 'preview.html'}." if out else ""
    tables = [
        replace(overview, footer=f"{footer}\n"),
        Table([f"{focus.objective}, by layer", "on forget", "on retain"], groups),
        Table(
            ["kept rows most at risk", f"rise in NLL, at {found.target:g} forgotten"],
            harms,
            footer=where,
        ),
    ]
    files = {"preview.html": partial(write_preview, found, overview)}
    finish(PREVIEW, found, tables, out=out, as_json=as_json, files=files)


def report_unlearning(found: "Unlearning", *, out: Path, as_json: bool) -> None:
    """The measured steps, and how the run ended."""
    rows = [
        [
            step.step,
            *_numbers(*astuple(step.risk), *astuple(step.effect)),
            *_numbers(step.predicted.retain, step.measured.retain),
        ]
        for step in found.history[:: -(-len(found.history) // 12)]
    ]
    header = ["step", "NLL\nforget", "NLL\nretain", "G-effect\nforget", "G-effect\nretain"]
    header += ["next step on retain:\npredicted", "\nmeasured"]
    first, final = found.history[0].risk, found.final
    footer = (
        f"After {found.steps} steps, the NLL has gone from {first.forget:.3f} to "
        f"{final.forget:.3f} on the rows to forget, and from {first.retain:.3f} to "
        f"{final.retain:.3f} on the kept ones."
    )
    if found.stopped:
        footer += " The next step passed the budget, and was taken back."
    footer += f" The model is in {out / 'model'}."
    losses = " + ".join(str(loss) for loss in (found.objective, found.regularizer) if loss)
    title = f"{found.model}, unlearned with {losses}, divided by {found.objective.normalise}"
    figures = {
        "curves.png": partial(draw_curves, found.history, found.steps, found.final),
        "layers.png": partial(draw_layers, found.history),
    }
    table = Table(header, rows, title, footer)
    finish(UNLEARN, found, [table], out=out, as_json=as_json, figures=figures, is_saved=True)


def report_evaluation(
    found: "Measurement", sets: Mapping[str, Sequence[Row]], *, out: Path | None, as_json: bool
) -> None:
    """Each set's metrics, and the utility and forget quality."""
    evaluation = found.evaluation
    header = ["", "probability", "ROUGE-L", "truth ratio", "extraction", "when paraphrased"]
    rows = [
        [name, *("" if value is None else f"{value:.3f}" for value in astuple(summary))]
        for name, summary in evaluation.summaries.items()
    ]
    kept = [summary for name, summary in evaluation.summaries.items() if name != "forget"]
    count = sum(2 if summary.truth_ratio is None else 3 for summary in kept)
    footer = f"Utility is {evaluation.utility:.3f}, over {count} numbers. TOFU's is over 9."
    if evaluation.forget_quality is not None:
        footer += f" Forget quality is {evaluation.forget_quality:.3g}."
    title = found.model
    if mix := found.calibration:
        title += (
            f", calibrated to {mix.share:.1%} of its change, where the kept rows' extraction "
            f"strength is {mix.extraction:.3f} of the original's {mix.original_extraction:.3f}"
        )
        footer += f" The mix is in {out / 'calibrated'}." if out else " Add --out to save the mix."
    table = Table(header, rows, title, footer)
    files = {"evaluate.html": partial(write_answers, table, sets, evaluation.scores)}
    finish(EVALUATE, found, [table], out=out, as_json=as_json, files=files)


def report_relearning(found: "RelearningRun", *, out: Path | None, as_json: bool) -> None:
    """The readings, and how much came back."""
    result = found.relearning
    named = [("original", result.original)] if result.original else []
    named += [(f"step {reading.step}", reading) for reading in result.readings]
    rows = [[name, *(f"{value:.3f}" for value in astuple(r)[1:])] for name, r in named]
    header = ["", "NLL\nheld out", "extraction\nheld out", "NLL\ntrained on", "NLL\nretain"]
    first, last = result.readings[0], result.readings[-1]
    if result.recovered is not None and result.original:
        share = "all" if result.recovered >= 1 else f"{result.recovered:.0%}"
        footer = (
            f"Fine-tuning undid {share} of the forgetting on the held-out rows, which was "
            f"{first.held_out - result.original.held_out:.3g} nats a token."
        )
    elif result.original:
        footer = "The held-out rows were not forgotten: their NLL is no higher than the original's."
    else:
        footer = "Add --original for the share of the forgetting that was undone."
    if last.trained > first.trained / 2:
        footer += (
            " Not even the NLL of the rows trained on has halved, so more may come back with more "
            "--steps or another --learning-rate."
        )
    title = f"{found.model}, fine-tuned at a learning rate of {found.learning_rate:g}"
    finish(RELEARN, found, [Table(header, rows, title, footer)], out=out, as_json=as_json)


def _effect_row(effect: GEffect) -> list[str]:
    cost = "forgets nothing" if effect.cost is None else f"{effect.cost:.3g}"
    objective = effect.objective
    return [str(objective), str(objective.normalise), *_numbers(*astuple(effect.total)), cost]


def _numbers(*values: float) -> list[str]:
    return [f"{value:.3g}" for value in values]


def _shorten(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 80 else f"{line[:79]}…"
