"""From a recipe to the model, data and options that a trainer takes, cheapest checks first."""

import dataclasses
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file
from trl import get_peft_config, get_quantization_config

from .. import lm
from ..errors import InputError, missing_extra
from ..results import content_key
from ._data import as_chat, is_file, load_pairs, read_pairs
from ._hardware import check_memory, machine_settings
from ._recipe import Recipe, Sources

Pairs = Dataset | IterableDataset


@dataclass(frozen=True)
class Setup:
    """A trainer's ingredients.

    Attributes:
        settings: The options for its configuration, completed for this machine.
        key: Changes with the recipe, the data and a local model's files, but not with the machine.
    """

    name: str
    model: Any
    tokenizer: PreTrainedTokenizerBase
    train: Pairs
    held_out: Pairs | None
    peft_config: Any
    settings: dict[str, Any]
    key: str


def set_up(recipe: Recipe, *, package: str, ignore_memory: bool = False) -> Setup:
    """Load what a recipe names. `package` is the one whose extra `lora` brings PEFT."""
    lm.quieten()
    datasets.disable_progress_bars()
    train, held_out = _load_data(recipe.sources, recipe.training)

    name, chosen = str(recipe.model.model_name_or_path), dict(recipe.training)
    trust = {"trust_remote_code": recipe.sources.trust_remote_code}
    access = {**trust, "revision": recipe.model.model_revision or "main"}
    with lm.loading(name):
        adapter = find_adapter_config_file(name, revision=access["revision"])
    is_lora = bool(adapter or recipe.model.use_peft)
    if is_lora and (advice := missing_extra("peft", package=package, extra="lora")):
        raise InputError(advice)
    is_quantised = recipe.model.load_in_4bit or recipe.model.load_in_8bit
    if is_quantised and (advice := missing_extra("bitsandbytes", package=package, extra="qlora")):
        raise InputError(advice)
    if adapter and recipe.model.use_peft:
        raise InputError(f"{name} is an adapter, which is trained further. Leave out --lora.")
    base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else name
    base_access = trust if adapter else access

    outline = lm.outline_causal_lm(base, **base_access)
    has_tokenizer = not adapter or Path(adapter).with_name("tokenizer_config.json").exists()
    tokenizer = (
        lm.load_tokenizer(name, **access) if has_tokenizer else lm.load_tokenizer(base, **trust)
    )
    if not isinstance(next(iter(train))["chosen"], str) and not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template. Use plain text, or a chat model.")
    _limit_length(chosen, outline, name)
    weight_bytes = _weight_bytes(recipe, outline, is_lora)
    if not ignore_memory:
        check_memory(name, weight_bytes, chosen)

    options = {
        **_loading_options(recipe),
        **base_access,
        **(chosen.pop("model_init_kwargs", None) or {}),
    }
    model = lm.load_causal_lm(base, **options)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(
            model, name, is_trainable=True, revision=access["revision"]
        )
    tokens = _batch_tokens(train, chosen)
    settings = machine_settings(chosen, outline, tokens=tokens, weight_bytes=weight_bytes)
    key = _key(recipe, train, held_out)
    return Setup(
        name, model, tokenizer, train, held_out, get_peft_config(recipe.model), settings, key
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

    held_out = sources.eval_data
    if held_out is None and training.get("eval_strategy", "no") != "no":
        if is_file(sources.dataset_name):
            raise InputError("`eval_strategy` needs pairs to evaluate on. Give --eval-data.")
        held_out = sources.dataset_name
    train = load(sources.dataset_name, sources.dataset_train_split)
    return train, load(held_out, sources.dataset_test_split) if held_out else None


def _limit_length(chosen: dict[str, Any], outline: PreTrainedModel, name: str) -> None:
    limit = getattr(outline.config.get_text_config(), "max_position_embeddings", None)
    if limit and (chosen.setdefault("max_length", min(1024, limit)) or 0) > limit:
        raise InputError(
            f"`max_length` is {chosen['max_length']}, but {name} has {limit} positions. Lower it."
        )


def _loading_options(recipe: Recipe) -> dict[str, Any]:
    options = {
        "dtype": recipe.model.dtype,
        "attn_implementation": recipe.model.attn_implementation,
        "quantization_config": get_quantization_config(recipe.model),
    }
    return {name: value for name, value in options.items() if value is not None}


def _weight_bytes(recipe: Recipe, outline: PreTrainedModel, is_lora: bool) -> float:
    options = recipe.model
    size = getattr(torch, str(options.dtype), torch.bfloat16).itemsize
    size = 0.5 if options.load_in_4bit else 1 if options.load_in_8bit else size
    # Weights, gradients, Adam's two moments, and the reference unless it is precomputed.
    copies = 1 if is_lora else 4 if recipe.training.get("precompute_ref_log_probs") else 5
    return outline.num_parameters() * size * copies


def _batch_tokens(train: Pairs, chosen: dict[str, Any]) -> int:
    """A generous guess, from the longest of the first rows at three characters a token."""
    longest = max(
        len(str(row.get("prompt"))) + max(len(str(row["chosen"])), len(str(row["rejected"])))
        for row in islice(train, 1000)
    )
    length = min(longest // 3, chosen.get("max_length") or longest)
    return 2 * chosen.get("per_device_train_batch_size", 8) * length


def _key(recipe: Recipe, *splits: Pairs | None) -> str:
    folder = Path(str(recipe.model.model_name_or_path))
    weights = [path for path in sorted(folder.glob("*")) if path.suffix in (".safetensors", ".bin")]
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weights]
    rows = [
        content_key(row)
        for split in splits
        if isinstance(split, Dataset)
        for row in split.select_columns(
            sorted({"prompt", "chosen", "rejected"} & set(split.column_names))
        )
    ]
    # Neither where the run is stored nor which checkpoint it resumes from makes it another run.
    training = {**recipe.training, "output_dir": None, "resume_from_checkpoint": None}
    return content_key(dataclasses.replace(recipe, training=training), files, rows)
