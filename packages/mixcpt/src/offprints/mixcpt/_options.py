"""The options of the model and of each trained stage: checked, and completed with defaults."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl import ModelConfig

from offprints.shared.errors import InputError
from offprints.shared.trainer.hardware import machine_settings
from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.recipe import (
    Recipe,
    Sources,
    convert_option,
    read_yaml,
    refuse_pointless,
)

from ._config import MixCPTConfig
from ._dpo import FormatDPOConfig
from ._selection import length_limit

CONFIGS: dict[str, Any] = {"cpt": MixCPTConfig, "sft": MixCPTConfig, "dpo": FormatDPOConfig}
SECTIONS = ("model_options", "every_stage", *CONFIGS)

_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpt": {"learning_rate": 2e-5, "packing": True, "packing_strategy": "wrapped"},
    "sft": {"learning_rate": 2e-5, "alpha": 1.0},
    "dpo": {"learning_rate": 1e-6},
}
# Options that a run sets itself, or gives no meaning to.
_TAKEN = {
    *("model_name_or_path", "output_dir", "resume_from_checkpoint", "model_init_kwargs"),
    *("chat_template_path", "dataset_text_field", "dataset_kwargs", "trust_remote_code"),
    *("do_eval", "eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"),
    *("hub_token", "push_to_hub", "sync_ref_model", "assistant_only_loss"),
}
# The beginnings of options that cannot change the weights.
_INERT = (
    *(
        "teacher_cache",
        "ddp_",
        "logging_",
        "log_",
        "save_",
        "report_to",
        "run_name",
        "disable_tqdm",
    ),
    *("dataset_num_proc", "dataloader_num_workers", "dataloader_pin_memory"),
    *("gradient_checkpointing", "activation_checkpointing"),
)
_COUNTS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def read_sections(path: Path) -> dict[str, dict[str, Any]]:
    """The sections of a YAML file."""
    document = read_yaml(path)
    for name, section in document.items():
        if name not in SECTIONS or not isinstance(section, dict | None):
            raise InputError(
                f"{path}: {name!r} is no section. Put options, indented, under "
                f"{', '.join(f'`{known}:`' for known in SECTIONS)}."
            )
    return {name: section or {} for name, section in document.items()}


def checked(options: Mapping[str, Any] | None, owner: Any, section: str) -> dict[str, Any]:
    """Options that `owner` has, each of its type."""
    fields = {field.name: field for field in dataclasses.fields(owner) if field.init}
    known = [name for name in fields if name not in _TAKEN]
    converted = {}
    for name, value in (options or {}).items():
        if name not in known:
            close = name not in _TAKEN and difflib.get_close_matches(str(name), known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise InputError(f"{section}: {name!r} is not a supported option. {fix}")
        value = str(value) if isinstance(value, Path) else value
        converted[name] = convert_option(value, fields[name].type, f"{section}: {name}")
        allowed = fields[name].metadata.get("choices") if name == "packing_strategy" else None
        if allowed and value not in allowed:
            raise InputError(f"{section}: {name} is {value!r}. Use one of {', '.join(allowed)}.")
        if name in _COUNTS and converted[name] < 1:
            raise InputError(f"{section}: {name} is {value}. Use 1 or more.")
    is_model = owner is ModelConfig
    refuse_pointless(converted if is_model else {}, {} if is_model else converted, section)
    return converted


def decisive(options: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Those options that the weights can depend on, with their section in their names."""
    return {f"{section}'s {k}": v for k, v in options.items() if not k.startswith(_INERT)}


def model_source(name: str | Path, options: Mapping[str, Any], *, trust: bool) -> PolicySource:
    """A model or an adapter, whose weights are not loaded yet."""
    # An adapter remembers where its base is, and must find it from any working directory.
    place = str(Path(name).resolve()) if Path(name).is_dir() else str(name)
    config = ModelConfig(model_name_or_path=place, **options)
    return PolicySource(Recipe(Sources(trust_remote_code=trust), config, {}), "mixcpt")


def stage_settings(
    stage: str, chosen: Mapping[str, Any], source: PolicySource, *, is_lora: bool, seed: int
) -> dict[str, Any]:
    """All that a stage's configuration is given, on this machine."""
    defaults = {
        **_DEFAULTS[stage],
        "learning_rate": _DEFAULTS[stage]["learning_rate"] * (10 if is_lora else 1),
        "num_train_epochs": 1,
        "seed": seed,
        "logging_first_step": True,
        "logging_steps": 0.005,  # A share of the stage: at most 200 logs.
    }
    if chosen.get("save_strategy", "steps" if "save_steps" in chosen else "no") == "no":
        defaults |= {"save_strategy": "no", "save_total_limit": 2}
    length = length_limit(chosen.get("max_length"), source.meta_model)
    tokens = length * chosen.get("per_device_train_batch_size", 8) * (2 if stage == "dpo" else 1)
    settings = {**defaults, **chosen, "max_length": length}
    return machine_settings(
        settings, source.meta_model, tokens=tokens, weight_bytes=source.weight_bytes()
    )
