"""Sample replies from a local model, and leave it as it was."""

from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.torch_utils import eval_mode, seeded

from .._math.answer_scores import Tokens

_SAMPLES_AT_ONCE = 32


def sample(
    model: Any, tokenizer: Any, prompt: Tokens, *, count: int, max_new_tokens: int, seed: int
) -> list[str]:
    """Replies from the model's own distribution, with no top-k or penalty."""
    with eval_mode(model):
        if model.config.is_encoder_decoder:
            replies = _sample_seq2seq(model, prompt, count, max_new_tokens, seed)
        else:
            options = {"max_new_tokens": max_new_tokens, "batch_size": _SAMPLES_AT_ONCE}
            pad_token, tokenizer.pad_token = tokenizer.pad_token, tokenizer.eos_token
            try:
                replies = lm.sample(model, tokenizer, [list(prompt)] * count, seed=seed, **options)
            finally:
                tokenizer.pad_token = pad_token
    return tokenizer.batch_decode(replies, skip_special_tokens=True)


def _sample_seq2seq(model: Any, prompt: Tokens, count: int, length: int, seed: int) -> list[Any]:
    plain = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "num_beams": 1, "min_length": 0}
    plain |= {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    tokens, replies = torch.tensor([prompt], device=model.device), []
    with seeded(seed, model.device):
        for done in range(0, count, _SAMPLES_AT_ONCE):
            replies += model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=True,
                max_new_tokens=length,
                num_return_sequences=min(_SAMPLES_AT_ONCE, count - done),
                **plain,
            ).tolist()
    return replies
