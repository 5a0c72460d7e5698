"""The options of the model and of each trained stage: checked, and completed with defaults."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl import ModelConfig

from offprints.shared.errors import InputError, first_line
from offprints.shared.trainer.hardware import check_memory, machine_settings
from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.recipe import convert_option, read_yaml, refuse_pointless
from offprints.shared.validate import check_int, check_limit

from .._adapters.config import MixCPTConfig
from .._adapters.dpo import FormatDPOConfig
from .limits import MOST
from .selection import length_limit

Options = Mapping[str, Any] | None

CONFIGS: dict[str, Any] = {"cpt": MixCPTConfig, "sft": MixCPTConfig, "dpo": FormatDPOConfig}
SECTIONS = ("model_options", "every_stage", *CONFIGS)
TRAINED_ON = {"sft": "instructions", "dpo": "preferences"}

_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpt": {"learning_rate": 2e-5, "packing": True, "packing_strategy": "wrapped"},
    "sft": {"learning_rate": 2e-5, "alpha": 1.0},
    "dpo": {"learning_rate": 1e-6},
}
# Options that a run sets itself, or gives no meaning to.
_RESERVED = {
    *("model_name_or_path", "output_dir", "resume_from_checkpoint", "model_init_kwargs"),
    *("chat_template_path", "dataset_text_field", "dataset_kwargs", "trust_remote_code"),
    *("do_eval", "eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"),
    *("hub_token", "push_to_hub", "sync_ref_model", "assistant_only_loss"),
}
# Selection must see what SFT and DPO will, so these are arguments of the whole run.
_CHAT_OPTIONS = ("system", "chat_template_kwargs")
# Prefixes of the options that cannot change the trained weights.
_NOT_IN_KEY = (
    *("teacher_cache", "ddp_", "logging_", "log_", "save_"),
    *("report_to", "run_name", "disable_tqdm"),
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


def check_options(
    options: Mapping[str, Any] | None, config_class: Any, section: str
) -> dict[str, Any]:
    """Refuse options that `config_class` lacks, and convert the others to their field's type."""
    fields = {field.name: field for field in dataclasses.fields(config_class) if field.init}
    known = [name for name in fields if name not in _RESERVED]
    converted = {}
    for name, value in (options or {}).items():
        if name in _CHAT_OPTIONS:
            flag = name.replace("_", "-")
            raise InputError(f"{section}: {name!r} is for the whole run. Give it as --{flag}.")
        if name not in known:
            close = name not in _RESERVED and difflib.get_close_matches(str(name), known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise InputError(f"{section}: {name!r} is not a supported option. {fix}")
        value = str(value) if isinstance(value, Path) else value
        converted[name] = convert_option(value, fields[name].type, f"{section}: {name}")
        allowed = fields[name].metadata.get("choices") if name == "packing_strategy" else None
        if allowed and value not in allowed:
            raise InputError(f"{section}: {name} is {value!r}. Use one of {', '.join(allowed)}.")
        if name in _COUNTS:
            check_int(f"{section}: {name}", converted[name])
        if name in MOST and converted[name] is not None:
            check_limit(f"{section}: {name}", converted[name], MOST[name])
    is_model = config_class is ModelConfig
    refuse_pointless(converted if is_model else {}, {} if is_model else converted, section)
    return converted


def options_in_key(options: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The options that go into a stage's key, as they can change the weights, named by section."""
    return {f"{section}'s {k}": v for k, v in options.items() if not k.startswith(_NOT_IN_KEY)}


def stage_settings(
    stage: str, chosen: Mapping[str, Any], source: PolicySource, *, is_lora: bool, seed: int
) -> dict[str, Any]:
    """A stage's complete settings: the user's, the defaults, and those for this machine."""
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
    if precision := source.mixed_precision(chosen):
        settings[precision] = True
    return machine_settings(
        settings, source.meta_model, tokens=tokens, weight_bytes=source.weight_bytes()
    )


def stage_options(
    every_stage: Options, by_stage: Mapping[str, Options], weights: Mapping[str, float]
) -> dict[str, dict[str, Any]]:
    """The user's options for each trained stage that there is data for."""
    options = {}
    for stage, config in CONFIGS.items():
        if TRAINED_ON.get(stage, "domain") in weights:
            shared = check_options(every_stage, config, "every_stage")
            options[stage] = shared | check_options(by_stage[stage], config, stage)
        elif by_stage[stage]:
            raise InputError(f"There are options for {stage}, but no {TRAINED_ON[stage]} for it.")
    return options


def complete_settings(
    options: Mapping[str, Any],
    start: Any,
    loading: Mapping[str, Any],
    out: Path,
    *,
    seed: int,
    ignore_size: bool,
) -> dict[str, dict[str, Any]]:
    """Complete each stage's options, and refuse now what would fail after hours."""
    is_lora = bool(start.adapter or loading.get("use_peft"))
    if start.is_quantised and not is_lora:
        raise InputError("Quantised weights cannot be trained. Add an adapter, with `use_peft`.")
    if start.tokenizer.eos_token is None:
        raise InputError(f"{start.name}: the tokenizer has no end token to put between samples.")
    if not ignore_size:
        check_memory(start.name, start.weight_bytes(), options["cpt"])
    settings = {
        stage: stage_settings(stage, chosen, start, is_lora=is_lora, seed=seed)
        for stage, chosen in options.items()
    }
    for stage, complete in settings.items():
        try:
            CONFIGS[stage](str(out / stage), **complete)  # This also joins any other ranks.
        except ValueError as error:
            raise InputError(f"{stage}: {first_line(error)}") from error
    return settings
