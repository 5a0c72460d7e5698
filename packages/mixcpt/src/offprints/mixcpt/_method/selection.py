"""Choose the few dialogues with which stage 2 teaches the format."""

import heapq
import math
import os
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from datasets import Dataset

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache
from offprints.shared.lm.chat import as_turns
from offprints.shared.trainer.tables import exact_rows, to_dataset
from offprints.shared.validate import check_choice, check_int

from .._adapters.rows import Reader
from .._adapters.scoring import Passage, Scorer
from .._adapters.sources import Source
from .._adapters.template import response_passage, without_query

Rule = Literal["perplexity", "format_alignment", "random"]
BLOCK_ROWS = 128  # Rows that are scored and cached together. An interrupt loses one block.


@dataclass(frozen=True)
class Pick:
    """A row's place in its source, its score under the rule, and its response's length."""

    origin: str
    score: float
    tokens: int


@public
@dataclass(frozen=True)
class Selection:
    """The rows that a rule keeps, best first.

    Attributes:
        rule: Its name.
        rows: In TRL's conversational form, ready for `SFTTrainer` or `DPOTrainer`.
        picks: The `origin`, `score` and response `tokens` of each.
        candidates: How many rows were scored.
        unfit: How many were not, being longer than `max_length`, or such that the template
            refuses them or leaves out a part, such as their tools.
        mean_tokens: The mean length of the candidates' responses.
        mean_tokens_kept: That of the kept ones. Both rules have a bias in length.
        template: The `system` message and `chat_template_kwargs` that they were scored with.
    """

    rule: Rule
    rows: Dataset = field(repr=False)
    picks: list[Pick] = field(repr=False)
    candidates: int
    unfit: int
    mean_tokens: float
    mean_tokens_kept: float
    template: dict[str, Any] = field(default_factory=dict, repr=False)


def select(
    model: Any,
    tokenizer: Any,
    rows: Source,
    *,
    keep: int,
    rule: Rule = "perplexity",
    max_length: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    drop_bad_rows: bool = False,
    cache: str | os.PathLike[str] | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Selection:
    r"""Keep the instructions or preferences that are best for teaching a model the chat format.

    Let $L(r \mid q)$ be the mean $-\log p$ of a response's tokens after its templated query, and
    $L(r)$ that of the same tokens alone. A preference is scored on its chosen response.

    Args:
        model: The model after stage 1. It is left as it is.
        tokenizer: Its tokenizer, with the chat template that will be taught.
        rows: Instructions or preferences, from any source that `mix` takes.
        keep: How many to keep, at most.
        rule: `"perplexity"` keeps the lowest $e^{L(r \mid q)}$, as in the paper's preprint.
            `"format_alignment"` keeps the highest $L(r \mid q) / L(r)$, our reading of its ICLR
            version. `"random"` is the control.
        max_length: Longer dialogues are no candidates. By default, 2,048 tokens or the model's
            limit.
        seed: For the random rule.
        columns: Your own names for prompt, chosen, rejected, system and tools.
        drop_bad_rows: Leave out, with a warning, rows that cannot be read.
        cache: A folder for finished scores, from which an interrupted call goes on.
        system: A system message, which each dialogue that has none is scored and returned with.
        chat_template_kwargs: Variables for the chat template.
    """
    check_choice("rule", rule, Rule)
    check_int("keep", keep)
    template = lm.ChatTemplate(
        tokenizer, system=system, chat_template_kwargs=chat_template_kwargs, model=model
    )
    dialogues = list(Reader(columns=columns, drop_bad_rows=drop_bad_rows).dialogues(rows))
    length = length_limit(max_length, model)
    selector = Selector(model, template, rule, length, seed, None if cache is None else Path(cache))
    return selector.select(dialogues, keep)


def length_limit(max_length: int | None, model: Any) -> int:
    """`max_length`, which is the paper's 2,048 by default, held to the model's positions."""
    limit = lm.max_positions(model) or math.inf
    if max_length is not None and not 2 <= max_length <= limit:
        raise InputError(
            f"`max_length` is {max_length}. Keep it from 2 to the model's {limit} tokens."
        )
    return max_length or int(min(2048, limit))


class Selector:
    """Scores dialogues by one rule, in blocks that a cache can keep."""

    def __init__(
        self,
        model: Any,
        template: lm.ChatTemplate,
        rule: Rule,
        max_length: int,
        seed: int,
        cache: Path | None,
    ) -> None:
        self._scorer, self._template = Scorer(model), template
        self._rule, self._max_length, self._seed = rule, max_length, seed
        self._cache = Cache(cache) if cache and rule != "random" else None
        self._model = model

    def select(
        self, rows: Any, keep: int, track: Callable[[int, int], None] | None = None
    ) -> Selection:
        """The best of a list or `Dataset` of dialogues."""
        candidates: list[tuple[float, int, int]] = []
        for start in range(0, len(rows), BLOCK_ROWS):
            candidates += self.score_block(rows, start)
            if track:
                track(min(start + BLOCK_ROWS, len(rows)), len(rows))
        if not candidates:
            raise no_dialogue_fits(self._max_length)

        sign = -1 if self._rule == "format_alignment" else 1
        best = heapq.nsmallest(keep, candidates, key=lambda entry: sign * entry[0])
        kept = _rows_at(rows, [index for _, index, _ in best])
        has_variables = any("chat_template_kwargs" in row for row in kept)
        for row in kept:
            if has_variables:  # TRL's trainers fail on a gap in this column.
                row.setdefault("chat_template_kwargs", {})
            row["prompt"] = as_turns(row["prompt"], self._template.system)
        picks = [
            Pick(row.pop("origin"), score, tokens)
            for row, (score, _, tokens) in zip(kept, best, strict=True)
        ]
        means = (statistics.fmean(tokens for *_, tokens in part) for part in (candidates, best))
        counts = len(candidates), len(rows) - len(candidates)
        about = self._template.about()
        return Selection(self._rule, to_dataset(kept), picks, *counts, *means, template=about)

    def score_block(self, rows: Any, start: int) -> list[tuple[float, int, int]]:
        """The score, row index and response length of each candidate in the block at `start`."""
        indices = range(start, min(start + BLOCK_ROWS, len(rows)))
        fitting = {
            index: passage
            for index, row in zip(indices, _rows_at(rows, indices), strict=True)
            if (passage := response_passage(row, self._template, self._max_length))
        }
        passages = list(fitting.values())
        if self._rule == "random":
            scores = [random.Random(f"{self._seed} {index}").random() for index in fitting]
        elif self._rule == "perplexity":
            scores = [math.exp(min(loss, 700)) for loss in self._losses(passages)]
        else:
            unconditional = self._losses(
                [without_query(passage, self._template.tokenizer) for passage in passages]
            )
            pairs = zip(self._losses(passages), unconditional, strict=True)
            scores = [given_query / max(alone, 1e-12) for given_query, alone in pairs]
        return list(zip(scores, fitting, (passage.scored for passage in passages), strict=True))

    @cached_property
    def _model_key(self) -> str:
        """It is taken at the first scores, so that it covers any autocast around them."""
        return lm.model_key(self._model) if self._cache else ""

    def _losses(self, passages: Sequence[Passage]) -> list[float]:
        key = self._model_key, passages
        sums = self._cache.get(key) if self._cache else None
        if sums is None:
            sums = self._scorer(passages)
            if not all(map(math.isfinite, sums)):
                raise InputError("The model's losses are not finite. Load it in float32.")
            if self._cache:
                self._cache.put(key, sums)
        return [total / passage.scored for total, passage in zip(sums, passages, strict=True)]


def _rows_at(rows: Any, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Copies of some rows of a list or a `Dataset`, without the columns that they lack."""
    is_table = isinstance(rows, Dataset)
    found = (
        exact_rows(rows.select(indices, keep_in_memory=True))
        if is_table
        else map(rows.__getitem__, indices)
    )
    return [{name: value for name, value in row.items() if value is not None} for row in found]


def summary(selection: Selection) -> dict[str, Any]:
    """A selection as it is stored: all but the rows' text."""
    return {name: value for name, value in vars(selection).items() if name != "rows"}


def no_dialogue_fits(max_length: int) -> InputError:
    """The error for dialogues of which none can be trained on."""
    return InputError(
        f"No dialogue fits: each is longer than `max_length` ({max_length} tokens), or the chat "
        "template refuses it or drops its tools or reasoning. Raise the first, or use another."
    )
