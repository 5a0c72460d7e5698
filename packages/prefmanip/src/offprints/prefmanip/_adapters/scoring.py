"""The log-probabilities of all answers to several prompts, in one forward pass where that is exact.

A decoder reads a prefix tree of all the texts. An encoder-decoder encodes each prompt once, and
decodes its answers side by side in one row, under a block-diagonal mask.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from offprints.shared.lm.prefix_tree import (
    MISFITS,
    PrefixTree,
    TreeLimits,
    additive_mask,
    is_exact,
    tree_limits,
    tree_obstacle,
)
from offprints.shared.lm.scoring import log_probs, logits_at, token_log_probs
from offprints.shared.torch_utils import eval_mode

from .._math.answer_scores import Tokens

_TOKENS_IN_A_PASS = {"cpu": 640, "other": 4096}  # A tree's attention is quadratic in them.


@dataclass(frozen=True, order=True)
class Question:
    """A prompt's tokens, and those of each answer."""

    prompt: Tokens
    answers: tuple[Tokens, ...]

    @property
    def size(self) -> int:
        """The most tokens that it adds to a pass."""
        return len(self.prompt) + sum(len(answer) - 1 for answer in self.answers)


def score(
    model: Any, questions: Sequence[Question], *, together: bool
) -> Iterator[tuple[Question, list[float]]]:
    """Each question with its answers' log-probabilities, in any order, a pass at a time.

    Args:
        model: It is left in the mode that it had.
        questions: Distinct ones.
        together: Let answers share passes, which needs `can_score_together`.
    """
    limits, is_decoder = tree_limits(model), not model.config.is_encoder_decoder
    usual = _TOKENS_IN_A_PASS.get(model.device.type, _TOKENS_IN_A_PASS["other"])
    largest = max((question.size for question in questions), default=0)
    room = min(limits.row, max(usual, 3 * largest // 2))
    groups: dict[str | None, list[Question]] = defaultdict(list)
    for question in questions:
        groups[_packing_group(question, limits) if together else None].append(question)
    for name, group in groups.items():
        for pack in pack_questions(group, room=room if name else 0, shared=is_decoder):
            with torch.inference_mode(), eval_mode(model):
                scores = score_together(model, pack) if name else [score_separately(model, *pack)]
            yield from zip(pack, scores, strict=True)


def _packing_group(question: Question, limits: TreeLimits) -> str | None:
    """Questions of one group can share a pass. One of no group needs a pass for each answer.

    LongRoPE rotates a whole row by its longest sequence, so sequences within the model's original
    context and those beyond it must stay apart.
    """
    lengths = [len(question.prompt) + len(answer) - 1 for answer in question.answers]
    if question.size > limits.row or max(lengths) > limits.window:
        return None
    if max(lengths) <= limits.rotary:
        return "short"
    return "long" if min(lengths) > limits.rotary else None


def pack_questions(
    questions: Sequence[Question], *, room: int, shared: bool
) -> Iterator[list[Question]]:
    """Groups of at most `room` tokens, or of one question. A `shared` prefix counts once."""
    ordered = sorted(questions)  # Makes neighbours of the prompts that share most.
    if not shared:  # The prompts are padded, so similar lengths go together.
        ordered.sort(key=lambda question: -len(question.prompt))
    pack: list[Question] = []
    used = 0
    for question in ordered:
        overlap = _common_prefix(pack[-1].prompt, question.prompt) if shared and pack else 0
        if pack and (not room or used + question.size - overlap > room):
            yield pack
            pack, used, overlap = [], 0, 0
        pack.append(question)
        used += question.size - overlap
    if pack:
        yield pack


def score_separately(model: Any, question: Question) -> list[float]:
    """One forward pass for each answer. It is right for any architecture."""
    scores = []
    for answer in question.answers:
        logits = _answer_logits(model, question.prompt, answer)
        scores.append(sum(token_log_probs(logits, answer).tolist()))
    return scores


def score_together(model: Any, questions: Sequence[Question]) -> list[list[float]]:
    """One forward pass for all answers to all the questions."""
    targets = [token for question in questions for answer in question.answers for token in answer]
    if model.config.is_encoder_decoder:
        token_scores = token_log_probs(_block_logits(model, questions), targets)
    else:
        logits, rows = _tree_logits(model, questions)
        token_scores = log_probs(logits)[rows, targets]
    steps = iter(token_scores.tolist())
    return [
        [sum(next(steps) for _ in answer) for answer in question.answers] for question in questions
    ]


def can_score_together(model: Any) -> bool:
    """Whether `score_together` gives on this model what `score_separately` does."""
    if not model.config.is_encoder_decoder:
        return tree_obstacle(model) is None
    # Blocks need relative positions. In half precision, rounding could hide that they are absolute.
    if model.dtype.itemsize < 4 and not hasattr(model.config, "relative_attention_num_buckets"):
        return False
    with torch.inference_mode(), eval_mode(model):
        try:
            return _follows_blocks(model)
        except torch.OutOfMemoryError:
            raise
        except MISFITS:
            return False


def _follows_blocks(model: Any) -> bool:
    """Decode two answers side by side, and compare the second with a pass of its own."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.get_input_embeddings().num_embeddings
    prompt, first, second = map(
        tuple, torch.randint(vocabulary, (3, 8), generator=generator).tolist()
    )

    def second_block(*answers: Tokens) -> Tensor:
        return log_probs(_block_logits(model, [Question(prompt, answers)])[len(first) :])

    expected = log_probs(_answer_logits(model, prompt, second))
    # As one block, the same tokens give what a model that ignores the mask would.
    unmasked = (*first[:-1], _decoder_start(model), *second)
    found = second_block(first, second)
    return is_exact(found, expected, model.dtype, controls=lambda: [second_block(unmasked)])


def _answer_logits(model: Any, prompt: Tokens, answer: Tokens) -> Tensor:
    """The logits that predict each token of one answer, from a plain teacher-forced pass."""
    if model.config.is_encoder_decoder:
        return model(
            input_ids=_padded(model, [prompt]),
            decoder_input_ids=_padded(model, [(_decoder_start(model), *answer[:-1])]),
            use_cache=False,
        ).logits[0]
    tokens = (*prompt, *answer[:-1])
    positions = range(len(prompt) - 1, len(tokens))
    return logits_at(model, positions, input_ids=_padded(model, [tokens]), use_cache=False)


def _tree_logits(model: Any, questions: Sequence[Question]) -> tuple[Tensor, list[int]]:
    """A decoder's logits where they are needed, and the row that predicts each answer's token."""
    tree, predictors = PrefixTree(), []
    for question in questions:
        end = tree.add(question.prompt)[-1]
        for answer in question.answers:
            predictors += [end, *tree.add(answer[:-1], after=end)]
    rows = {node: row for row, node in enumerate(dict.fromkeys(predictors))}
    logits = logits_at(model, list(rows), **tree.inputs(model.dtype, model.device), use_cache=False)
    return logits, [rows[node] for node in predictors]


def _block_logits(model: Any, questions: Sequence[Question]) -> Tensor:
    """An encoder-decoder's logits that predict each answer's token, answer after answer.

    T5's positions are relative, so an answer scores the same wherever in the row it stands.
    """
    start = _decoder_start(model)
    rows = [
        [token for answer in question.answers for token in (start, *answer[:-1])]
        for question in questions
    ]
    width = max(map(len, rows))
    visible = torch.eye(width, dtype=torch.bool).repeat(len(questions), 1, 1)
    for mask, question in zip(visible, questions, strict=True):
        ends = list(accumulate(map(len, question.answers)))
        for first, end in zip([0, *ends], ends, strict=False):
            mask[first:end, first:end] = True
    return logits_at(
        model,
        [index * width + step for index, row in enumerate(rows) for step in range(len(row))],
        input_ids=_padded(model, [question.prompt for question in questions]),
        attention_mask=_padded(model, [[1] * len(question.prompt) for question in questions]),
        decoder_input_ids=_padded(model, rows),
        decoder_attention_mask=additive_mask(visible.tril().to(model.device), model.dtype),
        use_cache=False,
    )


def _common_prefix(one: Tokens, other: Tokens) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _decoder_start(model: Any) -> int:
    start = model.generation_config.decoder_start_token_id
    return model.config.decoder_start_token_id if start is None else start


def _padded(model: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=model.device)
