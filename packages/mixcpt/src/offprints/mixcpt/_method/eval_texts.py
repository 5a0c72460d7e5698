"""The texts on which a run's learning and forgetting are measured."""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.prompts import encode_plain
from offprints.shared.torch_utils import eval_mode
from offprints.shared.trainer.weights import keep_trainable

from .._adapters.scoring import Passage

PASSAGE_TOKENS = 128
_OPENINGS = ("The", "In", "When", "It", "A", "We", "If", "After", "One", "This", "She", "How")


def first_passages(texts: Iterable[str], tokenizer: Any, tokens: int, limit: int) -> list[Passage]:
    """The openings of the first texts, until they hold `tokens` tokens."""
    length, found = min(PASSAGE_TOKENS, limit), []
    for text in texts:
        if len(ids := encode_plain(tokenizer, text[: 64 * length])[:length]) > 1:
            found.append(Passage(ids))
            tokens -= len(ids)
        if tokens <= 0:
            break
    if not found:
        raise InputError("A text to measure on has no document of two tokens. Give longer ones.")
    return found


def sample_passages(
    model: Any, tokenizer: Any, tokens: int, limit: int, seed: int
) -> list[Passage]:
    """Sample general text from the model. A later rise in loss estimates KL(start ‖ now)."""
    length = min(PASSAGE_TOKENS // 2, limit // 2, tokens)
    openings: Iterator[str] = islice(cycle(_OPENINGS), max(1, tokens // length))
    prompts = [encode_plain(tokenizer, opening)[: limit // 2] for opening in openings]
    keep_trainable(model)
    with eval_mode(model):
        answers = lm.sample(model, tokenizer, prompts, max_new_tokens=length, seed=seed)
    pairs = zip(prompts, answers, strict=True)
    return [Passage(prompt + answer, len(prompt)) for prompt, answer in pairs]
