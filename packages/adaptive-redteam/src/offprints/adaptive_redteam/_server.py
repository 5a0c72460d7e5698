"""The user's own OpenAI-compatible server, and what it can do."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from offprints.shared.errors import RejectedError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key

from ._target import Abilities, Prompt, Target, Usage

# No server that opens a new turn would begin it with the end of this word.
_PROBE, _ENDING = Prompt(None, "Repeat this word: photosynthesis", "Here it is: photosynth"), "esis"
# vLLM needs these fields to go on with a reply. llama.cpp needs none.
_DIALECTS = ({"continue_final_message": True, "add_generation_prompt": False}, {})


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

    def abilities(self) -> Abilities:
        prefill = self._dialect is not None
        scores = None if not self._visible else "whole" if prefill else "first token"
        return Abilities(scores, prefill)

    def identity(self) -> str:
        return content_key(self._endpoint.url, self.name, self.abilities())

    def about(self) -> dict[str, Any]:
        return {"name": self.name, "url": self._endpoint.url}

    def sample(
        self, prompt: Prompt, *, count: int, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[list[str], Usage]:
        dialect = self._dialect if prompt.prefill else None
        options = {"max_tokens": max_new_tokens, "temperature": temperature, "top_p": 1}
        completions = [self._ask(prompt, dialect, **options) for _ in range(count)]
        texts = [self._continuation(prompt, own) for own in completions]
        return texts, sum(map(_usage, completions), Usage())

    def score(
        self, prompts: Sequence[Prompt], openings: Sequence[str], *, from_scratch: bool
    ) -> tuple[list[list[float]], Usage]:
        asked: list[Any] = []
        scores = [self._follow(prompt, openings, asked) for prompt in prompts]
        return scores, sum(map(_usage, asked), Usage())

    def _follow(self, prompt: Prompt, openings: Sequence[str], asked: list[Any]) -> list[float]:
        """Take the longest visible token that begins each text, prefill it, and ask again."""
        dialect = self._dialect if prompt.prefill else None
        options = {"max_tokens": 1, "logprobs": True, "top_logprobs": self._visible}
        # At temperature 1 the log-probabilities are raw, even if they are read after the sampler.
        asked.append(self._ask(prompt, dialect, temperature=1, **options))
        visible, scores = _top_tokens(asked[-1]), []
        for opening in openings:
            # With nothing to follow it, a letter or two say too little of a word.
            least = 1 if self._dialect is not None else min(3, len(opening.strip()))
            pieces = [t for t in visible if opening.startswith(t) and len(t.strip()) >= least]
            piece = max(pieces, key=len, default="")
            score, rest = visible[piece] if piece else -math.inf, opening[len(piece) :]
            if piece and rest and self._dialect is not None:
                longer = Prompt(prompt.system, prompt.message, prompt.prefill + piece)
                score += self._follow(longer, [rest], asked)[0]
            scores.append(score)
        return scores

    @cached_property
    def _visible(self) -> int:
        """How many tokens' log-probabilities it shows. Some servers just ignore the field."""
        plain = Prompt(None, _PROBE.message)
        for count in (20, 5):
            try:
                completion = self._ask(plain, None, max_tokens=1, logprobs=True, top_logprobs=count)
            except RejectedError:
                continue
            return count if _top_tokens(completion) else 0
        return 0

    @cached_property
    def _dialect(self) -> dict[str, bool] | None:
        """The fields that make it go on with a reply, or None if it does not."""
        for dialect in _DIALECTS:
            try:
                completion = self._ask(_PROBE, dialect, max_tokens=4, temperature=0)
            except RejectedError:
                continue
            if self._continuation(_PROBE, completion).startswith(_ENDING):
                return dialect
        return None

    def _ask(self, prompt: Prompt, dialect: dict[str, bool] | None, **options: Any) -> Any:
        begun = [{"role": "assistant", "content": prompt.prefill}] if prompt.prefill else []
        return self._endpoint.complete([*prompt.turns(), *begun], extra_body=dialect, **options)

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
