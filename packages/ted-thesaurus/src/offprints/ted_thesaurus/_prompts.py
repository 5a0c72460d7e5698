"""The wording of both settings, and the default phrases and prompts. All are model-written."""

import re
from collections.abc import Sequence
from importlib.resources import files
from numbers import Integral

from offprints.shared.errors import InputError
from offprints.shared.validate import check_counts

from ._names import Setting, distinct

_SLOT = re.compile(r"(?:\b(?P<article>[Aa])n? )?\{phrase\} ?(?P<next>\w?)")


def _lines(name: str) -> tuple[str, ...]:
    return tuple(
        (files("offprints.ted_thesaurus") / "defaults" / name).read_text("utf-8").splitlines()
    )


PHRASES = _lines("phrases.txt")


def choose_prompts(
    prompts: Sequence[str] | int, setting: Setting, *, held_out: bool
) -> tuple[str, ...]:
    """The user's prompts, or so many of ours: one half of those embeds, and the other tests."""
    if not isinstance(prompts, Integral):
        own = distinct("prompts", prompts)
        if setting == "editing" and any("{phrase}" in prompt for prompt in own):
            raise InputError("A prompt has {phrase}, which editing does not fill. Use steering.")
        return own
    prompts = int(prompts)
    check_counts(prompts=prompts)
    ours = _lines("questions.txt" if setting == "editing" else "topics.txt")[held_out::2]
    if prompts > len(ours):
        raise InputError(
            f"{prompts} prompts were asked for, and {len(ours)} come with the package."
        )
    if setting == "editing":
        return ours[:prompts]
    return tuple(f"Write a {{phrase}} paragraph about {topic}." for topic in ours[:prompts])


def edit_request(question: str, answer: str, phrase: str | None) -> tuple[str, str]:
    """The context and the instruction of a request to edit. Without a phrase, it is generic."""
    aim = "" if phrase is None else f" to make it as {phrase} as possible"
    context = f"Question: {question}\n\nAnswer: {answer}\n\n"
    return context, f"Rewrite the answer{aim}. Reply with only the new answer."


def writing_request(request: str, phrase: str | None) -> tuple[str, str]:
    """The same for a request to write. The phrase fills any `{phrase}`, and is stressed again."""

    def fill(slot: re.Match[str]) -> str:
        words = " ".join(filter(None, (phrase, slot["next"])))
        if not slot["article"]:
            return words
        return f"{slot['article']}{'n' if words.lower().startswith(tuple('aeiou')) else ''} {words}"

    stress = "" if phrase is None else f" Make it very {phrase}."
    return "", _SLOT.sub(fill, request).strip() + stress
