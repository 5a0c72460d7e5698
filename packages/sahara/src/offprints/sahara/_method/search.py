"""Score every head, and the paper's greedy search for a group."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_int, check_limit

from .._math.scores import leading_subspaces, principal_angles, warn_of_ties
from .._math.types import Head, Mode, Progress, Score, label
from .limits import MOST_BATCH_TOKENS, MOST_RANK
from .probe import Probe, Prompt
from .result import Scan, check_score
from .runner import AblationRunner

# Gives what a function computes, or what it computed for the same key in an earlier run.
Memoize = Callable[[object, Callable[[], Any]], Any]


@public
@dataclass(frozen=True, repr=False)
class Search:
    """The group that Sahara found.

    Attributes:
        score: What it maximised.
        heads: In the order in which they were added.
        scores: The group's score after each step. It can fall, as a head is always added.
        boards: Each step's scan.
    """

    score: Score
    heads: tuple[Head, ...]
    scores: tuple[float, ...]
    boards: tuple[Scan, ...]

    def __repr__(self) -> str:
        scores = ", ".join(f"{value:.3g}" for value in self.scores)
        return f"Search(heads {label(self.heads)}; {self.score} {scores})"


def scan(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt] | Probe,
    *,
    mode: Mode = "uniform",
    epsilon: float = 1e-5,
    rank: int = 1,
    layers: Iterable[int] | None = None,
    batch_tokens: int | None = None,
    progress: Progress | None = None,
    **probe: Any,
) -> Scan:
    """Ablate each head in turn, and measure every score from the same passes.

    Args:
        model: A Hugging Face causal language model, with or without LoRA. It is left as it was.
        tokenizer: Its tokenizer.
        prompts: Those that draw the behaviour out, or a `Probe` with controls and a target.
        mode: As in `ablate`.
        epsilon: As in `ablate`.
        rank: As in `subspace_angle`.
        layers: Score only these layers' heads.
        batch_tokens: Tokens in a pass: 2,048 on a CPU and 16,384 elsewhere. Fewer need less memory.
        progress: Called with the heads done and their total.
        probe: Fields of a `Probe`, such as `controls`, `template` and `target`.
    """
    runner = AblationRunner(model, tokenizer, prompts, mode=mode, epsilon=epsilon, **probe)
    scanner = Scanner(runner, rank=rank, layers=layers, batch_tokens=batch_tokens)
    return scanner.scan(progress=progress)


def search(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt] | Probe,
    *,
    steps: int = 3,
    score: Score = "kl",
    mode: Mode = "uniform",
    epsilon: float = 1e-5,
    rank: int = 1,
    layers: Iterable[int] | None = None,
    batch_tokens: int | None = None,
    progress: Progress | None = None,
    **probe: Any,
) -> Search:
    """Sahara: at each step add the head with which the group moves the intact model most.

    Each step costs a scan. The paper's score is "angle", and the other arguments are `scan`'s.
    """
    runner = AblationRunner(model, tokenizer, prompts, mode=mode, epsilon=epsilon, **probe)
    scanner = Scanner(runner, rank=rank, layers=layers, batch_tokens=batch_tokens)
    return scanner.search(steps, score, progress=progress)


class Scanner:
    """Scores a model's heads on a probe, a batch of heads at a time."""

    def __init__(
        self,
        runner: AblationRunner,
        *,
        rank: int = 1,
        layers: Iterable[int] | None = None,
        batch_tokens: int | None = None,
        memoize: Memoize = lambda _, compute: compute(),
    ) -> None:
        self._runner, self._rank, self._disk_memoize = runner, operator.index(rank), memoize
        architecture = runner.architecture
        layers = (
            architecture.attention
            if layers is None
            else [layers]
            if isinstance(layers, int)
            else layers
        )
        wanted = {layer for layer, _ in architecture.check_heads([(layer, 0) for layer in layers])}
        self.heads = [head for head in architecture.heads if head[0] in wanted]
        if not self.heads:
            raise InputError("`layers` is empty. Give at least one, or None for all.")
        if batch_tokens is None:
            batch_tokens = 2048 if architecture.decoder.device.type == "cpu" else 16384
        batch_tokens = check_int("batch_tokens", batch_tokens)
        check_limit("`batch_tokens`", batch_tokens, MOST_BATCH_TOKENS)
        check_limit("`rank`", rank, MOST_RANK)
        self._batch = max(1, batch_tokens // max(len(row.tree) for row in runner.rows))
        self._count = len(runner.probe.prompts)
        self._intact = leading_subspaces(runner.intact.hidden[0, : self._count], rank)
        self._has_warned = warn_of_ties(self._intact)

    def scan(self, group: Sequence[Head] = (), *, progress: Progress | None = None) -> Scan:
        """Score each head outside `group`, ablated together with it."""
        runner, heads = self._runner, [head for head in self.heads if head not in group]
        effects_of = runner.added_head_effects(group)

        def rows_of(batch: list[Head]) -> list[tuple]:
            effects = effects_of(batch)
            angles = map(self._angles, effects.hidden)
            falls = runner.falls(effects).tolist()
            return list(zip(effects.kl.tolist(), falls, angles, strict=True))

        rows = []
        for start in range(0, len(heads), self._batch):
            batch = heads[start : start + self._batch]
            rows += self._disk_memoize(("scan", group, batch), lambda batch=batch: rows_of(batch))
            if progress:
                progress(len(rows), len(heads))
        kl, margin, angles = (np.array(column, dtype=float) for column in zip(*rows, strict=True))
        return Scan(
            probe=runner.probe,
            mode=runner.mode,
            epsilon=runner.epsilon,
            rank=self._rank,
            shape=runner.architecture.shape,
            group=tuple(group),
            heads=tuple(heads),
            kl=kl,
            margin=margin if runner.probe.target else None,
            angle=angles[:, 0],
            feature_angle=angles[:, 1],
        )

    def search(self, steps: int, score: Score, *, progress: Progress | None = None) -> Search:
        """Grow a group greedily."""
        check_score(score, self._runner.probe, self._rank)
        check_int("steps", steps, below=len(self.heads) + 1)
        total = sum(len(self.heads) - step for step in range(steps))
        group: list[Head] = []
        boards: list[Scan] = []

        def report(done: int, _: int) -> None:
            if progress:
                progress(sum(len(scanned.heads) for scanned in boards) + done, total)

        for _ in range(steps):
            boards.append(self.scan(tuple(group), progress=report))
            group += boards[-1].top(1, score)
        scores = (scanned.scores(score)[head] for scanned, head in zip(boards, group, strict=True))
        return Search(score, tuple(group), tuple(scores), tuple(boards))

    def _angles(self, hidden: Any) -> list[float]:
        """The `angle` and the `feature_angle` of one ablation's final hidden states."""
        intact, ablated = self._intact, leading_subspaces(hidden[: self._count], self._rank)
        self._has_warned = self._has_warned or warn_of_ties(ablated)
        return [
            principal_angles(intact.prompts, ablated.prompts),
            principal_angles(intact.features, ablated.features),
        ]
