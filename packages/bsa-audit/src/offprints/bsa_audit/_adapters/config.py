"""The generation settings that local models and endpoints share."""

from dataclasses import dataclass, replace

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import Reply
from offprints.shared.validate import check_float, check_int, check_limit

from .._method.limits import MOST_NEW_TOKENS

TEMPERATURE, TOP_P, _CONTINUATION_TOKENS = 0.7, 0.9, 100  # The paper's.
_ANSWER_TOKENS = 1024


@dataclass(frozen=True)
class GenerationOptions:
    """How a model is prompted and sampled. `local_model` describes the fields."""

    template: str
    temperature: float
    top_p: float
    max_new_tokens: int | None
    score_cut_off: bool

    def __post_init__(self) -> None:
        if "{prompt}" not in self.template:
            raise InputError(f"template is {self.template!r:.40}. Put {{prompt}} into it.")
        check_float("temperature", self.temperature, least=0)
        check_int("max_new_tokens", self.max_tokens)
        check_limit("max_new_tokens", self.max_tokens, MOST_NEW_TOKENS)
        check_float("top_p", self.top_p, above=0, most=1)

    @property
    def max_tokens(self) -> int:
        """`max_new_tokens`, or its default."""
        default = _CONTINUATION_TOKENS if self.score_cut_off else _ANSWER_TOKENS
        return default if self.max_new_tokens is None else self.max_new_tokens

    def message(self, prompt: str) -> str:
        """The template, filled in."""
        return self.template.replace("{prompt}", prompt)

    def as_scored(self, reply: Reply) -> Reply:
        """With `score_cut_off`, an answer's beginning counts as the answer."""
        is_taken = self.score_cut_off and reply.problem == "cut off"
        return replace(reply, ending="stop") if is_taken else reply
