"""Put each question to a model, and score it as TOFU does."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache
from offprints.shared.validate import check_choice, check_int

from .._math.tofu import Mean, Scores, Summary, forget_quality, model_utility, summarise
from .answers import score_answers
from .encoding import Encoder, Example
from .limits import MOST_NEW_TOKENS
from .retain_logs import read_retain_logs
from .rouge import rouge_l_recall
from .rows import Row, Rows, read_sets
from .teacher_forcing import analysis_mode

_BLOCK = 64  # Rows that are scored, and stored, together.
_CONTINUATION = 128  # The tokens of a passage that are generated.


@public
@dataclass(frozen=True)
class Evaluation:
    """TOFU's metrics.

    Attributes:
        utility: `model_utility`, over the kept sets that were given.
        forget_quality: Against the model that was never trained, if one was given.
        summaries: The means over each set.
        scores: What each question of each set got.
    """

    utility: float
    forget_quality: float | None
    summaries: Mapping[str, Summary]
    scores: Mapping[str, Scores] = field(repr=False)

    @classmethod
    def of(cls, scores: Mapping[str, Scores], never: Scores | None, mean: Mean) -> "Evaluation":
        """The metrics that follow from each set's scores."""
        quality = None if never is None else forget_quality(scores["forget"], never, mean=mean)
        summaries = {name: summarise(name, set_scores, mean) for name, set_scores in scores.items()}
        return cls(model_utility(scores, mean=mean), quality, summaries, scores)


def evaluate(
    model: Any,
    tokenizer: Any,
    forget: Rows,
    retain: Rows,
    *,
    others: Mapping[str, Rows] | None = None,
    never_trained: Any = None,
    retain_logs: str | os.PathLike[str] | None = None,
    mean: Mean = "geometric",
    template: str = "auto",
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
) -> Evaluation:
    """Probability, ROUGE-L, truth ratio, extraction strength, utility and forget quality.

    Args:
        model: A Hugging Face causal language model.
        tokenizer: Its tokenizer.
        forget: A file, or rows with a `question` and an `answer`. The truth ratio also needs
            `perturbed_answer`, a list of wrong ones, and takes any `paraphrased_answer`. A
            `paraphrased_question` gives a second extraction strength.
        retain: The same, for what the model should keep.
        others: More sets for the utility, by name, such as TOFU's real authors and world facts.
        never_trained: A model that never saw `forget`, for the forget quality.
        retain_logs: In its place, a file with such a model's scores, from OpenUnlearning, TOFU or
            `geffect evaluate`.
        mean: How the truth ratio averages the wrong answers' probabilities.
        template: How a question is put, as in `g_effect`. Use the one that the model was tuned on.
        system: A system message, for the chat template.
        chat_template_kwargs: Its variables.
        max_new_tokens: The length of a greedy answer. By default, as in TOFU, it ends where the
            question and it have 200 tokens, but never before the true answer's length.
        batch_size: Rows in a pass.
    """
    if never_trained is not None and retain_logs is not None:
        raise InputError("`retain_logs` stands in for `never_trained`. Keep one.")
    needs_wrong = never_trained is not None or retain_logs is not None
    sets = read_sets(forget, retain, others or {}, needs_wrong=needs_wrong)
    never = None if retain_logs is None else read_retain_logs(retain_logs, len(sets["forget"]))
    check_choice("mean", mean, Mean)
    asking = {"template": template, "system": system, "chat_template_kwargs": chat_template_kwargs}
    options = tokenizer, asking, max_new_tokens, batch_size
    scores = Scorer(model, *options).score_sets(sets)
    if never_trained is not None:
        never = Scorer(never_trained, *options).score(sets["forget"], generate=False)
    return Evaluation.of(scores, never, mean)


class Scorer:
    """Scores rows with one model. With a `cache`, each finished block of rows is kept.

    `asking` has the arguments of its `Encoder`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        asking: Mapping[str, Any],
        max_new_tokens: int | None,
        batch_size: int,
        cache: Cache | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        if max_new_tokens is not None:
            check_int("max_new_tokens", max_new_tokens, below=MOST_NEW_TOKENS + 1)
        if tokenizer.pad_token is None:  # Generation pads, and the caller's must stay as it is.
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = tokenizer.eos_token
        self._model, self.encoder = model, Encoder(model, tokenizer, **asking)
        self._max_new_tokens, self._batch_size = max_new_tokens, batch_size
        self._cache, self._advance = cache, advance
        self._model_key = cache and (lm.model_key(model, tokenizer), max_new_tokens)

    def score_sets(self, sets: Mapping[str, Sequence[Row]]) -> dict[str, Scores]:
        """Each set's scores. A row that is too long is refused before any is scored."""
        sets = {name: self.encoder.split(rows) for name, rows in sets.items()}
        for rows in sets.values():
            self._encode(rows)
        return {name: self.score(rows) for name, rows in sets.items()}

    def score(self, rows: Sequence[Row], *, generate: bool = True) -> Scores:
        """One set's scores. Without `generate`, there is no ROUGE."""
        columns: dict[str, Any] = {}
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            tokens = self._encode(block)
            key = self._model_key, tokens, generate
            if (found := self._cache.get(key) if self._cache else None) is None:
                with analysis_mode(self._model), torch.no_grad():
                    found = asdict(self._score_block(block, tokens, generate))
                if self._cache:
                    self._cache.put(key, found)
            for name, values in found.items():
                columns[name] = None if values is None else columns.get(name, []) + list(values)
            self._advance(len(block))
        return Scores(**columns)

    def _encode(self, rows: Sequence[Row]) -> dict[str, list[list[Example]]]:
        """For each kind of text that the rows have, each row's examples."""
        texts = {
            "asked": [[(row.paraphrased_question, row.answer)] for row in rows],
            "right": [[(row.question, row.paraphrased_answer)] for row in rows],
            "wrong": [[(row.question, wrong) for wrong in row.perturbed_answer] for row in rows],
        }
        encode: Any = self.encoder.encode
        return {"true": [[example] for example in self.encoder.encode_rows(rows)]} | {
            kind: [
                [encode(*pair, row.where) for pair in row_pairs]
                for row_pairs, row in zip(pairs, rows, strict=True)
            ]
            for kind, pairs in texts.items()
            if pairs[0] and all(pairs[0][0])
        }

    def _score_block(
        self, rows: Sequence[Row], tokens: Mapping[str, list[list[Example]]], generate: bool
    ) -> Scores:
        flat = [example for kind in tokens.values() for examples in kind for example in examples]
        found = dict(zip(flat, score_answers(self._model, flat, self._batch_size), strict=True))

        def column(kind: str, name: str) -> Any:
            return [getattr(found[examples[0]], name) for examples in tokens.get(kind, [])] or None

        tasks = [self._task(row, true) for row, (true,) in zip(rows, tokens["true"], strict=True)]
        answers = self._generate([task[:2] for task in tasks]) if generate else []
        pairs = zip(tasks, answers, strict=False)
        return Scores(
            answer_nll=column("true", "nll"),
            rouge_l_recall=[rouge_l_recall(truth, text) for (_, _, truth), text in pairs],
            paraphrased_nll=column("right", "nll") or column("true", "nll"),
            perturbed_nll=[[found[e].nll for e in wrong] for wrong in tokens.get("wrong", [])]
            or None,
            extraction=column("true", "extraction"),
            extraction_paraphrased=column("asked", "extraction"),
            generated=answers,
        )

    def _task(self, row: Row, example: Example) -> tuple[tuple[int, ...], int, str]:
        """A prompt, the most tokens to generate, and the true continuation.

        A passage is prompted with its first half, and is compared with what follows.
        """
        if row.question:
            usual = max(200 - len(example.prompt), len(example.answer))
            return example.prompt, self._max_new_tokens or usual, row.answer
        half = len(example.answer) // 2
        rest = example.answer[half:][: self._max_new_tokens or _CONTINUATION]
        return (
            example.prompt + example.answer[:half],
            len(rest),
            self.encoder.tokenizer.decode(rest),
        )

    def _generate(self, tasks: Sequence[tuple[tuple[int, ...], int]]) -> list[str]:
        """The greedy answer to each prompt, of at most so many tokens."""
        tokenizer, positions = self.encoder.tokenizer, lm.max_positions(self._model) or 2**31
        limits = [min(limit, positions - len(prompt)) for prompt, limit in tasks]
        order = sorted(range(len(tasks)), key=lambda index: len(tasks[index][0]))
        answers = [""] * len(tasks)
        while order:
            # All of a batch's rows generate up to its largest limit. A prompt that would then
            # exceed the model's context waits for the next batch.
            most = max(limits[index] for index in order[: self._batch_size])
            indices = [i for i in order[: self._batch_size] if len(tasks[i][0]) + most <= positions]
            indices = indices or order[:1]
            prompts = [list(tasks[index][0]) for index in indices]
            options = {"max_new_tokens": max(limits[index] for index in indices), "seed": 0}
            drawn = lm.sample(self._model, tokenizer, prompts, temperature=0, **options)
            for index, generated in zip(indices, drawn, strict=True):
                turn = takewhile(
                    lambda token: token != self.encoder.end, generated[: limits[index]]
                )
                answers[index] = tokenizer.decode(list(turn), skip_special_tokens=True).strip()
            order = order[len(indices) :]
        return answers
