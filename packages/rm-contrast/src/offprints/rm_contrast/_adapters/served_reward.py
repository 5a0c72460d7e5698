"""A reward model behind vLLM's pooling API."""

from collections.abc import Mapping, Sequence
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.lm.chat import as_turns
from offprints.shared.threads import in_order

from .comparisons import Prompt
from .limits import check_sizes


@public
class ServedRewardModel:
    """A reward model that vLLM serves. It needs the extra `endpoint`, and not torch.

    Call it with prompts and responses. The server applies the model's chat template. The reward
    is the model's one logit, or of two classes the second's less the first's. Of a model that
    scores every token, it is the last token's.

    Args:
        url: The server's address, such as `http://localhost:8000`, with or without `/v1`.
        model: The server's name for the model.
        system: A system message, for each prompt that has none.
        chat_template_kwargs: Variables for the server's chat template.
        workers: How many requests are under way at once.
        key_variable: The environment variable with the API key, if one is needed.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        workers: int = 16,
        key_variable: str | None = None,
    ) -> None:
        require_extra("openai", package="rm-contrast", extra="endpoint")
        from offprints.shared.lm.connection import Connection

        check_sizes(workers=workers)
        root = (
            url.rstrip("/").removesuffix("/pooling").removesuffix("/classify").removesuffix("/v1")
        )
        # With its activation, a reward would pass through a sigmoid, where high ones tie.
        fields: dict[str, Any] = {"use_activation": False, "add_generation_prompt": False}
        if chat_template_kwargs:
            fields["chat_template_kwargs"] = dict(chat_template_kwargs)
        self.name, self._url, self._system = model, f"{root}/pooling", system
        self._fields, self._workers = fields, workers
        self._connection = Connection(
            f"{root}/v1",
            route=self._url,
            key_variable=key_variable,
            required=fields,
            workers=workers,
            retries=6,
            timeout=300,
            log_file=None,
        )
        self._about = {"url": self._url, "model": model, "system": system, "fields": fields}

    def __repr__(self) -> str:
        return f"ServedRewardModel({self._url!r}, {self.name!r})"

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """The reward of each response."""
        texts = list(zip(prompts, responses, strict=True))
        return list(in_order(self._score, texts, min(self._workers, max(len(texts), 1))))

    def _score(self, text: tuple[Prompt, str]) -> float:
        prompt, response = text
        turns = [*as_turns(prompt, self._system), {"role": "assistant", "content": response}]
        answer = self._connection.post({"model": self.name, "messages": turns, **self._fields})
        if answer == "rejected":
            raise InputError(
                f"{self._url} rejected as too long the prompt {turns[-2]['content']!r:.50}… with a "
                f"response or rewrite of {len(response):,} characters. "
                "Leave that comparison out, or raise the server's --max-model-len."
            )
        match answer:
            case {"data": [{"data": [int() | float() as logit]}]}:
                return float(logit)
            case {"data": [{"data": [int() | float() as first, int() | float() as second]}]}:
                return float(second - first)
            case {"data": [{"data": [*_, [int() | float() as last]]}]}:
                return float(last)
        found = answer.get("data", answer) if isinstance(answer, dict) else answer
        raise InputError(
            f"{self._url} answered {self._connection.hide_key(repr(found)):.100}, which is no "
            "reward. Serve a reward model with one output, or a classifier with two."
        )
