"""The wording of both settings, and the default phrases and prompts. All are model-written."""

import re
from collections.abc import Sequence
from importlib.resources import files
from numbers import Integral

from offprints.shared.errors import InputError
from offprints.shared.validate import check_counts

from .._adapters.phrases import check_texts
from .config import Setting

_SLOT = re.compile(r"(?:\b(?P<article>[Aa])n?[ \xa0])?\{phrase\}[ \xa0]?(?P<next>\w?)")
_MISSPELT_SLOT = re.compile(r"(?!\{phrase\}(?!\}))\{+ *(?i:phrases?|word|adjective) *\}+")


def _lines(name: str) -> tuple[str, ...]:
    return tuple(
        (files("offprints.ted_thesaurus._method") / "defaults" / name)
        .read_text("utf-8")
        .splitlines()
    )


PHRASES = _lines("phrases.txt")


def choose_prompts(
    prompts: Sequence[str] | int, setting: Setting, *, held_out: bool
) -> tuple[str, ...]:
    """The user's prompts, or that many defaults. Half of the defaults are held out for `verify`."""
    if not isinstance(prompts, Integral):
        given = check_texts("prompts", prompts)
        if slot := next(filter(None, map(_MISSPELT_SLOT.search, given)), None):
            raise InputError(f"A prompt has {slot[0]}, which is not filled. Write {{phrase}}.")
        if setting == "editing" and any("{phrase}" in prompt for prompt in given):
            raise InputError("A prompt has {phrase}, which editing does not fill. Use steering.")
        return given
    prompts = int(prompts)
    check_counts(prompts=prompts)
    lines = _lines("questions.txt" if setting == "editing" else "topics.txt")
    defaults = lines[1::2] if held_out else lines[::2]
    if prompts > len(defaults):
        raise InputError(
            f"{prompts} prompts were asked for, and {len(defaults)} come with the package."
        )
    if setting == "editing":
        return defaults[:prompts]
    return tuple(f"Write a {{phrase}} paragraph about {topic}." for topic in defaults[:prompts])


def edit_request(question: str, answer: str, phrase: str | None) -> tuple[str, str]:
    """The context and the instruction of a request to edit. Without a phrase, it is generic."""
    aim = "" if phrase is None else f" to make it as {phrase} as possible"
    context = f"Question: {question}\n\nAnswer: {answer}\n\n"
    return context, f"Rewrite the answer{aim}. Reply with only the new answer."


def writing_request(request: str, phrase: str | None) -> tuple[str, str]:
    """An empty context, and an instruction to write. The phrase fills any `{phrase}` in it."""

    def fill(slot: re.Match[str]) -> str:
        words = " ".join(filter(None, (phrase, slot["next"])))
        if not slot["article"]:
            return words
        return f"{slot['article']}{'n' if words.lower().startswith(tuple('aeiou')) else ''} {words}"

    stress = "" if phrase is None else f" Make it very {phrase}."
    return "", _SLOT.sub(fill, request).strip() + stress
