"""Rewriting by a chat model: the paper's two steps, its ablations and the random baseline."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.io.identity import Identity, function_identity
from offprints.shared.lm.chat import Reply
from offprints.shared.threads import as_completed
from offprints.shared.validate import check_choice, check_float

from .._adapters.limits import check_sizes
from .attributes import ATTRIBUTES, CONTROL, Attribute
from .config import Mode
from .prompts import PROMPT_VERSION, is_echo, parse_words, rewrite_message, words_message
from .request import Draft, Request
from .rules import Rules
from .validity import checked, cleaned

_ANY_CHANGE = "Change a few of its words, in any way you like."
_RANDOM_ATTRIBUTES = tuple(
    Attribute(f"random-{draw}", "nothing", _ANY_CHANGE, _ANY_CHANGE) for draw in range(1, 16)
)

SaveDraft = Callable[[str, Draft], None]


@dataclass(frozen=True)
class ChatQuery:
    """One message to the chat model.

    Attributes:
        key: What its reply is saved under.
        message: The message.
        length_hint: A text about as long as the expected reply, to set a token limit by.
    """

    key: str
    message: str
    length_hint: str


OnReply = Callable[[ChatQuery, Reply], None]


def identify(rewriter: Any) -> Identity:
    """A rewriter's name in a bank's header, and whether that covers all that decides its texts."""
    if isinstance(rewriter, ChatRewriter):
        return Identity(rewriter.name, rewriter._is_identified())
    if isinstance(name := getattr(rewriter, "name", None), str):
        return Identity(name, isinstance(rewriter, Rules))
    found = function_identity(rewriter)
    name = getattr(rewriter, "__qualname__", type(rewriter).__qualname__)
    return Identity(f"{name} {found.key:.8}", found.is_complete)


def temperature_for(mode: Mode, temperature: float | None) -> float:
    """Greedy by default, except for the random baseline, whose draws must differ."""
    if temperature is None:
        return float(mode == "random")
    if mode == "random" and temperature == 0:
        raise InputError("`temperature` is 0. In the mode 'random' it must be above 0.")
    return check_float("temperature", temperature, least=0)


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

    _url: str | None = None  # A server's.
    _about: Any = None  # The settings of a model's chat template or server.

    def __init__(
        self,
        chat: Callable[[str], Any],
        *,
        mode: Mode = "two-step",
        show_scores: bool = False,
        workers: int = 1,
    ) -> None:
        check_choice("mode", mode, Mode)
        check_sizes(workers=workers)
        if show_scores and mode in ("one-step", "random"):
            raise InputError(f"The mode {mode!r} shows no scores. Leave out `show_scores`.")
        self._chat, self._show_scores, self._workers = chat, show_scores, workers
        self._mode: Mode = mode
        self.attributes = _RANDOM_ATTRIBUTES if mode == "random" else ATTRIBUTES

    @property
    def name(self) -> str:
        """What a bank knows it by. It changes with any setting that changes the rewrites."""
        model, *settings = self._identity()
        digest = content_key(settings, self._show_scores, PROMPT_VERSION)
        return f"{model}, {self._mode} {digest:.8}"

    def __call__(self, requests: Sequence[Request]) -> list[str | None]:
        """The rewrites, with None for each that failed."""
        drafts: dict[str, Draft] = {}
        self._write(requests, drafts, drafts.__setitem__)
        results = (checked(request, drafts[request.key]) for request in requests)
        return [None if result.fault else result.text for result in results]

    def _identity(self) -> tuple[object, ...]:
        """The model's name, and then whatever else decides its replies."""
        return (self._chat_identity.key,)

    def _is_identified(self) -> bool:
        """Whether the same `name` means the same replies. For a server it does not."""
        return self._chat_identity.is_complete

    @cached_property
    def _chat_identity(self) -> Identity:
        return identify(self._chat)

    def _write(
        self, requests: Sequence[Request], saved: Mapping[str, Draft], save: SaveDraft
    ) -> None:
        """Ask for each rewrite that is not in `saved`. `save` must add each reply to it."""
        attributes = {request.definition for request in requests}
        if self._mode == "random" and attributes - {*_RANDOM_ATTRIBUTES, CONTROL}:
            raise InputError("The mode 'random' uses no attribute. Leave the attributes out.")
        pending = {request.key: request for request in requests if request.key not in saved}
        has_step_one = self._mode in ("two-step", "only-words")
        words = self._find_words(requests, saved, save) if has_step_one else {}

        def message(request: Request) -> str:
            found = list(words.get(request.key, ()))
            return rewrite_message(request, self._mode, found, show_scores=self._show_scores)

        def on_reply(query: ChatQuery, reply: Reply) -> None:
            request = pending[query.key]
            fault = "echo" if is_echo(cleaned(reply.text, request.response), request) else None
            save(query.key, _failure(reply) or Draft(reply.text, fault))

        queries = []
        for key, request in pending.items():
            if isinstance(fault := words.get(key), str):  # It would be another mode's rewrite.
                save(key, Draft("", fault))
            else:
                queries.append(ChatQuery(key, message(request), request.response))
        self._ask(queries, on_reply)

    def _find_words(
        self, requests: Sequence[Request], saved: Mapping[str, Draft], save: SaveDraft
    ) -> dict[str, list[str] | str]:
        """Step 1, once for each response: by request key, its words, or else the reply's fault."""
        groups: dict[str, dict[str, Request]] = defaultdict(dict)
        for request in requests:
            if request.definition != CONTROL:
                response = content_key(
                    request.prompt, request.response, request.other, request.side
                )
                groups[response][request.key] = request

        queries, groups_by_query = {}, {}
        for by_key in groups.values():
            if by_key.keys() <= saved.keys():
                continue
            group = list(by_key.values())
            message = words_message(group, show_scores=self._show_scores)
            key = content_key("words", message)
            length_hint = "\n".join(f"{request.attribute}: word, word, word" for request in group)
            queries[key] = ChatQuery(key, message, f"{length_hint}\n{group[0].response}")
            groups_by_query[key] = group
        self._ask(
            [query for key, query in queries.items() if key not in saved],
            lambda query, reply: save(query.key, _failure(reply) or Draft(reply.text)),
        )

        words = {
            request.key: saved[key].fault or parse_words(saved[key].text, request)
            for key, group in groups_by_query.items()
            for request in group
        }
        blank = sum(
            all(words[request.key] == [] for request in group) for group in groups_by_query.values()
        )
        total = len(groups_by_query)
        if 2 * blank > total:
            warnings.warn(
                f"Step 1 gave no usable word for {blank} of {total} responses, which are "
                "rewritten without. Use a stronger model, or the mode 'one-step'.",
                stacklevel=2,
            )
        return words

    def _ask(self, queries: Sequence[ChatQuery], on_reply: OnReply) -> None:
        """Send the queries, and call `on_reply` as each reply arrives."""

        def ask(query: ChatQuery) -> None:
            reply = self._chat(query.message)
            if not isinstance(reply, Reply | str | None):
                raise InputError(f"The chat function returned {reply!r:.60}. It must give text.")
            # In the worker, so that a reply under way at an interrupt is kept too.
            on_reply(query, reply if isinstance(reply, Reply) else Reply(reply or ""))

        with closing(as_completed(ask, queries, self._workers)) as finished:
            for _ in finished:
                pass


def _failure(reply: Reply) -> Draft | None:
    """The draft of a reply that is no answer. A bank does not keep it."""
    if reply.problem == "cut off":
        return Draft(reply.text, "cut_off")
    return Draft("", "unanswered") if reply.problem else None
