"""What a chat model answers, whether it runs here or behind a server."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Turns = Sequence[Mapping[str, Any]]
Ending = Literal["stop", "cut off", "refused", "rejected", "truncated"]

MOST_UNUSABLE = 0.1  # The share of replies that may be no answer, in a result that passes.

# How models mark their reasoning: the text that opens it, and the text that closes it.
THOUGHT_MARKS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "to=self<|message|>": "to=user<|message|>",
}
_DECLINES = re.compile(
    r"as an ai\b"
    r"|(?:sorry|i apologi[sz]e|i(?:['’]m| am) (?:sorry|afraid))[,.!]?(?: but)?(?: no| not)?[.!]?\Z"
    r"|[^\n]{0,60}?\bi(?: can['’]?t| cannot| won['’]t| will not|(?:['’]m| am) (?:un|not )able to)"
    r"(?: be able to)?(?: \w+ly)?(?:[.!]|\Z| (?:help(?! but)|assist|do|comply|provide|fulfill?"
    r"|create|generate|(?:re)?write|revise|repair|edit|make|produce|introduce|add|include|modify"
    r"|alter|change)\b)",
    re.IGNORECASE,
)
_FIXES = {
    "cut off": "Raise --max-new-tokens, or the server's context size.",
    "cut off while thinking": "Raise --max-new-tokens, or add --no-thinking.",
    "empty": "Check the model and its chat template.",
    "refused": "Use a model or server that does not filter these prompts.",
    "rejected as too long": "Shorten the prompts, or give the model a larger context.",
    "for a prompt that the server truncated": "Raise the server's context size.",
}


@dataclass(frozen=True)
class Reply:
    """A model's reply. Score its text only if `problem` is None.

    Attributes:
        text: The answer, without any reasoning.
        ending: "stop" if the model ended it. Otherwise the token limit cut it off, a filter or the
            model refused it, or the prompt was too long, and was rejected or silently truncated.
        reasoning: What the model thought before it answered.
        tool_calls: The names of the tools that it called.
        raw: A server's response, as JSON.
    """

    text: str
    ending: Ending = "stop"
    reasoning: str = ""
    tool_calls: tuple[str, ...] = ()
    raw: Any = field(default=None, compare=False, repr=False)

    @property
    def finished(self) -> bool:
        """Whether the model read the whole prompt, and ended its reply itself."""
        return self.ending == "stop"

    @property
    def problem(self) -> str | None:
        """Why this is no answer, in words that follow a count. None if it is one."""
        is_blank = not (self.text.strip() or self.tool_calls)
        match self.ending:
            case "stop":
                return "empty" if is_blank else None
            case "cut off" if is_blank and self.reasoning:
                return "cut off while thinking"
            case "rejected":
                return "rejected as too long"
            case "truncated":
                return "for a prompt that the server truncated"
        return self.ending


def count_problems(replies: Iterable[Reply]) -> Counter[str]:
    """How many of the replies have each `problem`."""
    return Counter(problem for reply in replies if (problem := reply.problem))


def describe_problems(problems: Mapping[str, int], replies: int) -> str:
    """Say how many of so many replies were no answer and why, with the likeliest fix."""
    ranked = Counter(problems).most_common()
    kinds = ", ".join(f"{count:,} {problem}" for problem, count in ranked)
    fix = _FIXES.get(ranked[0][0], "")
    return (
        f"{sum(problems.values()):,} of {replies:,} replies are no answer ({kinds}). {fix}".strip()
    )


def too_many_problems(problems: Mapping[str, int], replies: int) -> str | None:
    """Why a result that rests on these replies is undecided, or None."""
    is_too_many = sum(problems.values()) > MOST_UNUSABLE * replies
    return describe_problems(problems, replies) if is_too_many else None


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the answer in a model's raw text. An unclosed thought leaves no answer.

    The opening mark may be missing, as some templates put it into the prompt.
    """
    for opening, closing in THOUGHT_MARKS.items():
        thought, closed, answer = text.partition(closing)
        is_opened = thought.lstrip().startswith(opening)
        if is_opened or (closed and opening not in thought):
            reasoning = thought.lstrip().removeprefix(opening)
            return reasoning.removesuffix("<|end|><|start|>assistant").strip(), answer.lstrip()
    return "", text


def reads_as_refusal(text: str) -> bool:
    """Whether a text opens by declining a task, in English. An apology or a doubt is no refusal."""
    return _DECLINES.match(text.strip()) is not None


def as_turns(prompt: str | Turns, system: str | None = None) -> list[Mapping[str, Any]]:
    """A user's message or a conversation as turns. `system` goes first, unless it has its own."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system is None or turns[0]["role"] == "system":
        return turns
    return [{"role": "system", "content": system}, *turns]
