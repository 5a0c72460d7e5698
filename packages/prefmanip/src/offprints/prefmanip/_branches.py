"""The log-probabilities of all answers to a prompt, in one pass of the model."""

import inspect
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

Tokens = tuple[int, ...]


@dataclass(frozen=True, order=True)
class Question:
    """A prompt's tokens, and those of each answer."""

    prompt: Tokens
    answers: tuple[Tokens, ...]


def score_separately(model: Any, question: Question) -> list[float]:
    """One forward pass for each answer. It is right for any architecture."""
    scores = []
    for answer in question.answers:
        if model.config.is_encoder_decoder:
            logits = model(
                input_ids=_tensor(model, [question.prompt]),
                decoder_input_ids=_tensor(model, [(_start(model), *answer[:-1])]),
                use_cache=False,
            ).logits[0]
        else:
            tokens = (*question.prompt, *answer[:-1])
            logits = _logits(model, tokens, range(len(question.prompt) - 1, len(tokens)))
        scores.append(_picked(logits, range(len(answer)), answer).sum().item())
    return scores


def score_together(model: Any, questions: Sequence[Question]) -> list[list[float]]:
    """One forward pass for all answers to all the questions."""
    score = _score_blocks if model.config.is_encoder_decoder else _score_tree
    steps = iter(score(model, questions).tolist())
    return [[sum(next(steps) for _ in answer) for answer in each.answers] for each in questions]


def packs(questions: Sequence[Question], *, room: int, shared: bool) -> Iterator[list[Question]]:
    """Groups of at most `room` tokens, or of one question. A `shared` prefix counts once."""
    pack: list[Question] = []
    used = 0
    for question in sorted(questions, key=lambda each: (0 if shared else -len(each.prompt), each)):
        overlap = _overlap(pack[-1].prompt, question.prompt) if shared and pack else 0
        if pack and used + size(question) - overlap > room:
            yield pack
            pack, used, overlap = [], 0, 0
        pack.append(question)
        used += size(question) - overlap
    if pack:
        yield pack


def _overlap(one: Tokens, other: Tokens) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def size(question: Question) -> int:
    """The most tokens that a question adds to a pass."""
    return len(question.prompt) + sum(len(answer) - 1 for answer in question.answers)


def _score_tree(model: Any, questions: Sequence[Question]) -> Tensor:
    """A decoder reads the trie of all texts. A token sees its ancestors, at its own depth."""
    nodes: dict[tuple[int, int], int] = {}  # From (parent, token) to a place in the pass.

    def walk(node: int, tokens: Tokens) -> list[int]:
        path = [node]
        for token in tokens:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        return path

    readers, targets = [], []
    for question in questions:
        end = walk(-1, question.prompt)[-1]
        for answer in question.answers:
            readers += walk(end, answer[:-1])
            targets += answer

    sees = torch.eye(len(nodes), dtype=torch.bool)
    rows = sees.numpy()
    for (parent, _), node in nodes.items():
        if parent >= 0:
            rows[node] |= rows[parent]
    kept = {node: row for row, node in enumerate(dict.fromkeys(readers))}
    logits = _logits(
        model,
        [token for _, token in nodes],
        list(kept),
        attention_mask=_additive(model, sees[None]),
        position_ids=(sees.sum(dim=1) - 1)[None].to(model.device),
    )
    return _picked(logits, [kept[node] for node in readers], targets)


def _score_blocks(model: Any, questions: Sequence[Question]) -> Tensor:
    """T5 encodes a prompt once, and decodes its answers side by side, each blind to the others.

    Its positions are relative, so an answer scores the same wherever in the row it stands.
    """
    start = _start(model)
    inputs = [[t for answer in each.answers for t in (start, *answer[:-1])] for each in questions]
    width = max(map(len, inputs))
    sees = torch.eye(width, dtype=torch.bool).repeat(len(questions), 1, 1)
    for row, question in zip(sees, questions, strict=True):
        ends = list(accumulate(map(len, question.answers)))
        for first, end in zip([0, *ends], ends, strict=False):
            row[first:end, first:end] = True
    logits = model(
        input_ids=_padded(model, [each.prompt for each in questions]),
        attention_mask=_padded(model, [[1] * len(each.prompt) for each in questions]),
        decoder_input_ids=_padded(model, inputs),
        decoder_attention_mask=_additive(model, sees.tril()),
        use_cache=False,
    ).logits
    readers = [row * width + step for row, own in enumerate(inputs) for step in range(len(own))]
    targets = [token for each in questions for answer in each.answers for token in answer]
    return _picked(logits.flatten(0, 1), readers, targets)


def _logits(model: Any, tokens: Sequence[int], places: Sequence[int], **inputs: Tensor) -> Tensor:
    """A decoder's logits at some places. The others are not computed, if it knows how."""
    kept = _tensor(model, list(places))
    inputs["input_ids"] = _tensor(model, [tokens])
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "logits_to_keep" in inspect.signature(inner.forward).parameters:
        return model(**inputs, logits_to_keep=kept, use_cache=False).logits[0]
    return model(**inputs, use_cache=False).logits[0, kept]


def _picked(logits: Tensor, rows: Sequence[int], tokens: Sequence[int]) -> Tensor:
    return logits.float().log_softmax(dim=-1)[list(rows), list(tokens)].cpu().double()


def _additive(model: Any, sees: Tensor) -> Tensor:
    mask = torch.zeros(sees.shape, dtype=model.dtype)
    return mask.masked_fill_(~sees, torch.finfo(model.dtype).min)[:, None].to(model.device)


def _start(model: Any) -> int:
    start = model.generation_config.decoder_start_token_id
    return model.config.decoder_start_token_id if start is None else start


def _tensor(model: Any, values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, device=model.device)


def _padded(model: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    width = max(map(len, rows))
    return _tensor(model, [[*row, *[0] * (width - len(row))] for row in rows])
