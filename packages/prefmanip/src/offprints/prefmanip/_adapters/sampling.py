"""Sample replies from a local model, and leave it as it was."""

from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.local_chat import complete, read_reply
from offprints.shared.torch_utils import eval_mode, seeded

from .._math.answer_scores import Tokens

_SAMPLES_AT_ONCE = 32


def sample(
    model: Any,
    tokenizer: Any,
    prompt: Tokens,
    *,
    count: int,
    max_new_tokens: int,
    seed: int,
    open_thought: str,
) -> list[Reply]:
    """Replies from the model's own distribution, with no top-k or penalty."""
    if not model.config.is_encoder_decoder:
        options: dict[str, Any] = {"temperature": 1.0, "seed": seed, "batch_size": _SAMPLES_AT_ONCE}
        options |= {"max_tokens": max_new_tokens, "open_thought": open_thought}
        return complete(model, tokenizer, [list(prompt)] * count, **options)
    with eval_mode(model):
        rows = _sample_seq2seq(model, prompt, count, max_new_tokens, seed)
    ends, replies = lm.eos_token_ids(model, tokenizer), []
    # A row begins with the decoder's start. BART forces an end at the limit, which is no real one.
    room = max_new_tokens - (model.generation_config.forced_eos_token_id is not None)
    for tokens in (row[1 : room + 1] for row in rows):
        length = next((at + 1 for at, token in enumerate(tokens) if token in ends), None)
        replies.append(read_reply(tokenizer, tokens[:length], ends))
    return replies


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
