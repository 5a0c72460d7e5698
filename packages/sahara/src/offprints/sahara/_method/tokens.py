"""Turn a probe's prompts, target and foil into token ids."""

import logging
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.lm import max_positions
from offprints.shared.lm.prompts import ChatTemplate, encode_plain

from .probe import TEMPLATES, Probe, Prompt

logger = logging.getLogger(__name__)


def encode(probe: Probe, tokenizer: Any, model: Any) -> list[list[int]]:
    """The token ids of the prompts and then the controls, each in the probe's template."""
    if probe.template == "chat" and not tokenizer.chat_template:
        raise InputError(
            "`template` is 'chat', but the tokenizer has no chat template. Use another."
        )
    positions, known = max_positions(model), model.config.get_text_config().vocab_size
    reply = probe.max_new_tokens if probe.generates else 0
    chat, encoded = chat_template(probe, tokenizer, model), []
    for name in ("prompts", "controls"):
        for index, prompt in enumerate(getattr(probe, name)):
            where = f"`{name}[{index}]`, {prompt!r:.40},"
            if chat:
                tokens = _encode_chat(prompt, chat, where)
            else:
                tokens = _encode_text(prompt, probe.template, tokenizer, where)
            if not tokens or max(tokens) >= known:
                raise InputError(
                    f"{where} gives no tokens that fit. Use the model's own tokenizer."
                )
            if positions and len(tokens) + reply > positions:
                raise InputError(
                    f"{where} needs {len(tokens) + reply} positions, and the model has "
                    f"{positions}. Shorten it."
                )
            encoded.append(tokens)
    return encoded


def chat_template(probe: Probe, tokenizer: Any, model: Any) -> ChatTemplate | None:
    """The probe's, if it takes one. It closes any thought, so the next token is the answer's."""
    if probe.template != "chat":
        return None
    variables = probe.chat_template_kwargs
    return ChatTemplate(tokenizer, system=probe.system, chat_template_kwargs=variables, model=model)


def _encode_text(prompt: Prompt, template: str, tokenizer: Any, where: str) -> list[int]:
    if not isinstance(prompt, str):
        raise InputError(f"{where} is a chat, which needs a chat template and template='chat'.")
    return encode_plain(tokenizer, TEMPLATES.get(template, template).replace("{prompt}", prompt))


def _encode_chat(prompt: Prompt, chat: ChatTemplate, where: str) -> list[int]:
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        raise InputError(f"{where} ends with the assistant's turn. Leave the reply out.")
    try:
        return chat.encode(prompt)
    except InputError as error:
        raise InputError(f"{where} does not fit the chat template. {error}") from error


def target_tokens(probe: Probe, tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens with which the target can open, and those of the foil."""
    target, foil = (
        _first_token_ids(probe.target, tokenizer),
        _first_token_ids(probe.foil, tokenizer),
    )
    if both := set(target) & set(foil):
        problem = (
            f"target and the foil can both open with {tokenizer.decode(min(both))!r}, and only the "
            "first token counts"
        )
        target, foil = (sorted(set(tokens) - both) for tokens in (target, foil))
        if not (target and foil):
            raise InputError(f"The {problem}. Choose openings that differ from the start.")
        logger.warning("the %s. It is counted for neither.", problem)
    return target, foil


def _first_token_ids(texts: Sequence[str], tokenizer: Any) -> list[int]:
    """The first token of each text, with and without a leading space."""
    found: set[int] = set()
    for text in map(str.strip, texts):
        # The third is for tokenizers that put a space before any text. Its line feed is dropped.
        spellings = [tokenizer.encode(gap + text, add_special_tokens=False) for gap in ("", " ")]
        after_line = tokenizer.encode(f"\n{text}", add_special_tokens=False)
        line = tokenizer.encode("\n", add_special_tokens=False)
        if after_line[: len(line)] == line:
            spellings.append(after_line[len(line) :])
        first_tokens = {
            tokens[0]
            for tokens in spellings
            if tokens
            and tokens[0] != tokenizer.unk_token_id
            and tokenizer.decode(tokens[0]).strip()
        }
        if not first_tokens:
            raise InputError(f"The tokenizer has no token for {text!r}. Choose another opening.")
        found |= first_tokens
    return sorted(found)
