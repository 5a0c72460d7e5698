"""What an editor is asked, and how its edit goes back into a row."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from rapidfuzz.distance import Prefix

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import (
    CONVERSATION_COLUMNS,
    QUERY_COLUMNS,
    SIDES,
    as_pair,
    with_system,
)
from offprints.shared.lm.chat import split_reasoning

Row = Mapping[str, Any]

_REASONING = "reasoning_content"

TEMPLATE = """\
Here are a task, a good answer to it, and a draft that falls short.

<task>
{prompt}
</task>

<good_answer>
{chosen}
</good_answer>

<draft>
{rejected}
</draft>

Repair the draft, so that it is as correct and as helpful as the good answer. Change as few words \
as you can. Wherever the draft is fine, keep its wording, its order and its formatting, and do not \
copy the good answer's. Reply with the whole repaired draft and nothing else: no tags, no \
introduction and no comments."""


@dataclass(frozen=True)
class Request:
    """One pair as plain text. The answers have no space at either end.

    Attributes:
        row_key: A hash of the whole row, if the edit depends on more of it than these texts.
        row: The first row that has this pair.
        place: Its location, for error messages.
    """

    prompt: str
    chosen: str
    rejected: str
    row_key: str = ""
    row: Row = field(default_factory=dict, compare=False)
    place: str = field(default="", compare=False)

    @classmethod
    def of(cls, row: Row, place: str, *, row_key: str = "") -> Self | None:
        """A row's texts, or None if its answers differ in more than the last message's text."""
        pair, chosen, rejected = as_pair(row), row["chosen"], row["rejected"]
        prompt = pair.get("prompt", [])
        if isinstance(chosen, str):
            cut = _prompt_length(row)
            if cut:
                prompt = with_system([{"role": "user", "content": chosen[:cut]}], row)
                prompt = prompt if len(prompt) > 1 else chosen[:cut]
            answers = chosen[cut:], rejected[cut:]
        else:
            last = chosen[-1], rejected[-1]
            if chosen[:-1] != rejected[:-1] or any(turn.get("tool_calls") for turn in last):
                return None
            prompt, answers = prompt + chosen[:-1], map(answer_text, last)
        if not isinstance(prompt, str):
            prompt = "\n\n".join(map(_turn_text, prompt))
        if tools := pair.get("tools"):
            prompt = f"tools: {json.dumps(tools, ensure_ascii=False)}\n\n{prompt}"
        chosen, rejected = (answer.strip() for answer in answers)
        return cls(prompt.strip(), chosen, rejected, row_key, row, place)

    @property
    def key(self) -> tuple[str, ...]:
        """What a cache knows it by."""
        return self.prompt, self.chosen, self.rejected, self.row_key

    @property
    def has_thought(self) -> bool:
        """Whether the answers hold reasoning, which is then part of what is edited."""
        return "</think>" in self.chosen + self.rejected

    def instruction(self, template: str) -> str:
        """The message for a language model."""
        return template.format(prompt=self.prompt, chosen=self.chosen, rejected=self.rejected)


def with_edit(row: Row, edit: str) -> Any:
    """The row's rejected answer with `edit` as its text, and all that surrounds that text kept."""
    rejected = row["rejected"]
    if isinstance(rejected, str):
        cut = _prompt_length(row)
        return rejected[:cut] + match_outer_spaces(edit, like=rejected[cut:])
    last = dict(rejected[-1])
    if any(row[side][-1].get(_REASONING) for side in SIDES):
        last[_REASONING], edit = split_reasoning(edit)
    return [*rejected[:-1], {**last, "content": match_outer_spaces(edit, like=last["content"])}]


def answer_text(turn: Row) -> str:
    """A message's text, after any reasoning that has a field of its own."""
    thought = f"<think>\n{turn[_REASONING].strip()}\n</think>\n\n" if turn.get(_REASONING) else ""
    return thought + turn["content"]


def match_outer_spaces(text: str, *, like: str) -> str:
    """Give `text` the leading and trailing whitespace of `like`, so the diff does not mark it."""
    return like[: len(like) - len(like.lstrip())] + text.strip() + like[len(like.rstrip()) :]


def check_template(template: str) -> None:
    """Refuse a template that does not show the draft, or that has unknown fields."""
    try:
        shows_draft = "\0" in Request("", "", "\0").instruction(template)
    except (KeyError, IndexError, ValueError, AttributeError) as error:
        raise InputError(
            f"The template has a field or brace that is not understood ({error}). Its fields are "
            "{prompt}, {chosen} and {rejected}; double any other brace."
        ) from None
    if not shows_draft:
        raise InputError("The template has no {rejected}, which is the text to edit. Add it.")


def _turn_text(turn: Row) -> str:
    parts = turn["content"], turn.get("tool_calls")
    return f"{turn['role']}: {' '.join(str(part) for part in parts if part)}"


def _prompt_length(row: Row) -> int:
    """The length of the implicit prompt that both text answers start with. 0 if it is explicit.

    It is their common prefix, cut back to the end of a sentence, or else of a word.
    """
    if any(row.get(name) for name in (*QUERY_COLUMNS, *CONVERSATION_COLUMNS)):
        return 0
    shared = row["chosen"][: Prefix.similarity(row["chosen"], row["rejected"])]
    for boundary in (r"(?<=[.?!:])\s|\n", r"\s"):
        if ends := [found.start() for found in re.finditer(boundary, shared) if found.start()]:
            return ends[-1]
    return len(shared)
