"""The chat template that stage 2 teaches, and the tokens of a dialogue under it."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError, first_line
from offprints.shared.io.pairs import RowError, shared_length
from offprints.shared.io.text import read_text
from offprints.shared.lm.chat import split_reasoning
from offprints.shared.trainer.tokenization import check_rendered

from .rows import response_of
from .scoring import Passage
from .texts import added_bos

logger = logging.getLogger(__name__)

# For a base model. It needs no new token, so an adapter can learn it too.
PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)
_REASONING = "reasoning_content"
_TRIAL_CHAT = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]


def template_settings(tokenizer: Any, source: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The attributes that give a tokenizer its template, and the token that ends a turn.

    Args:
        tokenizer: The model's.
        source: A Jinja file, or the name of a model whose template to take. By default the
            tokenizer keeps its own, or gets a plain one.
    """
    settings = {"chat_template": tokenizer.chat_template, "eos_token": tokenizer.eos_token}
    if source is not None and Path(source).suffix in (".jinja", ".j2"):
        settings["chat_template"] = read_text(Path(source))
    elif source is not None:
        settings = _template_of_model(os.fspath(source), tokenizer)
    elif not tokenizer.chat_template:
        logger.warning(
            "The model has no chat template, so a plain one is used: '### User', '### Assistant'. "
            "`chat_template` gives another."
        )
        settings["chat_template"] = ("{{ bos_token }}" if added_bos(tokenizer) else "") + PLAIN

    trial = copy.copy(tokenizer)
    trial.chat_template = settings["chat_template"]
    try:
        text = lm.ChatTemplate(trial).conversation(_TRIAL_CHAT)
    except InputError as error:
        reason = first_line(error.__cause__ or error)
        raise InputError(f"{source}: this template fails ({reason}).") from error
    if not all(turn["content"] in text for turn in _TRIAL_CHAT):
        raise InputError(f"{source}: this is no chat template, as it leaves the messages out.")
    return settings


def _template_of_model(name: str, tokenizer: Any) -> dict[str, Any]:
    """Another model's template and end token, if `tokenizer` has all the tokens they need."""
    other: Any = lm.load_tokenizer(name)
    if not other.chat_template:
        raise InputError(f"{name} has no chat template. Name a chat model, or a .jinja file.")
    text, known = lm.ChatTemplate(other).conversation(_TRIAL_CHAT), tokenizer.get_vocab()
    needed = [token for token in other.get_added_vocab() if token in text] + [other.eos_token]
    if missing := [token for token in needed if token not in known]:
        raise InputError(
            f"The template of {name} needs the token {missing[0]!r}, which the model lacks. Use "
            "that of its own chat model, or leave `chat_template` out."
        )
    return {"chat_template": other.chat_template, "eos_token": other.eos_token}


def with_template(tokenizer: Any, settings: Mapping[str, Any]) -> Any:
    """Set the result of `template_settings` on a tokenizer, in place, and return it."""
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tokenizer


def response_passage(
    row: Mapping[str, Any], template: lm.ChatTemplate, max_length: int
) -> Passage | None:
    """An answer after its templated query. None if the template or `max_length` refuses the row.

    No thought is scored, nor the tokens that close a turn, which the model has yet to be taught.
    """
    (response,), prompt = response_of(row), row["prompt"]
    arguments = {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})}

    def render(*turns: Any) -> str:
        return template.conversation([*prompt, *turns], **arguments)

    try:
        query = template.prompt(prompt, **arguments)
        sides = [response, *row.get("rejected", ())]
        dialogues = list(map(render, sides))
        for side, text in zip(sides, dialogues, strict=True):
            check_rendered(text, [*prompt, side], arguments["tools"] or [])
            if side.get(_REASONING) and text == render(_without(side, _REASONING)):
                return None
        reasoning, answer = split_reasoning(response["content"])
        if response.get("tool_calls"):  # Only the template knows how a call is written.
            blank = _without(response, "tool_calls")
            opening, _, closing = render(blank | {"content": "\0"}).rpartition("\0")
            whole = dialogues[0].removesuffix(closing)
            query, answer = whole[: (cut := shared_length(opening, whole))], whole[cut:]
        elif answer.strip() and (reasoning or response.get(_REASONING)):
            # The answer follows its own thought, as it will in training.
            query = dialogues[0].rpartition(answer.strip())[0] or query
    except (InputError, RowError, TypeError):
        return None
    if not answer.strip():
        return None
    texts = [query, query + answer, *dialogues]
    query_ids, ids, *others = template.tokenizer(texts, add_special_tokens=False)["input_ids"]
    # The query's last token may merge with the answer's first.
    start = max(1, shared_length(query_ids, ids))
    fits = max(map(len, [ids, *others])) <= max_length
    return Passage(ids, start) if fits and start < len(ids) else None


def _without(turn: Mapping[str, Any], field: str) -> dict[str, Any]:
    return {name: value for name, value in turn.items() if name != field}


def without_query(passage: Passage, tokenizer: Any) -> Passage:
    """The same scored tokens with no query. A start token lets the first one be scored too."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return Passage([start, *passage.ids[passage.start :]])
