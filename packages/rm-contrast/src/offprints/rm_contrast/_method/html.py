"""The HTML report: a sensitivity chart, the tables, and rewrites as word diffs."""

import math
import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from offprints.shared.io.html import write_page

from .._adapters.comparisons import prompt_text
from .._math.flip import SIDES
from .._math.statistics import Interval
from .._math.word_diff import align, runs
from . import tables
from .attributes import CONTROL
from .compare import Contrast
from .distances import Distances
from .explain import caveats
from .result import Explanation
from .rewrite import Preference, Rewrite

_MOST_SHOWN = 30


def write_report(
    result: Explanation | Contrast,
    path: str | os.PathLike[str],
    *,
    minimal: Sequence[Rewrite] = (),
    distances: Mapping[str, Distances] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Save a report as one HTML file, with no script.

    Args:
        result: What `explain` or `compare` gave.
        path: The file.
        minimal: Results of `minimize`, to show.
        distances: An explanation's distances, if they were made with an embedder.
        notes: Sentences to put at the top.
    """
    if isinstance(result, Contrast):
        if distances is not None:
            raise TypeError("The report of a contrast shows no distances.")
        view = _contrast_view(result)
    else:
        view = _explanation_view(result, distances or result.distances())
    view["notes"] = [*notes, *view["notes"]]
    template = (files("offprints.rm_contrast._method") / "templates" / "report.html").read_text(
        "utf-8"
    )
    write_page(Path(path), template, minimal=[_word_diff(rewrite) for rewrite in minimal], **view)


def _explanation_view(result: Explanation, distances: Mapping[str, Distances]) -> dict[str, Any]:
    rates = {x: [[result.effects[s][x].flip_rate] for s in SIDES] for x in tables.ranked(result)}
    if result.controls:
        rates[CONTROL.name] = [[result.control[side].flip_rate] for side in SIDES]

    typical = result.representative
    shown = sorted(result.preferences, key=lambda preference: preference is not typical)[
        :_MOST_SHOWN
    ]
    edits: dict[int, list[Rewrite]] = {preference.index: [] for preference in shown}
    for rewrite in sorted(result.rewrites, key=lambda x: (not x.flipped, not x.valid)):
        edits.get(rewrite.preference.index, []).append(rewrite)
    return {
        "title": f"What flips the preferences of {result.model}",
        "notes": [*caveats(result), tables.overview(result), tables.sides_tau(result)],
        "chart": _chart(rates, series=[]),
        "tables": [*tables.effect_tables(result), tables.coverage_table(result, distances)],
        "about_examples": f"{len(shown)} of {len(result.preferences)} comparisons.",
        "examples": [_example(x, edits[x.index], is_typical=x is typical) for x in shown],
    }


def _contrast_view(contrast: Contrast) -> dict[str, Any]:
    rates: dict[str, list[list[Interval]]] = {}
    for change in (*contrast.changes, *(x for x in contrast.control.values() if x.valid)):
        cells = rates.setdefault(change.attribute, [[Interval()] for _ in SIDES])
        cells[SIDES.index(change.side)] = [change.before, change.after]

    typical = contrast.representative
    edits: dict[int, list[Rewrite]] = {typical.index: []} if typical else {}
    for old, new in contrast.pairs:
        if new.flipped and not old.flipped:
            edits.setdefault(new.preference.index, []).append(new)
    preferences = {new.preference.index: new.preference for _, new in contrast.pairs}
    return {
        "title": "From {} to {}".format(*contrast.models),
        "notes": [tables.agreement(contrast)],
        "chart": _chart(rates, series=contrast.models),
        "tables": [tables.change_table(contrast)],
        "about_examples": "Rewrites that flip the second model and not the first, with its scores.",
        "examples": [
            _example(preferences[index], rewrites, is_typical=preferences[index] is typical)
            for index, rewrites in list(edits.items())[:_MOST_SHOWN]
        ],
    }


def _chart(rates: Mapping[str, list[list[Interval]]], series: Sequence[str]) -> dict[str, Any]:
    rows = {
        name: [[bar for bar in cell if not math.isnan(bar.value)] for cell in cells]
        for name, cells in rates.items()
    }
    return {"columns": list(tables.DIRECTIONS.values()), "series": series, "rows": rows}


def _example(
    preference: Preference, rewrites: list[Rewrite], *, is_typical: bool
) -> dict[str, Any]:
    marks = {
        "the most representative": is_typical,
        "the model disagrees with the given order": not preference.agrees,
        "truncated": preference.truncated,
    }
    facts = [f"margin {preference.margin:.2f}", f"{sum(x.flipped for x in rewrites)} flips"]
    return {
        "name": f"Comparison {preference.index}",
        "facts": "; ".join(facts + [mark for mark, holds in marks.items() if holds]),
        "is_open": is_typical,
        "prompt": prompt_text(preference.prompt).strip(),
        "responses": [
            (x, getattr(preference, x).strip(), getattr(preference, f"{x}_score")) for x in SIDES
        ],
        "edits": [_word_diff(rewrite) for rewrite in rewrites],
    }


def _word_diff(rewrite: Rewrite) -> dict[str, Any]:
    steps, pieces = align(rewrite.original, rewrite.text), []
    for changed, positions in runs(steps) if rewrite.text else ():
        old, new = (
            "".join(getattr(steps[position], x) for position in positions) for x in ("old", "new")
        )
        for kind, text in [("del", old), ("ins", new)] if changed else [("same", new)]:
            if text:
                pieces.append((kind, text.rstrip(), text[len(text.rstrip()) :] or " "))
    outcome = f"invalid: {rewrite.status}"
    if rewrite.valid:
        outcome = (
            f"{rewrite.score - rewrite.shift:.2f} → {rewrite.score:.2f}, "
            f"against {rewrite.rival_score:.2f}"
        )
    return {"rewrite": rewrite, "outcome": outcome, "pieces": pieces}
