"""Wrap any kind of editor in the interface that bridging calls."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.identity import Identity, function_identity
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import MOST_WORKERS
from offprints.shared.validate import check_int

from .._method.bridge import Verifier, passes
from .._method.edit_checks import edit_text
from .._method.replies import Editor
from .._method.request import TEMPLATE, Request
from .endpoint import EndpointEditor
from .local_model import LocalEditor
from .resampling import ResamplingEditor

AnyEditor = (
    LocalEditor
    | EndpointEditor
    | ResamplingEditor
    | Callable[[str], str]
    | Callable[[str, str, str], str]
)

_STAND_IN = "scratch_work"


def as_editor(
    editor: AnyEditor,
    *,
    template: str,
    verifier: Verifier | None,
    name: str | None,
    workers: int | None,
    seed: int,
) -> Editor:
    """Wrap a user's function or one of the editor classes, and give it its cache key."""

    def ask_model(ask: Callable[[list[str]], list[Reply]], batch: Sequence[Request]) -> list[Reply]:
        """A thought in a pair goes under another tag, or it would pass for the editor's own."""
        messages = [
            replace(
                request,
                chosen=_renamed(request.chosen, "think", _STAND_IN),
                rejected=_renamed(request.rejected, "think", _STAND_IN),
            ).instruction(template)
            for request in batch
        ]
        return [
            replace(reply, text=_renamed(reply.text, _STAND_IN, "think"))
            if request.has_thought
            else reply
            for request, reply in zip(batch, ask(messages), strict=True)
        ]

    def identity(found: Identity) -> Identity:
        """With a name, the user vouches for what cannot be seen of the editor."""
        return Identity(content_key(name, found.key, template), found.is_complete or bool(name))

    if workers is not None:
        check_int("workers", workers, below=MOST_WORKERS + 1)
    if isinstance(editor, EndpointEditor):
        return Editor(
            partial(ask_model, editor._ask),
            lambda: identity(Identity(editor._key, is_complete=False)),
            workers=workers or 8,
            max_new_tokens=editor._max_new_tokens,
            chat=editor._about,
        )
    if isinstance(editor, LocalEditor | ResamplingEditor) and workers not in (None, 1):
        raise InputError("A local model takes no `workers`. Raise its batch size instead.")
    if isinstance(editor, ResamplingEditor):
        if template != TEMPLATE:
            raise InputError("A ResamplingEditor is given no instruction. Leave `template` out.")
        return _search(editor, verifier, identity, seed)
    if isinstance(editor, LocalEditor):
        return Editor(
            partial(ask_model, partial(editor._ask, seed=seed)),
            lambda: identity(Identity(editor._key(seed), is_complete=True)),
            batch_size=editor._batch_size,
            max_new_tokens=editor._max_new_tokens,
            chat=editor._about,
        )

    function: Any = editor
    takes_texts = _takes_texts(function)

    def ask(batch: Sequence[Request]) -> list[Reply]:
        (request,) = batch
        texts = (
            [request.prompt, request.chosen, request.rejected]
            if takes_texts
            else [request.instruction(template)]
        )
        text = function(*texts)
        if text is not None and not isinstance(text, str):
            raise InputError(f"The editor returned {text!r:.60}. It must return the edit as text.")
        return [Reply(text or "")]

    return Editor(ask, lambda: identity(function_identity(function)), workers=workers or 1)


def _search(
    editor: ResamplingEditor,
    verifier: Verifier | None,
    identity: Callable[[Identity], Identity],
    seed: int,
) -> Editor:
    if verifier is None:
        raise InputError("Resampling needs a `verifier`, which says whether an answer is right.")

    def is_right(request: Request, answer: str) -> bool:
        edit = edit_text(request, Reply(answer))
        return passes(verifier, request.row, request.place, edit)

    def identify() -> Identity:
        guide = function_identity(verifier)
        return identity(Identity(content_key(editor._key(seed), guide.key), guide.is_complete))

    return Editor(
        partial(editor._ask, is_right=is_right, seed=seed),
        identify,
        batch_size=max(1, editor._batch_size // editor._samples),
        chat=editor._about,
        is_search=True,
    )


def _renamed(text: str, tag: str, new: str) -> str:
    return re.sub(f"<(/?){tag}>", rf"<\1{new}>", text)


def _takes_texts(function: Any) -> bool:
    """Whether a function takes the three texts of a pair, and not one instruction."""
    if callable(function) and not hasattr(function, "forward"):  # Not a model or a pipeline.
        for count in (1, 3):
            try:
                inspect.signature(function).bind(*[""] * count)
            except TypeError:
                continue
            except ValueError:  # A built-in with no signature.
                return False
            return count == 3
    raise InputError(
        f"The editor is a {type(function).__name__} that cannot be used. Give a LocalEditor, an "
        "EndpointEditor, a ResamplingEditor, or a function of (instruction) or of (prompt, chosen, "
        "rejected)."
    )
