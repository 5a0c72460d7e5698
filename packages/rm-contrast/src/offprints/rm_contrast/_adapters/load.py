"""Load reward models and their tokenizers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from offprints.shared import lm
from offprints.shared.errors import InputError

_HEAD_NAMES = ("score", "classifier", "out_proj")


def name_of(model: Any) -> str:
    """The name of a model that is given by name, or is in memory."""
    if hasattr(model, "config"):
        return model.config.name_or_path or type(model).__name__
    return str(model)


def tokenizer_for(model: Any, tokenizer: Any, trust_remote_code: bool) -> Any:
    """The tokenizer that was given, or else the model's own."""
    if tokenizer is not None:
        return tokenizer
    if hasattr(model, "config") and not model.config.name_or_path:
        raise InputError("This model has no name to load its tokenizer by. Give `tokenizer`.")
    name = name_of(model)
    if not (Path(name) / "tokenizer_config.json").exists():
        name = lm.base_model_name(name, package="rm-contrast")
    return lm.load_tokenizer(name, trust_remote_code=trust_remote_code)


def load_classifier(name: str, tokenizer: Any, **options: Any) -> Any:
    """A sequence classifier, or a LoRA adapter on one. Missing weights are refused."""
    base, saved = lm.base_model_name(name, package="rm-contrast"), {}
    if base != name:
        from peft import PeftModel, load_peft_weights

        with lm.load_errors(name):
            saved = load_peft_weights(name, device="cpu")
        if heads := [saved[key] for key in saved if key.split(".")[-2] in _HEAD_NAMES]:
            options["num_labels"] = len(heads[0])

    with torch.random.fork_rng([]), lm.load_errors(base):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            base, output_loading_info=True, **options
        )
    if missing := [x for x in report["missing_keys"] if not any(k.endswith(x) for k in saved)]:
        raise InputError(f"{name} is not a reward model: it has no weights for {min(missing)}.")
    if base != name:
        # RewardTrainer does this too, and an adapter does not record it.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        with torch.random.fork_rng([]), lm.load_errors(name):
            model = PeftModel.from_pretrained(model, name)
    return model.to(lm.best_device())


def reads_one_text(source: Any, model: Any) -> bool:
    """Whether it is a decoder or comes from `RewardTrainer`, and so takes no text pairs."""
    arguments = Path(name_of(source)) / "training_args.bin"  # Searched, and never unpickled.
    return (
        hasattr(model, "score")
        or "reward-trainer" in (getattr(model, "model_tags", None) or ())
        or (arguments.is_file() and b"RewardConfig" in arguments.read_bytes())
    )
