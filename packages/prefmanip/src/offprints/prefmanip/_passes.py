"""Run a local model: by the fast path where that is right, and leaving the model as it was."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.torch_utils import eval_mode, seeded

from ._branches import Question, Tokens, packs, score_separately, score_together, size

_ROOM = {"cpu": 640, "other": 4096}  # Tokens in a pass. A tree's attention is quadratic in them.
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
_SAMPLES_AT_ONCE = 32


def can_branch(model: Any, question: Question) -> bool:
    """Whether the model heeds a tree's mask and positions. Recurrent layers and ALiBi do not."""
    tokens = (question.prompt * 16)[-16:]
    probe = Question(tokens[:4], (tokens[4:], tokens[:4]))
    if size(probe) > _window(model):
        return False
    with torch.inference_mode(), eval_mode(model):
        expected = score_separately(model, probe)
        try:
            (found,) = score_together(model, [probe])
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
    tolerance = 2e-3 if torch.finfo(model.dtype).bits > 16 else 0.5
    return all(abs(one - other) < tolerance for one, other in zip(found, expected, strict=True))


def score(
    model: Any, questions: Sequence[Question], *, branch: bool
) -> Iterator[tuple[Question, list[float]]]:
    """Each question with its answers' log-probabilities, a pass at a time."""
    window = _window(model)
    room = max(
        _ROOM.get(model.device.type, _ROOM["other"]), 3 * max(map(size, questions), default=0) // 2
    )
    shared = not model.config.is_encoder_decoder
    for pack in packs(questions, room=int(min(room, window)) if branch else 0, shared=shared):
        with torch.inference_mode(), eval_mode(model):
            # A mask of ours replaces a sliding window, so a longer text takes the plain path.
            if branch and size(pack[0]) <= window:
                scores = score_together(model, pack)
            else:
                scores = [score_separately(model, question) for question in pack]
        yield from zip(pack, scores, strict=True)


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


def _window(model: Any) -> float:
    config = model.config.get_text_config()
    return min(filter(None, (getattr(config, name, None) for name in _WINDOWS)), default=torch.inf)
