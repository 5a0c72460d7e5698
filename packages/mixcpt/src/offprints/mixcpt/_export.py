"""A mixture or a selection as files, for use with any trainer."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import tracker

from ._formats import MIX, SELECT, write_lines
from ._mixture import KINDS, Share, mix
from ._rows import Reader, Row
from ._sources import check_apart, places

if TYPE_CHECKING:
    from ._selection import Rule

_MIXTURE_FILES = {
    "dataset": "mixture.jsonl",
    "instructions": "instructions.jsonl",
    "preferences": "preferences.jsonl",
}


def export_mixture(arguments: Mapping[str, Any], out: Path) -> dict[str, Share]:
    """Call `mix`, and write its three data sets and `mix.json`."""
    inputs = [path for kind in KINDS for path in places(arguments[kind])]
    _check_free(out, "mix.json", MIX, list(_MIXTURE_FILES.values()), inputs)
    # Beside the output, as the system's temporary folder may be held in memory.
    near = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".mixcpt-", dir=near, ignore_cleanup_errors=True) as s:
        mixture = mix(**arguments, folder=s)
        with replacing_files(out, last="mix.json", stale=_MIXTURE_FILES.values()) as draft:
            MIX.write(draft / "mix.json", mixture.shares)
            for part, name in _MIXTURE_FILES.items():
                if (rows := getattr(mixture, part)) is not None:
                    write_lines(draft / name, rows)
    return mixture.shares


def read_candidates(sources: Sequence[str], out: Path, *, drop_bad_rows: bool) -> list[Row]:
    """The rows to select from, once it is known that the result can be written."""
    _check_free(out, "select.json", SELECT, ["selected.jsonl"], places(sources))
    return list(Reader(drop_bad_rows=drop_bad_rows).dialogues(sources))


def load_for_scoring(
    name: str, template: str | None, dtype: str, *, trust: bool, any_size: bool
) -> tuple[Any, Any]:
    """A model on the best device, and its tokenizer with the template."""
    from offprints.shared.lm import best_device
    from offprints.shared.trainer.hardware import check_memory

    from ._options import model_source
    from ._template import template_settings, with_template

    source = model_source(name, {"dtype": dtype}, trust=trust)
    if not any_size:
        check_memory(name, source.weight_bytes(copies=1), {})
    tokenizer = with_template(source.tokenizer, template_settings(source.tokenizer, template))
    return source.load().to(best_device()), tokenizer


def export_selection(
    model: Any,
    tokenizer: Any,
    rows: list[Row],
    out: Path,
    *,
    keep: int,
    rule: "Rule",
    max_length: int | None,
    seed: int,
) -> dict[str, Any]:
    """Select, write `selected.jsonl` and `select.json`, and return what the second holds."""
    from ._selection import Judge, length_limit, summary

    judge = Judge(model, tokenizer, rule, length_limit(max_length, model), seed, out / "cache")
    with tracker("Scoring") as track:
        selection = judge.select(rows, keep, track)
    with replacing_files(out, last="select.json") as draft:
        SELECT.write(draft / "select.json", summary(selection))
        write_lines(draft / "selected.jsonl", selection.rows)
    return summary(selection)


def _check_free(out: Path, record: str, kind: Format, names: list[str], inputs: list[Path]) -> None:
    """Refuse to write over any files but those of an earlier call of the same command."""
    check_apart(out, [out / name for name in names], inputs)
    if (out / record).exists():
        kind.read(out / record)
    elif taken := [name for name in names if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} would be overwritten. Choose another --out.")
