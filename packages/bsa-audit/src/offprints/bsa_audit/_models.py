"""Models for a live audit: a local Hugging Face model, or one behind a server."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.torch_utils import eval_mode

from ._live import Model
from ._scores import number_in, whole_number


@dataclass(frozen=True)
class _Asking:
    template: str
    system: str | None
    temperature: float
    top_p: float
    max_new_tokens: int

    def __post_init__(self) -> None:
        if "{prompt}" not in self.template:
            raise InputError(f"template is {self.template!r:.40}. Put {{prompt}} into it.")
        number_in("temperature", self.temperature, 0, math.inf, with_low=True)
        whole_number("max_new_tokens", self.max_new_tokens, 1)
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p!r}. Give a number above 0, up to 1.")

    def message(self, prompt: str) -> str:
        return self.template.replace("{prompt}", prompt)


def local_model(
    model: Any,
    tokenizer: Any = None,
    *,
    template: str = "{prompt}",
    system: str | None = None,
    chat: bool | None = None,
    temperature: float = 0.7,
    top_p: float = 0.9,
    max_new_tokens: int = 100,
) -> Model:
    """A causal language model. The sampling defaults are the paper's, and its own are set aside.

    Args:
        model: A model, or its name or folder.
        tokenizer: Needed with a model that is loaded already.
        template: A text with `{prompt}` in it, such as an instruction or examples.
        system: A system message.
        chat: Whether to use the chat template. By default, if there is one.
        temperature: 0 is greedy.
        top_p: The share of the probability that is sampled from.
        max_new_tokens: A longer answer is cut off, and scored as it is.
    """
    asking = _Asking(template, system, temperature, top_p, max_new_tokens)
    require_extra("transformers", package="bsa-audit", extra="hf")
    from offprints.shared import lm

    if isinstance(model, str):
        tokenizer = tokenizer or lm.load_tokenizer(model)
        model = lm.load_causal_lm(model).to(lm.best_device())
    if tokenizer is None or tokenizer.pad_token is None:
        raise InputError("Give the model's tokenizer, with a pad_token. Its eos_token will do.")
    chat = bool(tokenizer.chat_template) if chat is None else chat
    if (chat or system is not None) and not (chat and tokenizer.chat_template):
        raise InputError("chat and system need a chat template in use. Use template instead.")
    return _LocalModel(model, tokenizer, chat, asking)


@dataclass(frozen=True, repr=False)
class _LocalModel:
    model: Any
    tokenizer: Any
    chat: bool
    asking: _Asking

    def __call__(self, prompts: list[str], *, seed: int) -> list[str]:
        from offprints.shared import lm

        with eval_mode(self.model):
            answers = lm.sample(
                *(self.model, self.tokenizer, [self.tokens(prompt) for prompt in prompts]),
                max_new_tokens=self.asking.max_new_tokens,
                temperature=self.asking.temperature,
                top_p=self.asking.top_p,
                seed=seed,
            )
        return [self.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]

    def tokens(self, prompt: str) -> list[int]:
        from offprints.shared import lm

        message, system = self.asking.message(prompt), self.asking.system
        if self.chat:
            turns = [] if system is None else [{"role": "system", "content": system}]
            tokens = self.tokenizer.apply_chat_template(
                [*turns, {"role": "user", "content": message}],
                add_generation_prompt=True,
                return_dict=False,
                enable_thinking=False,
            )
        else:
            tokens = self.tokenizer(message)["input_ids"]
        room = (lm.max_positions(self.model) or math.inf) - self.asking.max_new_tokens
        if not 0 < len(tokens) <= room:
            raise InputError(
                f"The prompt {prompt!r:.40} has {len(tokens)} tokens, and with the answer there is "
                f"room for 1 to {room}. Change it, or lower max_new_tokens."
            )
        return tokens


def endpoint_model(
    url: str,
    model: str,
    *,
    key_variable: str | None = None,
    template: str = "{prompt}",
    system: str | None = None,
    temperature: float = 0.7,
    top_p: float = 0.9,
    max_new_tokens: int = 100,
    workers: int = 8,
) -> Model:
    """A chat model behind an OpenAI-compatible server. A request that fails for good raises.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable with the key: `OPENAI_API_KEY` by default.
        template: As for `local_model`, like the next four.
        system: A system message.
        temperature: 0 is greedy.
        top_p: The share of the probability that is sampled from.
        max_new_tokens: A longer answer is cut off, and scored as it is.
        workers: Requests at once.
    """
    asking = _Asking(template, system, temperature, top_p, max_new_tokens)
    whole_number("workers", workers, 1)
    require_extra("openai", package="bsa-audit", extra="endpoint")
    from offprints.shared.lm.endpoint import Endpoint

    server = Endpoint(url, model, key_variable=key_variable)

    def ask(prompt: str) -> str:
        return server(
            asking.message(prompt),
            max_tokens=max_new_tokens,
            temperature=temperature,
            top_p=None if top_p == 1 else top_p,  # Some servers take no top_p at all.
            system=system,
        ).text

    def answer(prompts: list[str]) -> list[str]:
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(ask, prompts))

    return answer
