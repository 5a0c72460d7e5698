"""Score texts with any kind of reward, once each, and check what it returns."""

import os
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.lm.batching import batches_by_length

from .._adapters.comparisons import Prompt, prompt_text
from .._adapters.limits import check_sizes
from .._adapters.reward_model import RewardModel
from .._adapters.served_reward import ServedRewardModel

Text = tuple[Prompt, str]


@dataclass(frozen=True)
class Scored:
    """A reward. Texts that reach the model as the same tokens have the same `input_key`."""

    score: float
    input_key: str
    truncated: bool


class Scorer:
    """Wraps a user's reward function or model, and caches its scores."""

    def __init__(self, reward: Any, batch_size: int = 64) -> None:
        check_sizes(batch_size=batch_size)
        if isinstance(reward, str | os.PathLike) or hasattr(reward, "save_pretrained"):
            reward = RewardModel(reward)
        if not callable(reward):
            raise InputError(
                f"The reward is {reward!r:.40}. Give a model's name, a RewardModel, or a function "
                "of (prompts, responses)."
            )
        self._reward: Any = reward
        self._batch_size = batch_size
        self._scores: dict[str, float] = {}
        self.about = reward._about if isinstance(reward, RewardModel | ServedRewardModel) else None
        self.name = str(getattr(reward, "name", None) or getattr(reward, "__name__", "the reward"))

    def __call__(
        self, texts: Sequence[Text], on_progress: Callable[[int, int], None] = lambda *_: None
    ) -> list[Scored]:
        inputs = [self._identify(text) for text in texts]
        unknown = {
            input_key: text
            for (input_key, _), text in zip(inputs, texts, strict=True)
            if input_key not in self._scores
        }
        keys, lengths, done = list(unknown), list(map(_length, unknown.values())), 0
        for indices in batches_by_length(lengths, max_size=self._batch_size, longest_first=False):
            batch = [keys[index] for index in indices]
            self._scores.update(
                zip(batch, self._score([unknown[key] for key in batch]), strict=True)
            )
            done += len(batch)
            on_progress(done, len(keys))
        return [
            Scored(self._scores[input_key], input_key, truncated) for input_key, truncated in inputs
        ]

    def check_batching(self, texts: Sequence[Text]) -> None:
        """Score the shortest text, which had the most padding, alone. If that differs, batch none.

        A reward that also differs between two such calls is refused.
        """
        scores = [scored.score for scored in self(texts)]
        shortest = min(range(len(texts)), key=lambda index: _length(texts[index]))
        (alone,), batched = self._score([texts[shortest]]), scores[shortest]
        rounding = 0.01 * statistics.pstdev(scores) + 1e-4 * abs(batched) + 1e-6
        if abs(alone - batched) <= rounding:
            return
        if abs((again := self._score([texts[shortest]])[0]) - alone) > rounding:
            raise InputError(
                f"The reward gave one text {alone:.4g} and then {again:.4g}, so a flip could be "
                "noise. Switch off its dropout or sampling, or average several scores."
            )
        warnings.warn(
            f"The reward gave one text {batched:.4g} in a batch and {alone:.4g} alone, so each "
            "text is scored alone, which is slower. Check its padding and precision.",
            stacklevel=3,
        )
        self._batch_size, self._scores = 1, {}

    def _identify(self, text: Text) -> tuple[str, bool]:
        """A hash of what the reward model is given for this text, and whether it is truncated."""
        if not isinstance(self._reward, RewardModel):
            return content_key(text), False
        encoded = self._reward._encode(*text)
        return content_key(str(encoded.tokens)), encoded.is_truncated

    def _score(self, texts: list[Text]) -> list[float]:
        answer = self._reward([prompt for prompt, _ in texts], [response for _, response in texts])
        try:
            values = answer.tolist() if hasattr(answer, "tolist") else list(answer)
            scores = np.atleast_1d(np.asarray(values, dtype=np.float64))
        except (TypeError, ValueError):
            scores = None
        scores = None if hasattr(answer, "keys") and not hasattr(answer, "tolist") else scores
        if scores is None or scores.shape not in ((len(texts),), (len(texts), 1)):
            found = f"{answer!r:.40}" if scores is None else f"scores of shape {scores.shape}"
            raise InputError(
                f"The reward returned {found} for {len(texts)} responses. It must give one number "
                "for each; for two classes, the difference of their logits."
            )
        for score, (_, response) in zip(scores.ravel(), texts, strict=True):
            if not np.isfinite(score):
                raise InputError(
                    f"The reward of {response!r:.60} is {score}. It must be a finite number."
                )
        return scores.ravel().tolist()


def _length(text: Text) -> int:
    return len(prompt_text(text[0])) + len(text[1])
