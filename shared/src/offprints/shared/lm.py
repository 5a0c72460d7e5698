"""Loading Hugging Face models, and sampling from them in batches."""

import hashlib
import inspect
import json
import sys
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from .borrowed import evaluating
from .errors import InputError, first_line, missing_extra
from .replies import Reply

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model")


def quieten() -> None:
    """Keep Transformers' advice out of a command's output, and its bars out of log files."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def best_device() -> torch.device:
    """The accelerator if there is one, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextmanager
def loading(name: str) -> Generator[None]:
    """Turn a failure to load `name` into one line."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model {name!r}: {first_line(error).rstrip('.')}. Give a Hugging Face "
            "model name, or a folder written by save_pretrained."
        ) from error


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """A model's tokenizer, with a padding token."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    tokenizer = cast(PreTrainedTokenizerBase, tokenizer)
    # Given no vocabulary, Transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise InputError(f"{name}: there is no tokenizer. Save it there with save_pretrained.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_causal_lm(name: str, **options: Any) -> PreTrainedModel:
    """A language model, in float32 unless `dtype` says otherwise."""
    return _load(AutoModelForCausalLM, name, "a causal language model", options)


def load_classifier(name: str, **options: Any) -> PreTrainedModel:
    """A sequence classifier, in float32 unless `dtype` says otherwise."""
    return _load(AutoModelForSequenceClassification, name, "a sequence classifier", options)


def outline_causal_lm(name: str, **options: Any) -> PreTrainedModel:
    """A language model without weights, to size up before it is downloaded or loaded."""
    trust = options.setdefault("trust_remote_code", False)
    with loading(name), torch.device("meta"):
        config = AutoConfig.from_pretrained(name, **options)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust)


def base_of(name: str, *, package: str) -> str:
    """The model under an adapter's folder, or else the name itself."""
    if not (path := Path(name) / "adapter_config.json").exists():
        return name
    if advice := missing_extra("peft", package=package, extra="lora"):
        raise InputError(f"{name} is an adapter, but {advice}")
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"].strip()
    except (ValueError, KeyError, TypeError, AttributeError):
        base = None
    if not base:
        raise InputError(f"{path}: it names no base model. Set `base_model_name_or_path`.")
    return base


def cache_name(model: Any) -> str:
    """What this release of Transformers calls the attention cache, in inputs and outputs."""
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    return "cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values"


def positions_of(model: Any) -> int | None:
    """How many tokens a model is made for, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def files_stamp(name: str) -> list[tuple[str, int, int]]:
    """Something that changes when a local model's files do. It is empty for a Hub name."""
    files = [path for path in Path(name).glob("*") if path.suffix in _MODEL_FILES]
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


def weights_digest(model: torch.nn.Module) -> str:
    """A hash of all of a model's weights, and of how its adapters are switched."""
    digest = hashlib.sha256()
    for layer in model.modules():
        if isinstance(is_off := getattr(layer, "disable_adapters", None), bool):
            switches = is_off, layer.active_adapters, getattr(layer, "scaling", None)
            digest.update(repr(switches).encode())
    for weight in model.parameters():
        digest.update(f"{weight.dtype} {tuple(weight.shape)}".encode())
        if not weight.is_meta:
            digest.update(weight.data.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:32]


def _load(auto: Any, name: str, kind: str, options: dict[str, Any]) -> Any:
    options = {"dtype": "float32", "trust_remote_code": False, **options}
    with loading(name):
        model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    if report["missing_keys"]:  # Transformers would fill them at random and carry on.
        raise InputError(
            f"{name} is not {kind}: it has no weights for {min(report['missing_keys'])}."
        )
    return model


def sample(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    *,
    max_new_tokens: int,
    seed: int,
    batch_size: int = 64,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> list[list[int]]:
    """One answer to each prompt, with its end token if it has one.

    It is drawn from the model's own distribution: any top-k, temperature or penalty that the model
    ships with is set aside. A `temperature` of 0 is greedy. The global random state is left alone.
    """
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    shipped = inner.generation_config
    ends = end_tokens(inner, tokenizer)
    drawing = {"do_sample": True, "top_k": 0, "top_p": top_p, "temperature": temperature}
    plain = GenerationConfig(
        **(drawing if temperature else {}),
        max_new_tokens=max_new_tokens,
        eos_token_id=ends or None,
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
    )

    answers = []
    with torch.random.fork_rng(range(torch.accelerator.device_count())):
        torch.manual_seed(seed)
        inner.generation_config = plain
        try:
            for start in range(0, len(prompts), batch_size):
                batch = tokenizer.pad(
                    {"input_ids": list(prompts[start : start + batch_size])},
                    padding_side="left",
                    return_attention_mask=True,
                    return_tensors="pt",
                ).to(model.device)
                tokens = model.generate(**batch, generation_config=plain)
                answers += tokens[:, batch["input_ids"].shape[1] :].tolist()
        finally:
            inner.generation_config = shipped
    lengths = (
        next((i + 1 for i, token in enumerate(row) if token in ends), None) for row in answers
    )
    return [row[:length] for row, length in zip(answers, lengths, strict=True)]


def reply(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[str],
    *,
    max_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> list[Reply]:
    """A chat model's reply to each message, in one batch. One that leaves no room is unfinished."""
    prompts: list[Any] = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            add_generation_prompt=True,
            return_dict=False,
            enable_thinking=False,
        )
        for message in messages
    ]
    positions = positions_of(model) or sys.maxsize
    rooms = [min(max_tokens, positions - len(prompt)) for prompt in prompts]
    ends = end_tokens(model, tokenizer)
    replies = [Reply("", finished=False)] * len(prompts)
    for room in {room for room in rooms if room > 0}:  # A long prompt must not cut its mates off.
        indices = [index for index, own in enumerate(rooms) if own == room]
        options = {"max_new_tokens": room, "seed": seed, "batch_size": len(indices)}
        with evaluating(model):
            batch = [prompts[index] for index in indices]
            answers = sample(model, tokenizer, batch, temperature=temperature, **options)
        for index, answer in zip(indices, answers, strict=True):
            finished = answer[-1] in ends
            text = tokenizer.decode(answer[:-1] if finished else answer, skip_special_tokens=True)
            replies[index] = Reply(str(text), finished)
    return replies


def end_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end a reply."""
    shipped = model.generation_config.eos_token_id
    tokens = [*(shipped if isinstance(shipped, list) else [shipped]), tokenizer.eos_token_id]
    return sorted({token for token in tokens if token is not None})
