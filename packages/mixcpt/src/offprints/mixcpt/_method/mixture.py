"""The knowledge mixture: documents, instructions and preferences as one stream of plain text.

The rows pass through memory a few at a time into Arrow files. Only their indices are shuffled
and repeated.
"""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.pairs import TEMPLATE_COLUMNS
from offprints.shared.progress import progress_bar
from offprints.shared.validate import check_float, check_limit

from .._adapters.rows import Kind, Reader, Row, plain_text
from .._adapters.sources import Source
from .limits import MOST

KINDS: tuple[Kind, ...] = get_args(Kind)
BATCH_CHARACTERS = 2**22
_FORMAT = {"format": "mixcpt/rows", "version": "2"}
_DIALOGUE_COLUMNS = {
    "domain": (),
    "instructions": ("prompt", "completion", *TEMPLATE_COLUMNS),
    "preferences": ("prompt", "chosen", "rejected", *TEMPLATE_COLUMNS),
}


@dataclass(frozen=True)
class Share:
    """One source's part in a mixture.

    Attributes:
        rows: How many valid rows it has.
        skipped: How many others: blank documents, and bad rows if those are dropped.
        weight: How often each row is used, on average.
        samples: How many texts it puts into the mixture.
        characters: Their summed length.
    """

    rows: int
    skipped: int
    weight: float
    samples: int
    characters: int


@public
@dataclass(frozen=True)
class Mixture:
    """The text for stage 1, and the rows in it that stage 2 can choose from.

    Attributes:
        dataset: The shuffled samples, as `text` and `source`. The trainer ends each with the
            tokenizer's end token.
        instructions: Those that are in the mixture, as `prompt` and `completion` in TRL's
            conversational form, with their `origin` and any `tools`. None if there are none.
        preferences: The same, as `prompt`, `chosen` and `rejected`.
        shares: For each source, its `rows`, how many were `skipped`, its `weight`, and its
            `samples` and their `characters`.
    """

    dataset: Dataset = field(repr=False)
    instructions: Dataset | None = field(repr=False)
    preferences: Dataset | None = field(repr=False)
    shares: dict[str, Share]


def mix(
    domain: Source,
    instructions: Source | None = None,
    preferences: Source | None = None,
    *,
    weights: Mapping[str, float] | None = None,
    seed: int = 0,
    text_column: str = "text",
    columns: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    limit: int | None = None,
    drop_bad_rows: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Mixture:
    """Shuffle domain documents together with general dialogues that have lost their template.

    A source is a file, a folder, a Hub data set as `"OWNER/NAME:CONFIG:SPLIT"`, a `Dataset` or any
    other iterable of dictionaries, or a list of these. None has to fit in memory.

    Args:
        domain: The documents.
        instructions: Queries with responses.
        preferences: Queries with a chosen and a rejected response. Only the first is mixed in.
        weights: How often each row of `"domain"`, `"instructions"` or `"preferences"` is used:
            2 is twice, and 0.25 a random quarter. By default each is used once.
        seed: For the order, and for the rows that a fraction picks.
        text_column: The column that holds a document.
        columns: The preferences' own names for prompt, chosen, rejected, system and tools.
        exclude: Patterns, as in `.gitignore`, for files to leave out of a folder.
        limit: Read no more than this many rows of each source.
        drop_bad_rows: Leave out, with a warning, rows that cannot be used. By default the first
            one is an error.
        folder: Where the rows are kept. By default, in a temporary folder until Python exits.
    """
    sources = {"domain": domain, "instructions": instructions, "preferences": preferences}
    reader = Reader(
        text_column=text_column,
        columns=columns,
        exclude=exclude,
        limit=limit,
        drop_bad_rows=drop_bad_rows,
    )
    weights = complete_weights(weights, sources)
    check_columns(columns, preferences)
    if folder is None:
        folder = tempfile.mkdtemp(prefix="mixcpt-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    skipped = copy_to_arrow(sources, reader, Path(folder))
    return assemble(Path(folder), skipped, weights, seed)


def complete_weights(
    weights: Mapping[str, float] | None, sources: Mapping[str, Any]
) -> dict[str, float]:
    """A weight for each source that is given."""
    given = [name for name in KINDS if sources[name] is not None]
    if "domain" not in given:
        raise InputError("`domain` is None. Give the documents to learn from.")
    for name, weight in (weights or {}).items():
        if name not in given:
            raise InputError(f"There is a weight for {name!r}, but only {', '.join(given)} to mix.")
        check_float(f"weights[{name!r}]", weight, above=0, most=10_000)
    return {name: float((weights or {}).get(name, 1)) for name in given}


def check_columns(columns: Mapping[str, str] | None, preferences: Source | None) -> None:
    """Refuse a mapping of columns that nothing would be read by."""
    if columns and preferences is None:
        raise InputError("`columns` is for the preferences, and there are none. Leave it out.")


def copy_to_arrow(sources: Mapping[str, Any], reader: Reader, folder: Path) -> dict[str, int]:
    """Copy each source's rows into `folder`, all or none, and count those that were skipped."""
    skipped = {}
    with ExitStack() as drafts, progress_bar() as bar:
        for kind in KINDS:
            if (source := sources[kind]) is None:
                continue
            rows = reader.documents(source) if kind == "domain" else reader.dialogues(source, kind)
            rows = bar.track(rows, description=f"Reading the {kind}")
            _write(rows, kind, drafts.enter_context(atomic_write(folder / f"{kind}.arrow")))
            skipped[kind] = reader.skipped
    return skipped


def assemble(
    folder: Path, skipped: Mapping[str, int], weights: Mapping[str, float], seed: int
) -> Mixture:
    """Repeat or subsample by weight, and shuffle, the rows that `copy_to_arrow` wrote."""
    texts, picks, shares, dialogues, offset = [], [], {}, {}, 0
    for kind, weight in weights.items():
        rows = Dataset.from_file(str(folder / f"{kind}.arrow"))
        check_limit(
            f"The number of samples of the {kind}", round(weight * len(rows)), MOST["samples"]
        )
        picked = _pick(len(rows), weight, np.random.default_rng([seed, KINDS.index(kind)]))
        size = int(rows.data.column("characters").to_numpy()[picked].sum())
        shares[kind] = Share(len(rows), skipped[kind], weight, len(picked), size)
        texts.append(rows.select_columns(["text", "source"]))
        picks.append(picked + offset)
        offset += len(rows)
        filled = [name for name in rows.column_names if rows.data[name].null_count < len(rows)]
        if columns := [name for name in _DIALOGUE_COLUMNS[kind] if name in filled]:
            dialogues[kind] = rows.select_columns(["origin", *columns]).select(np.unique(picked))
    order = np.random.default_rng([seed, len(KINDS)]).permutation(np.concatenate(picks))
    dataset = concatenate_datasets(texts).select(order)
    return Mixture(dataset, dialogues.get("instructions"), dialogues.get("preferences"), shares)


def _pick(count: int, weight: float, generator: np.random.Generator) -> np.ndarray:
    """`weight * count` row indices, whose numbers of repeats differ by at most one."""
    return np.resize(generator.permutation(count), max(1, round(weight * count)))


def _write(rows: Iterable[Row], kind: Kind, path: Path) -> None:
    columns = dict.fromkeys(("origin", "source", "text"), pa.string()) | {"characters": pa.int64()}
    columns |= dict.fromkeys(_DIALOGUE_COLUMNS[kind], pa.json_())  # A struct would mix their keys.
    schema = pa.schema(columns, metadata=_FORMAT)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        batch, size = [], 0
        for row in rows:
            text = row["text"] if kind == "domain" else plain_text(row)
            names = row.keys() & set(_DIALOGUE_COLUMNS[kind])
            row |= {name: json.dumps(row[name], ensure_ascii=False, default=str) for name in names}
            batch.append({**row, "source": kind, "text": text, "characters": len(text)})
            size += len(text)
            if size > BATCH_CHARACTERS:
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
                batch, size = [], 0
        if batch:
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
