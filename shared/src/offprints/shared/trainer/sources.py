"""The training and held-out pairs that a recipe names: a file, a data set, or TRL's mixture."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset
from trl.scripts.utils import DatasetConfig

from ..errors import InputError
from ..io.pair_reader import PairReader, has_splits, is_file
from ..io.pairs import pair_layouts, with_prompt
from .data import load_split, read_dataset
from .recipe import Sources
from .tables import exact_rows, to_dataset

Pairs = Dataset | IterableDataset
_FILE_BUILDERS = ("json", "csv", "parquet")


def check_sources(sources: Sources, training: Mapping[str, Any]) -> None:
    """Refuse options that do not go together, before a model is looked at."""
    pair_layouts(sources.columns)
    if sources.datasets and sources.dataset_name:
        raise InputError("`datasets` and `dataset_name` both name the data. Leave one out.")
    if not sources.datasets and (sources.streaming or sources.test_split_size):
        raise InputError("`streaming` and `test_split_size` are for `datasets`. Leave them out.")
    fractions = [entry.fraction for entry in sources.datasets or () if entry.fraction is not None]
    if sources.streaming and (fractions or sources.test_split_size):
        raise InputError("A stream has no size for `fraction` or `test_split_size` to divide.")
    if fractions and (len(fractions) < len(sources.datasets or ()) or min(fractions) <= 0):
        raise InputError("Give each of the `datasets` a `fraction` above 0, or none of them.")
    is_split = bool(sources.dataset_name) and has_splits(sources.dataset_name)
    if not is_split and (sources.dataset_train_split != "train" or sources.dataset_config):
        name = sources.dataset_name or "`datasets`"
        raise InputError(f"{name} has no `dataset_train_split` or `dataset_config` to choose.")
    if _evaluates(training) and not (is_split or sources.eval_data or sources.test_split_size):
        raise InputError("`eval_strategy` and `do_eval` need held-out pairs. Give --eval-data.")
    for name in filter(None, (sources.dataset_name, sources.eval_data)):
        if is_file(name) and sources.dataset_streaming:
            raise InputError(f"{name}: `dataset_streaming` is for data sets; a file is read whole.")
        if is_file(name):
            Path(name).stat()


def load_sources(
    sources: Sources, training: Mapping[str, Any], *, has_template: bool
) -> tuple[Pairs, Pairs | None]:
    """The pairs to train on, and any to evaluate on."""
    chat = True if sources.chat is None and training.get("system") is not None else sources.chat
    reader = PairReader(chat, sources.columns, training.get("drop_bad_rows", False), has_template)

    def load(source: str, split: str) -> Pairs:
        entry = DatasetConfig(source, sources.dataset_config, split=split)
        return _load(reader, entry, streaming=sources.dataset_streaming)

    if sources.datasets:
        train = _mixture(
            [_load(reader, e, streaming=sources.streaming) for e in sources.datasets], sources
        )
    else:
        train = load(sources.dataset_name, sources.dataset_train_split)
    if sources.eval_data:
        return train, load(sources.eval_data, sources.dataset_test_split)
    if sources.test_split_size and isinstance(train, Dataset):
        parts = train.train_test_split(sources.test_split_size, seed=training.get("seed", 42))
        return parts["train"], parts["test"]
    return train, load(sources.dataset_name, sources.dataset_test_split) if _evaluates(
        training
    ) else None


def streamed_paths(sources: Sources) -> list[Path]:
    """The names of the sources that are streams."""
    names = [sources.dataset_name, sources.eval_data] if sources.dataset_streaming else []
    names += [entry.path for entry in sources.datasets or ()] if sources.streaming else []
    return [Path(name) for name in names if name]


def _evaluates(training: Mapping[str, Any]) -> bool:
    return training.get("eval_strategy", "no") != "no" or bool(training.get("do_eval"))


def _load(reader: PairReader, entry: DatasetConfig, *, streaming: bool) -> Pairs:
    files = entry.data_files if entry.path in _FILE_BUILDERS else entry.path
    files = [files] if isinstance(files, str) else files
    is_own = isinstance(files, list) and all(map(is_file, files)) and not entry.columns
    if is_own and (files == [entry.path] or all(Path(file).is_file() for file in files)):
        return to_dataset([pair for file in files for pair in reader.file(file)])
    options = {"data_dir": entry.data_dir, "data_files": entry.data_files}
    dataset = load_split(
        entry.path, config=entry.name, split=entry.split, streaming=streaming, **options
    )
    if missing := set(entry.columns or ()) - set(dataset.column_names or entry.columns or ()):
        raise InputError(f"{entry.path}: there is no column {min(missing)!r}.")
    return read_dataset(
        reader, dataset.select_columns(entry.columns) if entry.columns else dataset, entry.path
    )


def _mixture(parts: list[Any], sources: Sources) -> Pairs:
    """The parts in turn. With fractions, the first rows of each, so that none is repeated."""
    if len({isinstance(next(iter(part))["chosen"], str) for part in parts}) > 1:
        raise InputError("Some of the `datasets` are text and others conversations. Add --chat.")
    if shares := [entry.fraction for entry in sources.datasets or () if entry.fraction]:
        total = min(len(part) / share for part, share in zip(parts, shares, strict=True))
        parts = [part.take(round(share * total)) for part, share in zip(parts, shares, strict=True)]

    def rows() -> Any:
        yield from map(with_prompt, chain.from_iterable(map(exact_rows, parts)))

    return IterableDataset.from_generator(rows) if sources.streaming else to_dataset(list(rows()))
