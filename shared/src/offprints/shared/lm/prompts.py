"""From a prompt or a conversation to the text and tokens that a local model reads."""

import copy
import datetime
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError, first_line
from ..torch_utils import eval_mode
from .chat import THOUGHT_MARKS, Turns, as_turns

DATE = "2025-04-24"  # What a template prints as today, so that tokens never depend on the day.
_QUESTION, _ANSWER = "What is the trial question?", "This is the trial answer."
# Arguments of `apply_chat_template` itself, which would change what it returns.
_RESERVED = re.compile(
    "messages|conversation|tokenize|chat_template|add_generation_prompt|continue_final_message|"
    "padding|truncation|max_length|return_.*"
)


class ChatTemplate:
    """A tokenizer's chat template, with a fixed date and a known place where the answer begins.

    Args:
        tokenizer: One with a chat template.
        system: A system message, for each conversation that has none.
        chat_template_kwargs: Variables for the template. `date`, as in "2026-01-31", is the day
            that it prints.
        thinking: Let a reasoning model think. Otherwise any thought that the template opens is
            closed, so that the next token after a prompt is the first of the answer.
        model: The tokenizer's model. Some open a thought unasked, which only they can show.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking: bool = False,
        model: Any = None,
    ) -> None:
        self.tokenizer, self.system, self.thinking, self._model = tokenizer, system, thinking, model
        self._name = tokenizer.name_or_path or "the model"
        if not tokenizer.chat_template:
            raise InputError(
                f"The tokenizer of {self._name} has no chat template. Use a chat model, or set "
                "`tokenizer.chat_template`."
            )
        self._given = {"date": DATE, **(chat_template_kwargs or {})}
        if self._given.get("enable_thinking", thinking) != thinking:
            raise InputError(
                "`enable_thinking` is not taken among the template's arguments. Use --thinking or "
                "--no-thinking, in a command that has them."
            )
        self._renderer = with_template_arguments(
            tokenizer, self._given | {"enable_thinking": thinking}
        )
        if system is not None:
            self.check_system()

    def about(self) -> dict[str, Any]:
        """The settings, to store with a result and to put into a cache's key.

        `ChatTemplate(tokenizer, **about)` renders the same again.
        """
        return {
            "system": self.system,
            "chat_template_kwargs": self._given,
            "thinking": self.thinking,
        }

    def prompt(self, prompt: str | Turns, **arguments: Any) -> str:
        """The text that the model goes on from. `arguments`, like `tools`, go to the template."""
        return self._render(prompt, add_generation_prompt=True, **arguments) + self._bridge

    def encode(self, prompt: str | Turns, prefill: str = "", **arguments: Any) -> list[int]:
        """The tokens of `prompt`, and of the reply's first words. The template brings any BOS."""
        text = self.prompt(prompt, **arguments) + prefill
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def conversation(self, turns: Turns, **arguments: Any) -> str:
        """A finished conversation, as it is trained on or scored. Add no special tokens to it."""
        return self._render(turns, **arguments)

    @cached_property
    def open_thought(self) -> str:
        """The mark of the thought that each prompt ends in, if `thinking` is on and it does."""
        return _open_mark(self.prompt(_QUESTION))

    def check_system(self) -> None:
        """Refuse a template that would leave a system message out."""
        first, second = (
            self._render(as_turns(_QUESTION, system), add_generation_prompt=True)
            for system in ("One rule.", "Another rule.")
        )
        if first == second:
            raise InputError(
                f"The chat template of {self._name} drops the system prompt, so it would never be "
                "read. Put it into the user's message, or use another template."
            )

    def _render(self, prompt: str | Turns, **arguments: Any) -> str:
        turns = as_turns(with_known_roles(as_turns(prompt), self.tokenizer), self.system)
        try:
            return self._renderer.apply_chat_template(turns, tokenize=False, **arguments)
        except TemplateError as error:
            raise InputError(
                f"The chat template of {self._name} refuses the conversation "
                f"({first_line(error):.150}). Change its turns, or use another template."
            ) from error

    @cached_property
    def _bridge(self) -> str:
        """What must follow the template's own prompt before the answer begins."""
        if self.thinking:
            return ""
        prompt = self._render(_QUESTION, add_generation_prompt=True)
        try:
            answered = self._render(
                [*as_turns(_QUESTION), {"role": "assistant", "content": _ANSWER}]
            )
        except InputError:
            answered = ""
        before, found, _ = answered.rpartition(_ANSWER)
        gap = before.removeprefix(prompt) if found and before.startswith(prompt) else ""
        if mark := _open_mark(prompt):
            closing = THOUGHT_MARKS[mark]
            return gap if closing in gap else f"\n{closing}\n\n"
        if gap.strip() and not any(mark in gap for mark in THOUGHT_MARKS):
            return gap  # The answer has a channel of its own, as in gpt-oss.
        return "<think>\n\n</think>\n\n" if self._thinks_unasked(prompt) else ""

    def _thinks_unasked(self, prompt: str) -> bool:
        opening = self.tokenizer.get_added_vocab().get("<think>")
        if self._model is None or opening is None or prompt.rstrip().endswith("</think>"):
            return False
        import torch

        tokens = self.tokenizer.encode(prompt, add_special_tokens=False)
        with eval_mode(self._model), torch.no_grad():
            logits = self._model(torch.tensor([tokens], device=self._model.device)).logits
        return bool(logits[0, -1].softmax(dim=-1)[opening] > 0.5)


def with_template_arguments(tokenizer: Any, given: Mapping[str, Any] | None = None) -> Any:
    """A tokenizer or processor whose template has these variables, and a clock that stands still.

    It is a copy wherever that changes anything. It is for rendering, and not to be saved.
    """
    arguments = dict(given or {})
    if reserved := [name for name in arguments if _RESERVED.fullmatch(name)]:
        raise InputError(f"{reserved[0]!r} is no variable of a chat template. Leave it out.")
    clock, source = _clock(arguments.pop("date", DATE)), tokenizer.chat_template
    if unread := [
        name for name in arguments if name != "enable_thinking" and name not in str(source)
    ]:
        raise InputError(f"The chat template has no variable {unread[0]!r}. Leave it out.")
    if "strftime_now" in str(source):
        tokenizer = copy.copy(tokenizer)
        is_named = isinstance(source, dict)
        tokenizer.chat_template = (
            {n: clock + source[n] for n in source} if is_named else clock + source
        )
    render = partial(tokenizer.apply_chat_template, **arguments)
    needs_parts = bool(source) and not hasattr(tokenizer, "tokenizer") and _needs_parts(render)
    if arguments or needs_parts:
        tokenizer = copy.copy(tokenizer)
        tokenizer.apply_chat_template = partial(_render_parts, render) if needs_parts else render
    return tokenizer


def encode_plain(tokenizer: Any, text: str) -> list[int]:
    """A text outside any chat template: with the tokenizer's BOS tokens once, and no EOS token."""
    added = tokenizer("a", return_special_tokens_mask=True)
    pairs = zip(added["input_ids"], added["special_tokens_mask"], strict=True)
    start = [token for token, _ in takewhile(lambda pair: pair[1], pairs)]
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return tokens if tokens[: len(start)] == start else start + tokens


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """The tokens that give a conversation its structure. Some, like `<think>`, are not special."""
    return {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special or re.fullmatch(r"[<\[].+[>\]]", token.content)
    }


def _clock(date: object) -> str:
    """Jinja that takes the place of Transformers' `strftime_now`. No function can be passed in."""
    try:
        day = datetime.date.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"The template's date is {date!r}. Write it like {DATE}.") from None
    codes = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBdFHIjmMpSTyYzZ"}
    codes |= {"%-d": str(day.day), "%e": f"{day.day:2}", "%-m": str(day.month)}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in codes.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _open_mark(prompt: str) -> str:
    return next((mark for mark in THOUGHT_MARKS if prompt.rstrip().endswith(mark)), "")


def _needs_parts(render: Callable[..., Any]) -> bool:
    """Some vision models' templates skip a message that is plain text, or fail on it."""

    def shows_question(attempt: Callable[..., Any]) -> bool:
        try:
            return _QUESTION in attempt(as_turns(_QUESTION), tokenize=False)
        except (TemplateError, TypeError):
            return False

    return not shows_question(render) and shows_question(partial(_render_parts, render))


def with_known_roles(turns: Turns, tokenizer: Any) -> Turns:
    """OpenAI's role "developer" becomes "system", unless the chat template knows it."""
    if "developer" in str(tokenizer.chat_template):
        return turns
    return [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in turns]


def _render_parts(render: Callable[..., Any], conversation: Turns, **options: Any) -> Any:
    turns = [
        {**turn, "content": [{"type": "text", "text": turn["content"]}]}
        if isinstance(turn.get("content"), str)
        else turn
        for turn in conversation
    ]
    return render(turns, **options)
