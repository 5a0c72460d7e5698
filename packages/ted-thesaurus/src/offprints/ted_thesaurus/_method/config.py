"""The options that results depend on. This module is light, so that `--help` can import it."""

from dataclasses import dataclass
from typing import Literal

from offprints.shared.errors import InputError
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
Method = Literal["outputs", "gradients"]
Kind = Literal["side_effect", "inadequate_update"]
Threshold = float | str  # A cosine, or a quantile of all cosines such as "q0.9".

SIMILAR, DISSIMILAR = "q0.9", "q0.1"
FDR = 0.05
ENCODER = "sentence-transformers/all-mpnet-base-v2"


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


def default_setting(method: Method) -> Setting:
    """Gradients keep the paper's. In editing, outputs often differ too little from the control."""
    return "editing" if method == "gradients" else "steering"


def check_method(method: Method, encoder: str, position: Position, *, is_served: bool) -> None:
    """Refuse an option that the method would ignore, or cannot honour."""
    check_choice("method", method, Method)
    if method == "outputs" and position != "instruction":
        raise InputError("`position` is for the method gradients. Choose that, or leave it out.")
    if method == "gradients" and encoder != ENCODER:
        raise InputError("`encoder` is for the method outputs. Choose that, or leave it out.")
    if method == "gradients" and is_served:
        raise InputError("A server gives no gradients. Use the method outputs.")
