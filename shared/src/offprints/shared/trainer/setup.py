"""From a recipe to the model, data and options that a trainer takes, cheapest checks first."""

import dataclasses
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from .. import lm
from ..errors import InputError
from ..io.cache import content_key
from ..io.identity import path_key
from ..lm.prompts import DATE
from .data import (
    TEMPLATE_COLUMNS,
    TEXT_COLUMNS,
    as_chat,
    has_splits,
    is_file,
    load_pairs,
    read_pairs,
)
from .hardware import check_memory, machine_settings
from .policy import PolicySource
from .recipe import Recipe, Sources

Pairs = Dataset | IterableDataset


@dataclass(frozen=True)
class Setup:
    """A trainer's ingredients.

    Attributes:
        policy: The model, whose weights are not yet loaded.
        settings: The options for the trainer's configuration, completed for this machine.
        key: Changes with the recipe, the data and the model's files, but not with the machine.
        released_key: What release 0.1 stored for this run, if that key can be trusted. It knew a
            model's files by their size and time of change, and no Hub model or stream at all.
        is_identified: False if the data streams from the Hub, where the key cannot see a change.
    """

    policy: PolicySource
    train: Pairs
    held_out: Pairs | None
    peft_config: Any
    settings: dict[str, Any]
    key: str
    released_key: str | None
    is_identified: bool


def set_up(
    recipe: Recipe, *, package: str, ignore_size: bool = False, copies: int | None = None
) -> Setup:
    """Check what a recipe names.

    Args:
        recipe: The model, data and options.
        package: The one whose extras a message may point to.
        ignore_size: Do not refuse a model that seems too large.
        copies: How often the weights will be in memory, if not as often as training needs.
    """
    lm.silence_logs()
    datasets.disable_progress_bars()
    train, held_out = _load_data(recipe.sources, recipe.training)
    chosen = {name: value for name, value in recipe.training.items() if name != "model_init_kwargs"}

    if size := chosen.get("per_device_train_batch_size"):
        chosen.setdefault("per_device_eval_batch_size", size)

    policy = PolicySource(recipe, package)
    if not isinstance(next(iter(train))["chosen"], str) and not policy.tokenizer.chat_template:
        raise InputError(f"{policy.name} has no chat template. Use plain text, or a chat model.")
    _limit_length(chosen, policy)
    if not isinstance(next(iter(train))["chosen"], str):  # So that the result holds the date.
        chosen["chat_template_kwargs"] = {
            "date": DATE,
            **(chosen.get("chat_template_kwargs") or {}),
        }
    if precision := policy.mixed_precision(chosen):
        chosen[precision] = True
    weight_bytes = policy.weight_bytes(copies)
    if not ignore_size:
        check_memory(policy.name, weight_bytes, chosen)

    tokens = _batch_tokens(train, chosen)
    settings = machine_settings(chosen, policy.meta_model, tokens=tokens, weight_bytes=weight_bytes)
    key, released_key = _keys(recipe, policy, train, held_out)
    is_identified = all(path.is_dir() for path in _streamed(recipe.sources))
    return Setup(
        policy, train, held_out, policy.new_adapter(), settings, key, released_key, is_identified
    )


def _load_data(sources: Sources, training: dict[str, Any]) -> tuple[Pairs, Pairs | None]:
    def load(source: str, split: str) -> Pairs:
        if not is_file(source):
            config, streaming = sources.dataset_config, sources.dataset_streaming
            pairs = load_pairs(source, split=split, config=config, streaming=streaming)
        elif sources.dataset_streaming:
            raise InputError(
                f"{source}: `dataset_streaming` is for data sets; a file is read whole."
            )
        else:
            pairs = read_pairs(source, drop_bad_rows=training.get("drop_bad_rows", False))
        return as_chat(pairs) if sources.chat else pairs

    is_split = has_splits(sources.dataset_name)
    if not is_split and (sources.dataset_train_split != "train" or sources.dataset_config):
        raise InputError(
            f"{sources.dataset_name} has no `dataset_train_split` or `dataset_config` to choose."
        )
    held_out = sources.eval_data
    if held_out is None and (
        training.get("eval_strategy", "no") != "no" or training.get("do_eval")
    ):
        if not is_split:
            raise InputError("`eval_strategy` and `do_eval` need held-out pairs. Give --eval-data.")
        held_out = sources.dataset_name
    train = load(sources.dataset_name, sources.dataset_train_split)
    return train, load(held_out, sources.dataset_test_split) if held_out else None


def _limit_length(chosen: dict[str, Any], policy: PolicySource) -> None:
    limit = lm.max_positions(policy.meta_model)
    if limit and (chosen.setdefault("max_length", min(1024, limit)) or 0) > limit:
        raise InputError(
            f"`max_length` is {chosen['max_length']}, but {policy.name} has {limit} positions. "
            "Lower it."
        )


def _batch_tokens(train: Pairs, chosen: dict[str, Any]) -> int:
    """A generous guess, from the longest of the first rows at three characters a token."""
    longest = max(
        len(str(row.get("prompt"))) + max(len(str(row["chosen"])), len(str(row["rejected"])))
        for row in islice(train, 1000)
    )
    length = min(longest // 3, chosen.get("max_length") or longest)
    return 2 * chosen.get("per_device_train_batch_size", 8) * length


def _streamed(sources: Sources) -> list[Path]:
    names = (sources.dataset_name, sources.eval_data) if sources.dataset_streaming else ()
    return [Path(name) for name in names if name]


def _keys(recipe: Recipe, policy: PolicySource, *splits: Pairs | None) -> tuple[str, str | None]:
    files = [policy.source_key(name) for name in policy.names]
    files += [path_key(path) for path in _streamed(recipe.sources) if path.is_dir()]
    rows = [
        content_key([row.get(name) for name in TEXT_COLUMNS + TEMPLATE_COLUMNS])
        for split in splits
        if isinstance(split, Dataset)
        for row in split
    ]
    # Neither where the run is stored nor which checkpoint it resumes from makes it another run.
    training = {**recipe.training, "output_dir": None, "resume_from_checkpoint": None}
    options = dataclasses.replace(recipe, training=training)
    stamps = [lm.files_stamp(name) for name in policy.names]
    is_trusted = all(stamps) and not recipe.sources.dataset_streaming
    model = dataclasses.replace(recipe.model, dtype=recipe.model.dtype or "float32")
    released = content_key(dataclasses.replace(options, model=model), stamps, rows)
    return content_key(options, files, rows), released if is_trusted else None
