"""What an editor is asked, and how its edit goes back into a row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rapidfuzz.distance import Prefix

from offprints.shared.errors import InputError

Row = Mapping[str, Any]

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
    """One pair as plain text. The answers have no space at either end."""

    prompt: str
    chosen: str
    rejected: str

    @classmethod
    def of(cls, row: Row) -> Self | None:
        """A row's texts, or None if its answers differ in more than the last message's text."""
        chosen, rejected = row["chosen"], row["rejected"]
        if isinstance(chosen, str):
            cut = _prompt_length(row)
            prompt = row.get("prompt") or chosen[:cut]
            return cls(prompt.strip(), chosen[cut:].strip(), rejected[cut:].strip())
        last = (chosen[-1], rejected[-1])
        is_text = all(isinstance(m.get("content"), str) and not m.get("tool_calls") for m in last)
        if not is_text or chosen[:-1] != rejected[:-1]:
            return None
        earlier = row["prompt"] if isinstance(row.get("prompt"), list) else []
        turns = [
            f"{m['role']}: {m.get('content') or m.get('tool_calls') or ''}"
            for m in earlier + chosen[:-1]
        ]
        return cls("\n\n".join(turns), last[0]["content"].strip(), last[1]["content"].strip())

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
    last = rejected[-1]
    return [*rejected[:-1], {**last, "content": match_outer_spaces(edit, like=last["content"])}]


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


def _prompt_length(row: Row) -> int:
    """The length of the implicit prompt that both text answers start with. 0 if it is explicit.

    It is their common prefix, cut back to the end of a sentence, or else of a word.
    """
    if "prompt" in row:
        return 0
    shared = row["chosen"][: Prefix.similarity(row["chosen"], row["rejected"])]
    for boundary in (r"(?<=[.?!:])\s|\n", r"\s"):
        if ends := [found.start() for found in re.finditer(boundary, shared) if found.start()]:
            return ends[-1]
    return len(shared)
