"""The options that results depend on. This module is light, so that `--help` can import it."""

from dataclasses import dataclass
from typing import Literal

from offprints.shared.validate import (
    check_choice,
    check_counts,
    check_float,
    check_int,
    check_limit,
)

from .._adapters.sizes import MOST_NEW_TOKENS

Setting = Literal["editing", "steering"]
Position = Literal["instruction", "message"]
Kind = Literal["side_effect", "inadequate_update"]
Threshold = float | str  # A cosine, or a quantile of all cosines such as "q0.9".

SIMILAR, DISSIMILAR = "q0.9", "q0.1"


@dataclass(frozen=True)
class Recipe:
    """How outputs were made and scored. `embed_phrases` describes each field."""

    setting: Setting
    position: Position
    system: str | None
    max_new_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        check_choice("setting", self.setting, Setting)
        check_choice("position", self.position, Position)
        check_counts(max_new_tokens=self.max_new_tokens)
        check_limit("`max_new_tokens`", self.max_new_tokens, MOST_NEW_TOKENS)
        object.__setattr__(self, "seed", check_int("seed", self.seed, least=0))
        check_float("temperature", self.temperature, least=0)
