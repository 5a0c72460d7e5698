"""Rewriting by a chat model: the paper's two steps, and its simpler relatives."""

import functools
import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.chat import Reply
from offprints.shared.validate import check_choice, check_counts

from ._attributes import ATTRIBUTES, CONTROL, Attribute
from ._names import Mode
from ._prompts import WORDING, is_echo, rewrite_message, words_in, words_message
from ._request import Draft, Request
from ._validity import checked, cleaned

_ANYHOW = "Change a few of its words, in any way you like."
_DRAWS = tuple(Attribute(f"random-{draw}", "nothing", _ANYHOW, _ANYHOW) for draw in range(1, 16))

Keep = Callable[[str, Draft], None]


@dataclass(frozen=True)
class Question:
    """A message, the name that its reply is kept under, and a text about as long as that reply."""

    key: str
    message: str
    about: str


Done = Callable[[Question, Reply], None]


def function_name(function: Any) -> str:
    """What a bank calls a function: its name, and a hash of its source if that can be found."""
    if isinstance(name := getattr(function, "name", None), str):
        return name
    if isinstance(function, functools.partial):
        return f"{function_name(function.func)} {_plain_values(function.args, function.keywords)}"
    code = function if inspect.isroutine(function) else type(function)
    try:
        name = f"{code.__qualname__} {content_key(inspect.getsource(code)):.8}"
    except (OSError, TypeError):
        name = code.__qualname__
    is_closure = inspect.isfunction(function) and function.__closure__
    held = inspect.getclosurevars(function).nonlocals if is_closure else {}
    texts = {key: value for key, value in held.items() if isinstance(value, str)}
    return f"{name} {_plain_values((), texts)}" if texts else name


def _plain_values(arguments: Sequence[Any], named: Mapping[str, Any]) -> str:
    """A hash of the texts and numbers among them. Other objects count by their type."""
    values = [*enumerate(arguments), *sorted(named.items())]
    plain = [(k, v if isinstance(v, str | int | float) else type(v).__name__) for k, v in values]
    return f"{content_key(plain):.8}"


def temperature_for(mode: Mode, temperature: float | None) -> float:
    """Greedy by default, except for the random baseline, whose draws must differ."""
    if temperature is None:
        return float(mode == "random")
    if not 0 <= temperature < math.inf or (mode == "random" and not temperature):
        raise InputError(
            f"`temperature` is {temperature}. It must be finite, and 0 or more; in the mode "
            "'random', above 0."
        )
    return float(temperature)


@public
class ChatRewriter:
    """A rewriter that asks a chat model, through a function of yours.

    Args:
        chat: Takes a message and gives the reply.
        mode: `"two-step"` is the paper's method: find the words that bear on each attribute, and
            then rewrite around them. `"only-words"` allows no other word to change, and
            `"no-words"` skips the first step. `"one-step"` shows only the response and one plain
            instruction, for small models. `"random"` is the baseline: 15 rewrites with no
            attribute.
        show_scores: Tell the model both rewards, and not only which response won.
        workers: How many calls of `chat` may run at once.
    """

    def __init__(
        self,
        chat: Callable[[str], Any],
        *,
        mode: Mode = "two-step",
        show_scores: bool = False,
        workers: int = 1,
    ) -> None:
        check_choice("mode", mode, Mode)
        check_counts(workers=workers)
        if show_scores and mode in ("one-step", "random"):
            raise InputError(f"The mode {mode!r} shows no scores. Leave out `show_scores`.")
        self._chat, self._show_scores, self._workers = chat, show_scores, workers
        self._mode: Mode = mode
        self.attributes = _DRAWS if mode == "random" else ATTRIBUTES

    @property
    def name(self) -> str:
        """What a bank knows it by. It changes with any setting that changes the rewrites."""
        model, *settings = self._identity()
        return f"{model}, {self._mode} {content_key(settings, self._show_scores, WORDING):.8}"

    def __call__(self, requests: Sequence[Request]) -> list[str | None]:
        """The rewrites, with None for each that failed."""
        drafts: dict[str, Draft] = {}
        self._write(requests, drafts, drafts.__setitem__)
        results = (checked(request, drafts[request.key]) for request in requests)
        return [None if result.fault else result.text for result in results]

    def _identity(self) -> tuple[object, ...]:
        return (function_name(self._chat),)

    def _write(self, requests: Sequence[Request], kept: Mapping[str, Draft], keep: Keep) -> None:
        """Hand each reply that is not in `kept` to `keep`, which puts it there, as it arrives."""
        if self._mode == "random" and {each.definition for each in requests} - {*_DRAWS, CONTROL}:
            raise InputError("The mode 'random' uses no attribute. Leave the attributes out.")
        pending = {request.key: request for request in requests if request.key not in kept}
        has_step_one = self._mode in ("two-step", "only-words")
        words = self._find_words(requests, kept, keep) if has_step_one else {}

        def message(request: Request) -> str:
            found = words.get(request.key, [])
            return rewrite_message(request, self._mode, found, show_scores=self._show_scores)

        def done(question: Question, reply: Reply) -> None:
            request = pending[question.key]
            fault = "echo" if is_echo(cleaned(reply.text, request.response), request) else None
            keep(question.key, Draft(reply.text, fault if reply.finished else "cut_off"))

        self._ask([Question(key, message(x), x.response) for key, x in pending.items()], done)

    def _find_words(
        self, requests: Sequence[Request], kept: Mapping[str, Draft], keep: Keep
    ) -> dict[str, list[str]]:
        groups: dict[str, dict[str, Request]] = defaultdict(dict)
        for each in requests:
            if each.definition != CONTROL:
                response = content_key(each.prompt, each.response, each.other, each.side)
                groups[response][each.key] = each

        questions, asked_in = {}, {}
        for group in (list(x.values()) for x in groups.values() if x.keys() - kept.keys()):
            message = words_message(group, show_scores=self._show_scores)
            key = content_key("words", message)
            about = "\n".join(f"{each.attribute}: word, word, word" for each in group)
            questions[key] = Question(key, message, about)
            asked_in[key] = group
        self._ask(
            [question for key, question in questions.items() if key not in kept],
            lambda question, reply: keep(question.key, Draft(reply.text)),
        )

        words = {x.key: words_in(kept[key].text, x) for key in asked_in for x in asked_in[key]}
        blank = sum(not any(words[each.key] for each in group) for group in asked_in.values())
        if 2 * blank > len(asked_in):
            warnings.warn(
                f"Step 1 gave no usable word for {blank} of {len(asked_in)} responses, which are "
                "rewritten without. Use a stronger model, or the mode 'one-step'.",
                stacklevel=2,
            )
        return words

    def _ask(self, questions: Sequence[Question], done: Done) -> None:
        def ask(question: Question) -> None:
            reply = self._chat(question.message)
            if not isinstance(reply, Reply | str | None):
                raise InputError(f"The chat function returned {reply!r:.60}. It must give text.")
            # In the worker, so that a reply under way at an interrupt is kept too.
            done(question, reply if isinstance(reply, Reply) else Reply(reply or ""))

        if self._workers == 1:
            for question in questions:
                ask(question)
            return
        pool = ThreadPoolExecutor(self._workers)
        try:
            for future in as_completed([pool.submit(ask, question) for question in questions]):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
