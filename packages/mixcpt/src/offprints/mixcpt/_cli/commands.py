"""The work behind `mix` and `select`. Only `select` imports torch, inside its functions."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.output import check_outside
from offprints.shared.io.atomic import TEMPORARY
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import tracker

from .._adapters.rows import Reader, Row
from .._adapters.sources import named_paths
from .._method.formats import MIX, SELECT, write_jsonl
from .._method.mixture import KINDS, Share, mix

if TYPE_CHECKING:
    from offprints.shared.lm import ChatTemplate

    from .._method.selection import Rule

_MIXTURE_FILES = {
    "dataset": "mixture.jsonl",
    "instructions": "instructions.jsonl",
    "preferences": "preferences.jsonl",
}


def export_mixture(arguments: Mapping[str, Any], out: Path) -> dict[str, Share]:
    """Call `mix`, and write its three data sets and `mix.json`."""
    for path in (path for kind in KINDS for path in named_paths(arguments[kind])):
        check_outside(out, path)
    # In the output's folder, as the system's temporary one may be held in memory.
    scratch = tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=out, ignore_cleanup_errors=True)
    with scratch as folder:
        mixture = mix(**arguments, folder=folder)
        with replacing_files(out, last="mix.json", stale=_MIXTURE_FILES.values()) as draft:
            MIX.write(draft / "mix.json", mixture.shares)
            for part, name in _MIXTURE_FILES.items():
                if (rows := getattr(mixture, part)) is not None:
                    write_jsonl(draft / name, rows)
    return mixture.shares


def read_candidates(sources: Sequence[str], out: Path, **options: Any) -> list[Row]:
    """The rows to select from, once it is known that the result can be written."""
    for path in named_paths(sources):
        check_outside(out, path)
    return list(Reader(**options).dialogues(sources))


def load_for_scoring(
    name: str, loading: LoadOptions, template: str | None, **chat: Any
) -> "tuple[Any, ChatTemplate]":
    """A model on its device, and the chat template that it will be taught."""
    from offprints.shared import lm

    from .._adapters.template import template_settings, with_template

    model, tokenizer = lm.load_model(name, loading, package="mixcpt")
    with_template(tokenizer, template_settings(tokenizer, template))
    return model, lm.ChatTemplate(tokenizer, **chat, model=model)


def export_selection(
    model: Any,
    template: "ChatTemplate",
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

    selector = Selector(model, template, rule, length_limit(max_length, model), seed, out / "cache")
    with tracker("Scoring") as track:
        selection = selector.select(rows, keep, track)
    with replacing_files(out, last="select.json") as draft:
        SELECT.write(draft / "select.json", summary(selection))
        write_jsonl(draft / "selected.jsonl", selection.rows)
    return summary(selection)
