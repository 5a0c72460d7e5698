"""Sample from a model in batches."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    PreTrainedTokenizerBase,
)

from ..torch_utils import eval_mode, seeded
from .model_info import eos_token_ids, unwrap_model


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
    inner = unwrap_model(model)
    shipped = inner.generation_config
    ends = eos_token_ids(inner, tokenizer)
    drawing = {"do_sample": True, "top_k": 0, "top_p": top_p, "temperature": temperature}
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else (ends or [0])[0]
    plain = GenerationConfig(
        **(drawing if temperature else {}),
        max_new_tokens=max_new_tokens,
        eos_token_id=ends or None,
        pad_token_id=pad,
        use_cache=True,
    )

    # Qwen's multimodal models keep a batch's offsets, and would apply them to a later one.
    offsets = {part: part.rope_deltas for part in inner.modules() if "rope_deltas" in vars(part)}
    answers = []
    with seeded(seed, model.device), eval_mode(model):
        inner.generation_config = plain
        try:
            for start in range(0, len(prompts), batch_size):
                batch = _padded(prompts[start : start + batch_size], pad, model.device)
                tokens = model.generate(**batch, generation_config=plain)
                answers += tokens[:, batch["input_ids"].shape[1] :].tolist()
        finally:
            inner.generation_config = shipped
            for part, before in offsets.items():
                part.rope_deltas = before
    lengths = (
        next((i + 1 for i, token in enumerate(row) if token in ends), None) for row in answers
    )
    return [row[:length] for row, length in zip(answers, lengths, strict=True)]


def _padded(rows: Sequence[list[int]], pad: int, device: torch.device) -> dict[str, torch.Tensor]:
    width = max(map(len, rows))
    ids = [[pad] * (width - len(row)) + list(row) for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }
