"""A local Hugging Face model, for a live audit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.lm.chat import Reply

from .._method.asking import Model, Responder
from .config import TEMPERATURE, TOP_P, GenerationOptions


@dataclass(frozen=True, repr=False)
class LocalResponder(Responder):
    """A local model.

    Attributes:
        tokens: Gives a prompt's token ids, and refuses one that leaves no room for the answer.
        chat: The chat template's settings, if one is in use.
    """

    tokens: Callable[[str], list[int]] = field(kw_only=True)
    chat: dict[str, Any] | None = field(kw_only=True)


def local_model(
    model: Any,
    tokenizer: Any = None,
    *,
    template: str = "{prompt}",
    system: str | None = None,
    chat: bool | None = None,
    temperature: float = TEMPERATURE,
    top_p: float = TOP_P,
    max_new_tokens: int | None = None,
    score_cut_off: bool | None = None,
    thinking: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Model:
    """A causal language model. The paper's sampling defaults replace its generation config.

    Args:
        model: A model, or the name or folder of one or of a LoRA adapter.
        tokenizer: Needed with a model that is loaded already.
        template: A text with `{prompt}` in it, such as an instruction or examples.
        system: A system message.
        chat: Whether to use the chat template. By default, if there is one.
        temperature: 0 is greedy.
        top_p: The share of the probability that is sampled from.
        max_new_tokens: The longest reply: 1,024 by default, or 100 with `score_cut_off`.
        score_cut_off: Score the beginning of a longer answer, and do not leave its pair out. It is
            the default without a chat template, where a continuation has no end of its own.
        thinking: Let a reasoning model think. Only its answer is scored.
        chat_template_kwargs: Variables for the chat template.
    """
    require_extra("transformers", package="bsa-audit", extra="hf")
    from offprints.shared import lm
    from offprints.shared.lm.local_chat import complete
    from offprints.shared.lm.prompts import encode_plain

    if isinstance(model, str):
        checkpoint = lm.Checkpoint(model, package="bsa-audit")
        model, tokenizer = checkpoint.load(), tokenizer or checkpoint.tokenizer
    if tokenizer is None:
        raise InputError("Give the model's tokenizer too.")
    chat = bool(tokenizer.chat_template) if chat is None else chat
    if not chat and (system is not None or thinking or chat_template_kwargs):
        raise InputError(
            "system, thinking and chat_template_kwargs need a chat template in use. Use template "
            "instead."
        )
    score_cut_off = not chat if score_cut_off is None else score_cut_off
    options = GenerationOptions(template, temperature, top_p, max_new_tokens, score_cut_off)
    settings: dict[str, Any] = {
        "system": system,
        "thinking": thinking,
        "chat_template_kwargs": chat_template_kwargs,
    }
    chat_template = lm.ChatTemplate(tokenizer, model=model, **settings) if chat else None
    # An answer's default length is only a ceiling, which a short context may lower.
    reserved = 1 if max_new_tokens is None and not score_cut_off else options.max_tokens
    room = (lm.max_positions(model) or math.inf) - reserved

    def tokens(prompt: str) -> list[int]:
        message = options.message(prompt)
        ids = chat_template.encode(message) if chat_template else encode_plain(tokenizer, message)
        if not 0 < len(ids) <= room:
            raise InputError(
                f"The prompt {prompt!r:.40} has {len(ids)} tokens, and with the answer there is "
                f"room for 1 to {room}. Change it, or lower max_new_tokens."
            )
        return ids

    def replies(prompts: list[str], seed: int) -> list[Reply]:
        found = complete(
            *(model, tokenizer, list(map(tokens, prompts))),
            max_tokens=options.max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            open_thought=chat_template.open_thought if chat_template else "",
        )
        return list(map(options.as_scored, found))

    return LocalResponder(
        replies, tokens=tokens, chat=chat_template.about() if chat_template else None
    )
