"""The work behind `bridge`. Torch is imported only if the editor is a local model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.cache import Cache
from offprints.shared.io.pairs import RowError, pair_layouts, renamed
from offprints.shared.io.records import column_name
from offprints.shared.io.text import read_text
from offprints.shared.lm.reply_log import log_file_in
from offprints.shared.progress import tracker

from .._adapters.editors import as_editor
from .._adapters.endpoint import EndpointEditor
from .._adapters.local_model import LocalEditor
from .._adapters.resampling import ResamplingEditor
from .._adapters.rows import read_pairs
from .._method.bridge import (
    Bridged,
    bridge_rows,
    correction_places,
    correction_to_pair,
    drop_unchanged,
)
from .._method.edit_checks import same_last_number
from .._method.request import TEMPLATE, check_template
from .inputs import read_rows
from .options import EDITING_FLAGS, LOCAL_FLAGS, RESAMPLING_FLAGS, SERVER_FLAGS, EditFlags
from .report import BRIDGING, report_bridging

_PAIRS, _SUMMARY = "pairs.jsonl", "bridge.json"


def run_bridge(
    edits: EditFlags, data: str, out: Path, *, split: str | None, drop_bad_rows: bool, as_json: bool
) -> None:
    """Bridge the pairs of `data`, save them in `out`, and report their statuses."""
    try:
        if edits.corrected:
            bridged, chat = _from_corrections(edits, data, split, drop_bad_rows), None
        else:
            bridged, chat = _from_editor(edits, data, split, out, drop_bad_rows)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Finished edits are saved: the same command goes on.") from None
    summary = {
        "data": data,
        "editor": edits.editor or edits.resample or edits.function,
        "options": edits.given(
            *EDITING_FLAGS,
            "max_new_tokens",
            "temperature",
            "dtype",
            "original",
            "corrected",
            "samples",
            "chat",
            "columns",
        ),
        "rows": len(bridged.rows),
        "counts": bridged.counts,
        "cached": bridged.cached,
        "problems": bridged.problems,
        "chat": chat,
    }
    _save_pairs(out, bridged.rows, summary)
    if bridged.failure:
        raise InputError(f"{bridged.failure} Such rows keep their pair in {out / _PAIRS}.")
    report_bridging(summary, out, as_json=as_json)


def _from_corrections(edits: EditFlags, data: str, split: str | None, drop: bool) -> Bridged:
    def named(column: str) -> str:
        return column if column in rows[0] else column_name(column)

    if pair_layouts(edits.columns) != pair_layouts():
        raise InputError(
            "--corrected and --original name the answers. Leave them out of --columns."
        )
    corrected = str(edits.corrected)
    rows, places = read_rows(data, split=split, layouts=[(column_name(corrected),)])
    original = edits.original or ("original" if "original" in rows[0] else "rejected")
    names = {"original": named(original), "corrected": named(corrected)}
    try:
        rows = [renamed(row, edits.columns) for row in rows]
    except RowError as error:
        raise InputError(f"{data}: {error}.") from None
    pairs = [
        correction_to_pair(row, place, **names) for row, place in zip(rows, places, strict=True)
    ]
    return drop_unchanged(read_pairs(pairs, correction_places(places, **names), drop=drop)[0])


def _from_editor(
    edits: EditFlags, data: str, split: str | None, out: Path, drop: bool
) -> tuple[Bridged, Mapping[str, Any] | None]:
    rows, places = read_rows(data, split=split, layouts=pair_layouts(edits.columns))
    rows, places = read_pairs(rows, places, columns=edits.columns, drop=drop)
    template = read_text(edits.template_file) if edits.template_file else TEMPLATE
    check_template(template)
    verifier = same_last_number if edits.verifier == "last-number" else None
    if edits.verifier and not verifier:
        verifier = load_function(edits.verifier, "--verifier")

    seed, name = edits.seed or 0, edits.editor_name
    editor = as_editor(
        _load_editor(edits, out),
        template=template,
        verifier=verifier,
        name=name,
        workers=edits.workers,
        seed=seed,
    )
    with tracker("Bridging") as on_progress:
        bridged = bridge_rows(
            rows,
            places,
            editor,
            fraction=edits.fraction or 1,
            verifier=verifier,
            cache=Cache(out / "cache"),
            seed=seed,
            on_progress=on_progress,
        )
    return bridged, editor.chat


def _load_editor(edits: EditFlags, out: Path) -> Any:
    if edits.function:
        return load_function(edits.function, "--function")
    if edits.endpoint:
        options: dict[str, Any] = edits.given(*SERVER_FLAGS) | {"log_file": log_file_in(out)}
        return EndpointEditor(edits.endpoint, str(edits.editor), **options)
    lm.silence_logs()
    if edits.resample:
        return ResamplingEditor(edits.resample, **edits.given(*RESAMPLING_FLAGS))
    return LocalEditor(edits.editor, **edits.given(*LOCAL_FLAGS))


def _save_pairs(folder: Path, rows: list[dict[str, Any]], summary: Mapping[str, Any]) -> None:
    """Save the pairs and their summary."""
    with atomic_write(folder / _PAIRS) as draft:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(f"{json.dumps(row, ensure_ascii=False, default=str)}\n" for row in rows)
        BRIDGING.write(folder / _SUMMARY, summary)
