"""From a recipe to the model, data and options that a trainer takes, cheapest checks first."""

import dataclasses
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
from datasets import Dataset

from .. import lm
from ..errors import InputError
from ..io.cache import content_key
from ..io.identity import path_key
from ..io.pairs import TEMPLATE_COLUMNS, TEXT_COLUMNS
from ..lm.prompts import DATE
from .hardware import check_memory, machine_settings
from .policy import PolicySource
from .recipe import Recipe, Sources
from .sources import Pairs, check_sources, load_sources, streamed_paths
from .tables import exact_rows

# The fields of `Sources` that are in the keys of release 0.1.
_RELEASED_SOURCES = [field.name for field in dataclasses.fields(Sources)][:8]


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
    check_sources(recipe.sources, recipe.training)
    chosen = {name: value for name, value in recipe.training.items() if name != "model_init_kwargs"}

    if size := chosen.get("per_device_train_batch_size"):
        chosen.setdefault("per_device_eval_batch_size", size)

    policy = PolicySource(recipe, package)
    has_template = bool(policy.tokenizer.chat_template)
    train, held_out = load_sources(recipe.sources, recipe.training, has_template=has_template)
    if not isinstance(next(iter(train))["chosen"], str) and not has_template:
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
    is_identified = all(path.is_dir() for path in streamed_paths(recipe.sources))
    return Setup(
        policy, train, held_out, policy.new_adapter(), settings, key, released_key, is_identified
    )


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


def _keys(recipe: Recipe, policy: PolicySource, *splits: Pairs | None) -> tuple[str, str | None]:
    streams = streamed_paths(recipe.sources)
    files = [policy.source_key(name) for name in policy.names]
    files += [path_key(path) for path in streams if path.is_dir()]
    rows = [
        content_key([row.get(name) for name in TEXT_COLUMNS + TEMPLATE_COLUMNS])
        for split in splits
        if isinstance(split, Dataset)
        for row in exact_rows(split)
    ]
    # Neither where the run is stored nor which checkpoint it resumes from makes it another run.
    training = {**recipe.training, "output_dir": None, "resume_from_checkpoint": None}
    options = dataclasses.replace(recipe, training=training)
    key = content_key(options, files, rows)

    stamps = [lm.files_stamp(name) for name in policy.names]
    if streams or not all(stamps):
        return key, None
    sources = {name: getattr(recipe.sources, name) for name in _RELEASED_SOURCES}
    released = {
        "sources": sources | {"chat": bool(recipe.sources.chat)},
        "model": dataclasses.replace(recipe.model, dtype=recipe.model.dtype or "float32"),
        "training": training,
    }
    return key, content_key(released, stamps, rows)
