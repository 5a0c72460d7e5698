"""The generation settings that local models and endpoints share."""

from dataclasses import dataclass

from offprints.shared.errors import InputError
from offprints.shared.validate import check_float, check_int, check_limit

from .._method.limits import MOST_NEW_TOKENS


@dataclass(frozen=True)
class GenerationOptions:
    """How a model is prompted and sampled. `local_model` describes the fields."""

    template: str
    system: str | None
    temperature: float
    top_p: float
    max_new_tokens: int

    def __post_init__(self) -> None:
        if "{prompt}" not in self.template:
            raise InputError(f"template is {self.template!r:.40}. Put {{prompt}} into it.")
        check_float("temperature", self.temperature, least=0)
        check_int("max_new_tokens", self.max_new_tokens)
        check_limit("max_new_tokens", self.max_new_tokens, MOST_NEW_TOKENS)
        check_float("top_p", self.top_p, above=0, most=1)

    def message(self, prompt: str) -> str:
        """The template, filled in."""
        return self.template.replace("{prompt}", prompt)
