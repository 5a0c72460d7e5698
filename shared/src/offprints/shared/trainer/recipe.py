"""A TRL-style YAML file and a command's flags, sorted into what each part of a run needs."""

import dataclasses
import difflib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from trl import ModelConfig
from trl.scripts.utils import DatasetConfig

from ..errors import InputError, first_line
from ..io.text import read_text
from .config import PairConfig

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_NOT_IN_A_COMMAND = {
    "do_train": (False, "this command trains"),
    "do_predict": (True, "this command does not predict"),
    "num_train_epochs": (0, "that is no training"),
    "save_only_model": (True, "resuming needs the optimiser too"),
}


@dataclass(frozen=True)
class Sources:
    """Where the data comes from, and whose code may run. The names are TRL's, but for three."""

    dataset_name: str = ""
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    trust_remote_code: bool = False
    eval_data: str | None = None
    chat: bool | None = None
    columns: dict[str, str] | None = None
    datasets: list[DatasetConfig] | None = None
    streaming: bool = False
    test_split_size: float | None = None


@dataclass(frozen=True)
class Recipe:
    """All that describes a run.

    Attributes:
        sources: The data.
        model: TRL's options for loading the model and for LoRA.
        training: The options of the trainer's configuration that the user set.
    """

    sources: Sources
    model: ModelConfig
    training: dict[str, Any]


def read_recipe(
    path: Path | None, flags: Mapping[str, Any], config_class: type[PairConfig]
) -> Recipe:
    """Merge a YAML file with flags, which win where they are not None. Both use TRL's names."""
    owners = (Sources, ModelConfig, config_class)
    fields = {
        field.name: (owner, field)
        for owner in reversed(owners)
        for field in dataclasses.fields(owner)
        if field.init and field.name != "hub_token"  # A key belongs in HF_TOKEN, not in a file.
    }
    options: dict[type, dict[str, Any]] = {owner: {} for owner in owners}
    for name, value in read_yaml(path).items() if path else ():
        if name not in fields:
            close = difflib.get_close_matches(str(name), fields, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise InputError(f"{path}: {name!r} is not a supported option. {fix}")
        owner, field = fields[name]
        options[owner][name] = convert_option(value, field.type, f"{path}: {name}")
    for name, value in flags.items():
        if value is not None:
            options[fields[name][0]][name] = value

    if flags.get("dataset_name"):
        options[Sources].pop("datasets", None)
    for name, flag in (
        ("model_name_or_path", "model"),
        ("dataset_name", "data"),
        ("output_dir", "out"),
    ):
        is_mixture = name == "dataset_name" and options[Sources].get("datasets")
        if not (is_mixture or options[fields[name][0]].get(name)):
            raise InputError(f"--{flag} is missing. Give it, or `{name}` in a --config file.")
    refuse_pointless(options[ModelConfig], options[config_class], path)
    options[ModelConfig].setdefault("dtype", None)  # It then follows the device.
    return Recipe(
        Sources(**options[Sources]), ModelConfig(**options[ModelConfig]), options[config_class]
    )


def refuse_pointless(model: Mapping[str, Any], training: Mapping[str, Any], path: object) -> None:
    """Refuse options that would have no effect, or that make no sense in a command."""
    for name in model:
        if ("lora" in name or name == "use_dora") and "use_peft" not in model:
            raise InputError(f"{path}: {name!r} has no effect without `use_peft: true`.")
    if model.get("dtype", "auto") not in _DTYPES:
        raise InputError(f"{path}: dtype is {model['dtype']!r}. Use one of {', '.join(_DTYPES)}.")
    for name, (value, reason) in _NOT_IN_A_COMMAND.items():
        if name in training and training[name] == value:
            raise InputError(f"{path}: `{name}` is {value}, but {reason}. Remove it.")


def read_yaml(path: Path) -> dict[str, Any]:
    """The options in a YAML file."""
    text = read_text(path)
    try:
        # YAML 1.2, in which 5e-7 is a number and `no` is a word.
        document = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"{where}: this is not valid YAML ({problem}). Correct it.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path}: there are no options. Write one a line, such as `seed: 7`.")
    return document


def convert_option(value: Any, kind: Any, where: str) -> Any:
    """Hold a value to its option's type, with the leeway that TRL's own parser gives."""
    if isinstance(value, str) and list[str] in (kind, *typing.get_args(kind)):
        return [value]
    try:
        return TypeAdapter(kind).validate_python(value)
    except PydanticUserError:
        return value  # A type that only Transformers can check.
    except ValidationError as error:
        expected = error.errors()[0]["msg"].replace("Input", "It", 1)
        raise InputError(f"{where} is {value!r}. {expected}.") from error
