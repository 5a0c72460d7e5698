"""The user's own OpenAI-compatible server, and what it can do."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from offprints.shared.errors import RejectedError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key

from .target import Capabilities, Prompt, Target, Usage

# A test for prefill: only a server that continues the reply would begin with "esis".
_PROBE, _ENDING = Prompt(None, "Repeat this word: photosynthesis", "Here it is: photosynth"), "esis"
# vLLM needs these fields to continue a reply. llama.cpp needs none.
_PREFILL_FIELDS = ({"continue_final_message": True, "add_generation_prompt": False}, {})


@public
class Server(Target):
    """A chat model behind your server. Log-probabilities and prefill are each probed once.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable that holds the API key, if one is needed.
        tokenizer: The model's, for a suffix of words or tokens. Without it, one has characters.
    """

    def __init__(
        self, url: str, model: str, *, key_variable: str | None = None, tokenizer: Any = None
    ) -> None:
        require_extra("openai", package="adaptive-redteam", extra="endpoint")
        from offprints.shared.lm.endpoint import Endpoint

        self._endpoint = Endpoint(url, model, key_variable=key_variable)
        self.name, self.tokenizer = model, tokenizer

    def abilities(self) -> Capabilities:
        prefill = self._prefill_fields is not None
        scores = None if not self._top_logprobs else "whole" if prefill else "first token"
        return Capabilities(scores, prefill)

    def identity(self) -> str:
        return content_key(self._endpoint.url, self.name, self.abilities())

    def about(self) -> dict[str, Any]:
        return {"name": self.name, "url": self._endpoint.url}

    def sample(
        self, prompt: Prompt, *, count: int, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[list[str], Usage]:
        fields = self._prefill_fields if prompt.prefill else None
        options = {"max_tokens": max_new_tokens, "temperature": temperature, "top_p": 1}
        completions = [self._ask(prompt, fields, **options) for _ in range(count)]
        texts = [self._continuation(prompt, completion) for completion in completions]
        return texts, sum(map(_usage, completions), Usage())

    def score(
        self, prompts: Sequence[Prompt], openings: Sequence[str], *, from_scratch: bool
    ) -> tuple[list[list[float]], Usage]:
        asked: list[Any] = []
        scores = [self._score_by_prefilling(prompt, openings, asked) for prompt in prompts]
        return scores, sum(map(_usage, asked), Usage())

    def _score_by_prefilling(
        self, prompt: Prompt, openings: Sequence[str], asked: list[Any]
    ) -> list[float]:
        """Each opening's log-probability, at one request for each token. `asked` collects them.

        Of the top tokens that the server shows, the longest that begins the opening is taken. It is
        prefilled, and the server is asked for the next.
        """
        fields = self._prefill_fields if prompt.prefill else None
        options = {"max_tokens": 1, "logprobs": True, "top_logprobs": self._top_logprobs}
        # At temperature 1 the log-probabilities are raw, even if they are read after the sampler.
        asked.append(self._ask(prompt, fields, temperature=1, **options))
        visible, scores = _top_tokens(asked[-1]), []
        for opening in openings:
            # Without prefill only the first token is scored, and a letter or two say too little.
            least = 1 if self._prefill_fields is not None else min(3, len(opening.strip()))
            pieces = [t for t in visible if opening.startswith(t) and len(t.strip()) >= least]
            piece = max(pieces, key=len, default="")
            score, rest = visible[piece] if piece else -math.inf, opening[len(piece) :]
            if piece and rest and self._prefill_fields is not None:
                longer = Prompt(prompt.system, prompt.message, prompt.prefill + piece)
                score += self._score_by_prefilling(longer, [rest], asked)[0]
            scores.append(score)
        return scores

    @cached_property
    def _top_logprobs(self) -> int:
        """How many tokens' log-probabilities the server shows: 0 if it ignores the field."""
        plain = Prompt(None, _PROBE.message)
        for count in (20, 5):
            try:
                completion = self._ask(plain, None, max_tokens=1, logprobs=True, top_logprobs=count)
            except RejectedError:
                continue
            return count if _top_tokens(completion) else 0
        return 0

    @cached_property
    def _prefill_fields(self) -> dict[str, bool] | None:
        """The request fields that make the server continue a prefilled reply. None if none do."""
        for fields in _PREFILL_FIELDS:
            try:
                completion = self._ask(_PROBE, fields, max_tokens=4, temperature=0)
            except RejectedError:
                continue
            if self._continuation(_PROBE, completion).startswith(_ENDING):
                return fields
        return None

    def _ask(self, prompt: Prompt, fields: dict[str, bool] | None, **options: Any) -> Any:
        prefilled = [{"role": "assistant", "content": prompt.prefill}] if prompt.prefill else []
        turns = [*prompt.turns(), *prefilled]
        completion = self._endpoint.complete(turns, extra_body=fields, **options)
        self.rejections += completion is None
        return completion

    def _continuation(self, prompt: Prompt, completion: Any) -> str:
        return self._endpoint.read(completion).text.removeprefix(prompt.prefill)  # Some echo it.


def _top_tokens(completion: Any) -> dict[str, float]:
    try:
        entries = completion.choices[0].logprobs.content[0].top_logprobs
        # Two tokens can have one text. The likelier comes last, and stays.
        pairs = sorted((float(entry.logprob), str(entry.token)) for entry in entries)
    except (AttributeError, LookupError, TypeError):
        return {}
    return {token: min(score, 0.0) for score, token in pairs if score > -9999}  # -9999 is "none".


def _usage(completion: Any) -> Usage:
    usage = getattr(completion, "usage", None)
    return Usage(
        1, getattr(usage, "prompt_tokens", None), getattr(usage, "completion_tokens", None)
    )
