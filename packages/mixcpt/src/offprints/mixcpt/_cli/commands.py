"""The work behind `mix` and `select`. Only `select` imports torch, inside its functions."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import tracker

from .._adapters.rows import Reader, Row
from .._adapters.sources import check_no_overlap, named_paths
from .._method.formats import MIX, SELECT, write_jsonl
from .._method.mixture import KINDS, Share, mix

if TYPE_CHECKING:
    from .._method.selection import Rule

_MIXTURE_FILES = {
    "dataset": "mixture.jsonl",
    "instructions": "instructions.jsonl",
    "preferences": "preferences.jsonl",
}


def export_mixture(arguments: Mapping[str, Any], out: Path) -> dict[str, Share]:
    """Call `mix`, and write its three data sets and `mix.json`."""
    inputs = [path for kind in KINDS for path in named_paths(arguments[kind])]
    _check_overwrite(out, "mix.json", MIX, list(_MIXTURE_FILES.values()), inputs)
    # Beside the output, as the system's temporary folder may be held in memory.
    near = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    scratch = tempfile.TemporaryDirectory(prefix=".mixcpt-", dir=near, ignore_cleanup_errors=True)
    with scratch as folder:
        mixture = mix(**arguments, folder=folder)
        with replacing_files(out, last="mix.json", stale=_MIXTURE_FILES.values()) as draft:
            MIX.write(draft / "mix.json", mixture.shares)
            for part, name in _MIXTURE_FILES.items():
                if (rows := getattr(mixture, part)) is not None:
                    write_jsonl(draft / name, rows)
    return mixture.shares


def read_candidates(sources: Sequence[str], out: Path, *, drop_bad_rows: bool) -> list[Row]:
    """The rows to select from, once it is known that the result can be written."""
    _check_overwrite(out, "select.json", SELECT, ["selected.jsonl"], named_paths(sources))
    return list(Reader(drop_bad_rows=drop_bad_rows).dialogues(sources))


def load_for_scoring(
    name: str, template: str | None, dtype: str, *, trust: bool, ignore_size: bool
) -> tuple[Any, Any]:
    """A model on the best device, and its tokenizer with the template."""
    from offprints.shared.lm import best_device
    from offprints.shared.trainer.hardware import check_memory

    from .._adapters.load import model_source
    from .._adapters.template import template_settings, with_template

    source = model_source(name, {"dtype": dtype}, trust=trust)
    if not ignore_size:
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
    from .._method.selection import Selector, length_limit, summary

    selector = Selector(
        model, tokenizer, rule, length_limit(max_length, model), seed, out / "cache"
    )
    with tracker("Scoring") as track:
        selection = selector.select(rows, keep, track)
    with replacing_files(out, last="select.json") as draft:
        SELECT.write(draft / "select.json", summary(selection))
        write_jsonl(draft / "selected.jsonl", selection.rows)
    return summary(selection)


def _check_overwrite(
    out: Path, record: str, kind: Format, names: list[str], inputs: list[Path]
) -> None:
    """Refuse to write over any files but those of an earlier call of the same command."""
    check_no_overlap(out, [out / name for name in names], inputs)
    if (out / record).exists():
        kind.read(out / record)
    elif taken := [name for name in names if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} would be overwritten. Choose another --out.")
