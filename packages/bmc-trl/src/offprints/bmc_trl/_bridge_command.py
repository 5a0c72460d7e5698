"""The command `bmc-trl bridge`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators
from cyclopts.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from offprints.shared.cli.options import Seed
from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.io.text import read_text
from offprints.shared.progress import tracker

if TYPE_CHECKING:
    from ._bridge import Bridged

Fraction = Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))]

_EDITING = ("fraction", "verifier", "template_file", "seed", "editor_name")
_GENERATING = (*_EDITING, "editor", "max_new_tokens", "temperature")
# The flag that chooses a source of edits -> the others that go with it.
_SOURCES = {
    "corrected": ("original",),
    "function": (*_EDITING, "workers"),
    "endpoint": (*_GENERATING, "workers", "key_variable", "retries", "timeout"),
    "editor": (*_GENERATING, "batch_size", "trust_remote_code"),
}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Edits:
    """Where the edits come from.

    Args:
        editor: A Hugging Face chat model's name or folder; with --endpoint, the server's model.
        endpoint: The root of an OpenAI-compatible API, such as http://localhost:8000/v1.
        function: A Python editor, as FILE.py:NAME. It takes (prompt, chosen, rejected), or the
            instruction alone, and returns the edit.
        editor_name: A new name sets the cached replies aside, as after a change to --function.
        corrected: Use no editor, as this column holds a correction of each answer.
        original: The column that --corrected corrects: "original" if there is one, else "rejected".
        fraction: The share of rows to edit: all by default.
        verifier: Keep only edits that pass: last-number, or a function of (row, edit) as
            FILE.py:NAME.
        template_file: Your own instruction, with the fields {prompt}, {chosen} and {rejected}.
        max_new_tokens: The longest reply: 1024 by default.
        temperature: 0, which is greedy, by default.
        batch_size: Edits that a local model generates at once: 8 by default.
        workers: Calls under way at once: 4 for an endpoint, and 1 for a function.
        key_variable: The environment variable with the API key: OPENAI_API_KEY by default.
        retries: How often a failed request is repeated: 6 by default.
        timeout: Seconds that a request may take: 300 by default.
        seed: For the choice of rows, and a local model's sampling: 0 by default.
        trust_remote_code: Run the Python code that comes with the model.
    """

    editor: str | None = None
    endpoint: str | None = None
    function: str | None = None
    editor_name: str | None = None
    corrected: str | None = None
    original: str | None = None
    fraction: Fraction | None = None
    verifier: str | None = None
    template_file: Path | None = None
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    batch_size: PositiveInt | None = None
    workers: PositiveInt | None = None
    key_variable: str | None = None
    retries: NonNegativeInt | None = None
    timeout: PositiveFloat | None = None
    seed: Seed | None = None
    trust_remote_code: bool | None = None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of some flags, or of all, that are set."""
        flags = vars(self)
        return {name: flags[name] for name in names or flags if flags[name] is not None}

    def check(self) -> None:
        """Refuse flags that do not go together."""
        source = next((name for name in _SOURCES if name in self.given()), None)
        if source is None or (source == "endpoint" and not self.editor):
            raise InputError(
                "There is no editor. Give --editor MODEL (with --endpoint URL for a server), "
                "--function FILE.py:NAME, or --corrected COLUMN."
            )
        if extra := [name for name in self.given() if name not in (source, *_SOURCES[source])]:
            flag = extra[0].replace("_", "-")
            raise InputError(f"--{flag} has no meaning with --{source}. Leave one of them out.")


def bridge(
    *,
    data: str,
    out: Path,
    edits: Edits = Edits(),
    split: str | None = None,
    drop_bad_rows: bool = False,
    json: bool = False,
) -> None:
    """Replace each chosen answer by a small repair of the rejected one.

    Args:
        data: A file (JSONL, JSON, CSV, TSV, Parquet) with the columns prompt, chosen and rejected,
            or a Hugging Face data set.
        out: The folder for pairs.jsonl and the cache of replies. The same command resumes in it.
        split: The split of a data set: train by default.
        drop_bad_rows: Leave out rows that cannot be trained on, instead of stopping.
        json: Print the result as JSON.
    """
    edits.check()

    from ._files import check_free, write_pairs
    from ._report import report_bridging

    check_free(out, data)
    try:
        make = _from_corrections if edits.corrected else _from_editor
        bridged = make(edits, data, split, out / "cache", drop_bad_rows)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Finished edits are saved: the same command goes on.") from None
    summary = {
        "data": data,
        "editor": edits.editor or edits.function,
        "options": edits.given(*_EDITING, "max_new_tokens", "temperature", "original", "corrected"),
        "rows": len(bridged.rows),
        "counts": bridged.counts,
        "cached": bridged.cached,
    }
    write_pairs(out, bridged.rows, summary)
    report_bridging(summary, out, as_json=json)


def _from_corrections(edits: Edits, data: str, split: str | None, _: Path, drop: bool) -> "Bridged":
    from offprints.shared.io.records import column_name

    from ._bridge import as_pair, real_corrections
    from ._datasets import sound_pairs
    from ._files import read_rows

    def named(column: str) -> str:
        return column if column in rows[0] else column_name(column)

    corrected = str(edits.corrected)
    rows, places = read_rows(data, split=split, required=(column_name(corrected),))
    original = edits.original or ("original" if "original" in rows[0] else "rejected")
    names = {"original": named(original), "corrected": named(corrected)}
    pairs = [as_pair(row, place, **names) for row, place in zip(rows, places, strict=True)]
    return real_corrections(sound_pairs(pairs, places, drop=drop)[0])


def _from_editor(edits: Edits, data: str, split: str | None, cache: Path, drop: bool) -> "Bridged":
    from ._bridge import bridge_rows
    from ._checks import same_last_number
    from ._datasets import sound_pairs
    from ._editors import as_editor
    from ._files import read_rows
    from ._request import TEMPLATE, check_template

    rows, places = read_rows(data, split=split, required=("chosen", "rejected"))
    rows, places = sound_pairs(rows, places, drop=drop)
    template = read_text(edits.template_file) if edits.template_file else TEMPLATE
    check_template(template)
    verifier = same_last_number if edits.verifier == "last-number" else None
    if edits.verifier and not verifier:
        verifier = load_function(edits.verifier, "--verifier")

    seed, name = edits.seed or 0, edits.editor_name or edits.function
    editor = as_editor(
        _editor(edits), template=template, name=name, workers=edits.workers, seed=seed
    )
    with tracker("Bridging") as on_progress:
        return bridge_rows(
            rows,
            places,
            editor,
            fraction=edits.fraction or 1,
            verifier=verifier,
            cache=Cache(cache),
            seed=seed,
            on_progress=on_progress,
        )


def _editor(edits: Edits) -> Any:
    from offprints.shared import lm

    from ._editors import EndpointEditor, LocalEditor

    if edits.function:
        return load_function(edits.function, "--function")
    options = edits.given("max_new_tokens", "temperature")
    if edits.endpoint:
        options |= edits.given("key_variable", "retries", "timeout")
        return EndpointEditor(edits.endpoint, str(edits.editor), **options)
    lm.silence_logs()
    return LocalEditor(edits.editor, **options, **edits.given("batch_size", "trust_remote_code"))
