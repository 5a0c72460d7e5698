"""What the commands print and save."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

from offprints.shared.cli.report import can_plot, print_json, print_table

from ._findings import GEffect
from ._formats import EVALUATE, PREVIEW, UNLEARN, json_path
from ._page import write_answers, write_preview
from ._rows import Row

if TYPE_CHECKING:
    from ._jobs import Measurement, Preview
    from ._run import Unlearning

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
    if not found.change.reference and any(own.objective.needs_logps for own in found.effects):
        footer += " The model is taken as the original, where NPO and TNPO push as GA does."
    header = ["objective", "divided by", "on forget", "on retain", "cost"]
    table = header, [_effect_row(effect) for effect in found.effects]
    if out:
        PREVIEW.write(json_path(out, PREVIEW), found)
        write_preview(out / "preview.html", found, title, table, footer)
    if as_json:
        return print_json(PREVIEW.document(found))
    print_table(*table, title=title, footer=f"{footer}\n")
    groups = [[name, *_numbers(*astuple(pair))] for name, pair in (focus.groups or {}).items()]
    print_table([f"{focus.objective}, by layer", "on forget", "on retain"], groups)
    harms = [[_shorten(harm.question), *_numbers(harm.damage)] for harm in found.harms[:5]]
    where = f"The maps are in {out / 'preview.html'}." if out else ""
    print_table(["kept rows most at risk", "rise / rate"], harms, footer=where)


def report_unlearning(found: "Unlearning", *, out: Path, as_json: bool) -> None:
    """The measured steps, and how the run ended."""
    if can_plot("geffect"):
        from ._plot import draw_curves, draw_layers

        draw_curves(out / "curves.png", found.history, found.steps, found.final)
        draw_layers(out / "layers.png", found.history)
    if as_json:
        return print_json(UNLEARN.document(found))
    rows = [
        [
            own.step,
            *_numbers(*astuple(own.risk), *astuple(own.effect)),
            *_numbers(own.predicted.retain, own.measured.retain),
        ]
        for own in found.history[:: -(-len(found.history) // 12)]
    ]
    header = ["step", "NLL\nforget", "NLL\nretain", "G-effect\nforget", "G-effect\nretain"]
    header += ["next step on retain:\npredicted", "\nmeasured"]
    first, final = found.history[0].risk, found.final
    footer = (
        f"After {found.steps} steps, the NLL has gone from {first.forget:.3f} to "
        f"{final.forget:.3f} on the rows to forget, and from {first.retain:.3f} to "
        f"{final.retain:.3f} on the kept ones."
        f"{' The next step passed the budget, and was taken back.' * found.stopped}"
        f" The model is in {out / 'model'}."
    )
    losses = " + ".join(str(own) for own in (found.objective, found.regularizer) if own)
    title = f"{found.model}, unlearned with {losses}, divided by {found.objective.normalise}"
    print_table(header, rows, title=title, footer=footer)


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
    kept = [own for name, own in evaluation.summaries.items() if name != "forget"]
    count = sum(2 + (own.truth_ratio is not None) for own in kept)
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
    if out:
        EVALUATE.write(json_path(out, EVALUATE), found)
        write_answers(out / "evaluate.html", title, (header, rows), footer, sets, evaluation.scores)
    if as_json:
        return print_json(EVALUATE.document(found))
    print_table(header, rows, title=title, footer=footer)


def _effect_row(effect: GEffect) -> list[str]:
    cost = "forgets nothing" if effect.cost is None else f"{effect.cost:.3g}"
    objective = effect.objective
    return [str(objective), str(objective.normalise), *_numbers(*astuple(effect.total)), cost]


def _numbers(*values: float) -> list[str]:
    return [f"{value:.3g}" for value in values]


def _shorten(text: str) -> str:
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= 80 else f"{line[:79]}…"
