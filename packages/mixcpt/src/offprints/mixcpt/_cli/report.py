"""What the commands print, and the figures that they save."""

import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, finish

from .._method.formats import DEMO, FIGURE_FILE, MIX, RUN, SELECT
from .._method.frontier import Curve, at_equal_learning, conclude
from .plot import plot_curves, plot_run

if TYPE_CHECKING:
    from .._method.mixture import Share
    from .._method.pipeline import Manifest

_STAGE_NAMES = {"cpt": "pre-training", "sft": "SFT", "dpo": "DPO"}


def report_run(manifest: "Manifest", out: Path, *, as_json: bool) -> None:
    """Show what went in, and what each stage learnt and forgot."""
    figure = partial(plot_run, manifest.stages, manifest.measured_on, _STAGE_NAMES)
    tables = _run_tables(manifest)
    finish(
        RUN,
        manifest,
        tables,
        out=out,
        as_json=as_json,
        figures={FIGURE_FILE: figure},
        is_saved=True,
    )


def _run_tables(manifest: "Manifest") -> Iterator[Table]:
    total = sum(source["tokens"] for source in manifest.sources.values())
    rows = [
        [
            name,
            *(f"{source[column]:,}" for column in ("rows", "skipped", "samples", "tokens")),
            f"{source['tokens'] / total:.0%}",
            _kept(manifest.selections.get(name)),
        ]
        for name, source in manifest.sources.items()
    ]
    header = ["source", "rows", "skipped", "samples", "tokens", "share", "selected"]
    lengths = [_lengths(name, chosen) for name, chosen in manifest.selections.items()]
    yield Table(header, rows, title=f"{manifest.start}, adapted", footer="\n".join(lengths))

    start = manifest.stages["cpt"]["readings"][0]
    rows = [["nothing", "", "", "", *_losses(start)]]
    for stage, result in manifest.stages.items():
        logs = result["history"]
        losses = (f"{logs[index]['loss']:.3f}" if logs else "" for index in (0, -1))
        rows.append(
            [_STAGE_NAMES[stage], result["steps"], *losses, *_losses(result["readings"][-1])]
        )
    footer = (
        "The last two are in nats a token, on {domain} and on {general}.\n".format_map(
            manifest.measured_on
        )
        + f"The model is in {manifest.model}."
    )
    header = ["after", "steps", "first loss", "last loss", "domain loss", "general loss"]
    yield Table(header, rows, footer=footer)


def report_mixture(shares: Mapping[str, "Share"], out: Path, *, as_json: bool) -> None:
    """Show each source's part."""
    total = sum(share.characters for share in shares.values())
    rows = [
        [
            name,
            *(f"{share.rows:,}", f"{share.skipped:,}", f"{share.weight:g}"),
            *(f"{share.samples:,}", f"{share.characters:,}", f"{share.characters / total:.0%}"),
        ]
        for name, share in shares.items()
    ]
    header = ["source", "rows", "skipped", "weight", "samples", "characters", "share"]
    table = Table(header, rows, footer=f"The mixture is in {out / 'mixture.jsonl'}.")
    finish(MIX, shares, [table], out=out, as_json=as_json, is_saved=True)


def report_selection(selection: Mapping[str, Any], out: Path, *, as_json: bool) -> None:
    """Show the first few rows that were kept."""
    picks = selection["picks"]
    median = statistics.median(pick.score for pick in picks)
    title = f"Kept {_kept(selection)} candidates, with a median score of {median:.3f}."
    if selection["unfit"]:
        title += f" Too long, or refused by the template: {selection['unfit']:,}."
    rows = [[pick.origin, f"{pick.score:.3f}", pick.tokens] for pick in picks[:5]]
    footer = f"{_lengths('rows', selection)}\nAll are in {out / 'selected.jsonl'}."
    table = Table(["the best", selection["rule"], "tokens"], rows, title, footer)
    finish(SELECT, selection, [table], out=out, as_json=as_json, is_saved=True)


def report_demo(curves: Mapping[str, Curve], out: Path | None, *, as_json: bool) -> None:
    """Show how much each arm has forgotten when all have the same domain loss."""
    level = at_equal_learning(curves)
    start = next(iter(curves.values()))[0]
    conclusion = conclude(start, level)
    data = {"conclusion": conclusion, "equal_learning": level, "courses": curves}
    rows = [
        [
            name,
            f"{point['step']:.0f}",
            *_losses(point),
            f"{point['general'] - start['general']:+.3f}",
        ]
        for name, point in {"before training": start, **level}.items()
    ]
    title = (
        "distilgpt2 learns a made-up handbook (domain), and is tested on everyday text (general).\n"
        "Losses are in nats a token. Each way is read where it has learnt as much as the others."
    )
    header = ["", "step", "domain loss", "general loss", "forgotten"]
    table = Table(header, rows, title, conclusion)
    figures = {"demo.png": partial(plot_curves, curves)}
    finish(DEMO, data, [table], out=out, as_json=as_json, figures=figures)


def _losses(reading: Mapping[str, float]) -> list[str]:
    return [f"{reading[name]:.3f}" for name in ("domain", "general")]


def _kept(selection: Mapping[str, Any] | None) -> str:
    return f"{len(selection['picks']):,} of {selection['candidates']:,}" if selection else ""


def _lengths(name: str, selection: Mapping[str, Any]) -> str:
    return (
        f"The {name} that the {selection['rule']} rule kept have responses of "
        f"{selection['mean_tokens_kept']:.0f} tokens on average, and all candidates "
        f"{selection['mean_tokens']:.0f}."
    )
