"""Turn a probe's prompts, target and foil into token ids."""

import logging
from itertools import product
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.lm import max_positions
from offprints.shared.lm.prompts import ChatTemplate, encode_plain

from .probe import TEMPLATES, Probe, Prompt

logger = logging.getLogger(__name__)

Opening = tuple[int, ...]  # The tokens with which a reply starts.


def encode(probe: Probe, tokenizer: Any, model: Any, *, room: int = 0) -> list[list[int]]:
    """The token ids of the prompts and then the controls, each with `room` for more after it."""
    if probe.template == "chat" and not tokenizer.chat_template:
        raise InputError(
            "`template` is 'chat', but the tokenizer has no chat template. Use another."
        )
    positions, known = max_positions(model), model.config.get_text_config().vocab_size
    reply = max(room, probe.max_new_tokens if probe.generates else 0)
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


def target_tokens(probe: Probe, tokenizer: Any) -> tuple[list[Opening], list[Opening]]:
    """The tokens of each way in which the target can open a reply, and those of the foil."""
    length = 1 if probe.first_token_only else None
    target, foil = (
        {tokens[:length] for text in texts for tokens in _spellings(text.strip(), tokenizer)}
        for texts in (probe.target, probe.foil)
    )
    if both := target & foil:
        problem = f"target and the foil can both open with {tokenizer.decode(min(both))!r}"
        target, foil = target - both, foil - both
        if not (target and foil):
            raise InputError(f"The {problem}. Choose openings that differ.")
        logger.warning("the %s. It is counted for neither.", problem)
    for short, long in (*product(target, foil), *product(foil, target)):
        if _begins(short, long):
            raise InputError(
                f"A reply that opens with {tokenizer.decode(long)!r} would count for both the "
                f"target and the foil. Lengthen {tokenizer.decode(short)!r} until they differ."
            )
    return _shortest(target), _shortest(foil)


def _begins(short: Opening, long: Opening) -> bool:
    return short != long and long[: len(short)] == short


def _shortest(openings: set[Opening]) -> list[Opening]:
    """Without those that another begins, whose probability would count twice."""
    return sorted(long for long in openings if not any(_begins(x, long) for x in openings))


def _spellings(text: str, tokenizer: Any) -> list[Opening]:
    """The text's tokens, with and without a leading space."""
    # The third is for tokenizers that put a space before any text. Its line feed is dropped.
    spellings = [tokenizer.encode(gap + text, add_special_tokens=False) for gap in ("", " ")]
    after_line = tokenizer.encode(f"\n{text}", add_special_tokens=False)
    line = tokenizer.encode("\n", add_special_tokens=False)
    if after_line[: len(line)] == line:
        spellings.append(after_line[len(line) :])
    known = [tuple(tokens) for tokens in spellings if tokenizer.unk_token_id not in tokens]
    if found := [tokens for tokens in known if tokenizer.decode(tokens[:1]).strip()]:
        return found
    raise InputError(f"The tokenizer has no token for {text!r}. Choose another opening.")
