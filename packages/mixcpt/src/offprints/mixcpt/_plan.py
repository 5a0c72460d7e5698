"""Which stages a run trains, and with what, settled before the first one starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, first_line
from offprints.shared.trainer.hardware import check_memory

from ._options import CONFIGS, checked, stage_settings
from ._stages import TRAINED_ON

Options = Mapping[str, Any] | None


def stage_options(
    every_stage: Options, own: Mapping[str, Options], weights: Mapping[str, float]
) -> dict[str, dict[str, Any]]:
    """The user's options for each trained stage that there is data for."""
    options = {}
    for stage, config in CONFIGS.items():
        if TRAINED_ON.get(stage, "domain") in weights:
            shared = checked(every_stage, config, "every_stage")
            options[stage] = shared | checked(own[stage], config, stage)
        elif own[stage]:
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
