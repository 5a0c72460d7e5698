"""Bridging for Hugging Face data sets."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset, Json

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.cache import Cache
from offprints.shared.io.pairs import TEXT_COLUMNS
from offprints.shared.progress import tracker
from offprints.shared.trainer.tables import exact_rows, to_dataset

from .._method.bridge import (
    Verifier,
    bridge_rows,
    correction_places,
    correction_to_pair,
    drop_unchanged,
)
from .._method.request import TEMPLATE, Row, check_template
from .editors import AnyEditor, as_editor
from .rows import fill_missing_columns, read_pairs

logger = logging.getLogger(__name__)


def bridge(
    dataset: Dataset | Iterable[Mapping[str, Any]],
    editor: AnyEditor,
    *,
    columns: Mapping[str, str] | None = None,
    fraction: float = 1.0,
    verifier: Verifier | None = None,
    cache: str | os.PathLike[str] | None = None,
    editor_name: str | None = None,
    template: str = TEMPLATE,
    workers: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Replace each chosen answer by the editor's smallest repair of the rejected one.

    Each edit is checked, and a row whose edit fails keeps its original pair.

    Args:
        dataset: Pairs with `prompt`, `chosen` and `rejected`, or in another of the usual shapes.
        editor: A `LocalEditor`, an `EndpointEditor`, a `ResamplingEditor`, or a function that
            returns the edit. A function of one argument is given the filled template, and one of
            three arguments the prompt, the chosen answer and the rejected one, as text.
        columns: Your own names for prompt, chosen, rejected, system and tools.
        fraction: The share of rows to edit. A larger one includes the rows of a smaller one.
        verifier: Called as `verifier(row, edit)`. It returns whether the edit is right.
        cache: A folder that keeps each reply as it arrives, so that a rerun asks only for the rest.
        editor_name: Names this version of a server, or of a function that reaches outside itself.
            Their replies then stay in the cache after a finished run. Change it when they change.
        template: The editor's instruction, with the fields `{prompt}`, `{chosen}` and `{rejected}`.
        workers: How many threads call the editor: 8 for an endpoint, and 1 otherwise.
        seed: For the choice of rows, and for a local model's sampling.

    Returns:
        The same rows in the same order, with two more columns: `original_chosen`, and
        `bridge_status`, which is `"edited"` or says why not.
    """
    check_template(template)
    wrapped = as_editor(
        editor, template=template, verifier=verifier, name=editor_name, workers=workers, seed=seed
    )
    rows, places = read_pairs(*dataset_rows(dataset, "dataset"), columns=columns)
    _to_dataset(rows, dataset)  # Refuse what cannot be stored before any edit is paid for.
    store = None if cache is None else Cache(Path(cache))
    with tracker("Bridging") as on_progress:
        bridged = bridge_rows(
            rows,
            places,
            wrapped,
            fraction=fraction,
            verifier=verifier,
            cache=store,
            seed=seed,
            on_progress=on_progress,
        )
    failed = {kind: n for kind, n in bridged.counts.items() if kind not in ("edited", "skipped")}
    if failed:
        kinds = ", ".join(f"{count} {kind}" for kind, count in failed.items())
        logger.warning("Rows that keep their original pair, as the edit failed: %s.", kinds)
    if bridged.failure:
        logger.warning("%s", bridged.failure)
    return _to_dataset(bridged.rows, dataset)


def from_corrections(
    dataset: Dataset | Iterable[Mapping[str, Any]],
    *,
    original: str = "original",
    corrected: str = "corrected",
) -> Dataset:
    """Make pairs of answers and their corrections, which already differ little and need no editor.

    Args:
        dataset: Rows with a `prompt` and the two columns.
        original: The column that becomes `rejected`.
        corrected: The column that becomes `chosen`.

    Returns:
        The pairs, without those whose correction is blank, or changes only the spaces at its ends.
    """
    rows, places = dataset_rows(dataset, "dataset")
    names = {"original": original, "corrected": corrected}
    pairs = [
        correction_to_pair(row, place, **names) for row, place in zip(rows, places, strict=True)
    ]
    bridged = drop_unchanged(read_pairs(pairs, correction_places(places, **names))[0])
    if unchanged := bridged.counts.get("unchanged"):
        logger.warning("Rows left out, as their correction changes nothing: %d.", unchanged)
    return _to_dataset(bridged.rows, dataset)


def dataset_rows(dataset: Any, name: str) -> tuple[list[Row], list[str]]:
    """The rows of a data set, and their locations for error messages, such as "dataset, row 3"."""
    if isinstance(dataset, IterableDataset | Mapping | str | os.PathLike):
        raise InputError(
            f"`{name}` is a {type(dataset).__name__}. Give one split as a Dataset, or a list."
        )
    rows = list(exact_rows(dataset) if isinstance(dataset, Dataset) else dataset)
    if not rows:
        raise InputError(f"{name}: there are no rows.")
    if not all(isinstance(row, Mapping) for row in rows):
        raise InputError(
            f"{name}: its rows are not dictionaries. Give a Dataset, or a list of rows."
        )
    return fill_missing_columns(rows), [f"{name}, row {index}" for index in range(len(rows))]


def _to_dataset(rows: Sequence[Row], source: Any) -> Dataset:
    """Rows as a data set. Columns such as labels and images keep their type in `source`."""
    try:
        table = to_dataset(rows)
    except TypeError as error:
        raise InputError(
            f"dataset: a column cannot be stored ({first_line(error)}). Give each column one type."
        ) from error
    for name, feature in source.features.items() if isinstance(source, Dataset) else ():
        found = table.features.get(name, feature)
        if name not in TEXT_COLUMNS and found != feature and not _holds_objects(feature):
            table = table.cast_column(name, feature)
    return table


def _holds_objects(feature: Any) -> bool:
    inner = getattr(feature, "feature", None)
    return isinstance(feature, dict | Json) or (inner is not None and _holds_objects(inner))
