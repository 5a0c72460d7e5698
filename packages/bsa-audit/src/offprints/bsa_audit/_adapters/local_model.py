"""A local Hugging Face model, for a live audit."""

import math
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.torch_utils import eval_mode

from .._method.live import Model
from .config import GenerationOptions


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
    """A causal language model. The paper's sampling defaults replace its generation config.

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
    options = GenerationOptions(template, system, temperature, top_p, max_new_tokens)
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
    return _LocalModel(model, tokenizer, chat, options)


@dataclass(frozen=True, repr=False)
class _LocalModel:
    model: Any
    tokenizer: Any
    chat: bool
    options: GenerationOptions

    def __call__(self, prompts: list[str], *, seed: int) -> list[str]:
        from offprints.shared import lm

        with eval_mode(self.model):
            answers = lm.sample(
                *(self.model, self.tokenizer, [self.tokens(prompt) for prompt in prompts]),
                max_new_tokens=self.options.max_new_tokens,
                temperature=self.options.temperature,
                top_p=self.options.top_p,
                seed=seed,
            )
        return [self.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]

    def tokens(self, prompt: str) -> list[int]:
        """A prompt's token ids. One that leaves no room for the answer is refused."""
        from offprints.shared import lm

        message, system = self.options.message(prompt), self.options.system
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
        room = (lm.max_positions(self.model) or math.inf) - self.options.max_new_tokens
        if not 0 < len(tokens) <= room:
            raise InputError(
                f"The prompt {prompt!r:.40} has {len(tokens)} tokens, and with the answer there is "
                f"room for 1 to {room}. Change it, or lower max_new_tokens."
            )
        return tokens
