"""A model that is given by name or is in memory, and its tokenizer."""

from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.architecture import Kind
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.validate import check_choice


def name_of(model: Any) -> str:
    """The name of a model that is given by name, or is in memory."""
    if hasattr(model, "config"):
        return model.config.name_or_path or type(model).__name__
    return str(model)


def open_model(
    model: Any, tokenizer: Any, loading: LoadOptions, kind: Kind
) -> tuple[lm.Checkpoint | None, Any]:
    """A named model's checkpoint, or None for one in memory; and the given tokenizer or its own."""
    check_choice("dtype", loading.dtype or "float32", Dtype)
    if not hasattr(model, "config"):
        checkpoint = lm.Checkpoint(model, loading, package="rm-contrast", kind=kind)
        return checkpoint, tokenizer or checkpoint.tokenizer
    if loading.device or loading.dtype:
        raise InputError(
            f"{name_of(model)} is in memory, and keeps its `device` and `dtype`. Leave them out."
        )
    if tokenizer is None and not model.config.name_or_path:
        raise InputError("This model has no name to load its tokenizer by. Give `tokenizer`.")
    trust = loading.trust_remote_code
    return None, tokenizer or lm.load_tokenizer(name_of(model), trust_remote_code=trust)


def reads_one_text(source: Any, model: Any) -> bool:
    """Whether it is a decoder or comes from `RewardTrainer`, and so takes no text pairs."""
    arguments = Path(name_of(source)) / "training_args.bin"  # Searched, and never unpickled.
    return (
        hasattr(model, "score")
        or "reward-trainer" in (getattr(model, "model_tags", None) or ())
        or (arguments.is_file() and b"RewardConfig" in arguments.read_bytes())
    )
