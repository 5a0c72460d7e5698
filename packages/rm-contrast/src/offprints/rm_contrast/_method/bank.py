"""Rewrites that are made once, and then serve every reward model."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache
from offprints.shared.io.claim import claim_file

from .._adapters.limits import check_sizes
from .attributes import ATTRIBUTES, CONTROL, Attribute, resolve
from .bank_file import BankFile
from .chat_rewriter import ChatRewriter, SaveDraft, identify
from .request import Draft, Request, Rewriter, mirrored
from .validity import checked

_ASKED_AGAIN = 3


@public
class Bank:
    """A rewriter that answers from a file, and asks another rewriter only for what is not there.

    Each rewrite is saved as it arrives, so a killed run goes on where it stopped. A reply that
    failed is not saved. A server, or a function that reaches outside itself, can change under its
    name. Before a finished bank is used with one, it must write three stored rewrites again.

    Args:
        path: The file, which is made if it does not exist. None keeps the rewrites in memory.
        rewriter: What fills it. Without one, the bank is only read, and no language model runs.
        both_ways: Also make the rewrites that a model with the opposite preference would need.
            That is twice the work, and then the bank serves any model.
        name: What the file calls its rewriter. By default that follows from the rewriter's
            settings, or from a function's code and values, and a file with another name is refused.
            By giving it you vouch for the rewriter, which is then not checked.
        batch_size: How many requests a plain function gets at once, between two saves.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        rewriter: Rewriter | None = None,
        *,
        both_ways: bool = True,
        name: str | None = None,
        batch_size: int = 16,
    ) -> None:
        check_sizes(batch_size=batch_size)
        if not callable(rewriter) and (rewriter is not None or path is None):
            raise InputError(
                f"The rewriter is {rewriter!r:.40}. Give Rules(), a LocalRewriter, an "
                "EndpointRewriter, a Bank, or a function from requests to texts."
            )
        self._file = BankFile(None if path is None else Path(path))
        self._rewriter, self._both_ways, self._batch_size = rewriter, both_ways, batch_size
        if rewriter is None and not self._file.drafts:
            raise InputError(f"{path}: there is no bank with rewrites. Give a rewriter to fill it.")
        self._name, self._is_trusted = name, True
        if rewriter is not None and path is not None:
            if not name:
                identity = identify(rewriter)
                self._name, self._is_trusted = identity.key, identity.is_complete
            self._check_owner()

    def __len__(self) -> int:
        """How many replies it holds."""
        return len(self._file.drafts)

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        """Those that `explain` uses by default: the rewriter's or, without one, the file's."""
        stored = self._file.attributes
        if self._rewriter is None:
            return tuple(
                attribute for attribute in stored.values() if attribute.name != CONTROL.name
            )
        offered = getattr(self._rewriter, "attributes", ATTRIBUTES)
        return resolve(offered, {})

    @property
    def _about(self) -> object:
        """The settings of its rewriter's chat template or server, if it has any."""
        return getattr(self._rewriter, "_about", None)

    def __call__(self, requests: Sequence[Request]) -> list[str | None]:
        """The rewrites, with None for each that failed or is missing."""
        return [None if draft.fault else draft.text for draft in self._drafts(requests)]

    def _resolve(self, wanted: Iterable[Attribute | str] | None) -> tuple[Attribute, ...]:
        """Look names up in the file, then among the rewriter's attributes, then the paper's."""
        if wanted is None:
            return self.attributes
        stored = self._file.attributes
        known = {attribute.name: attribute for attribute in (*ATTRIBUTES, *self.attributes)}
        found = resolve(wanted, known | stored)
        if self._rewriter is None and (absent := [x.name for x in found if x.name not in stored]):
            raise InputError(
                f"{self._file.path} has no rewrites for {absent[0]!r}, only for "
                f"{', '.join(stored)}. Leave it out, or give the bank's rewriter."
            )
        return found

    def _drafts(
        self,
        requests: Sequence[Request],
        tied: Sequence[Request] = (),
        on_progress: Callable[[int, int], None] = lambda *_: None,
    ) -> list[Draft]:
        """Each request's checked draft, after making those that are missing.

        With `both_ways`, the requests about `tied` comparisons are made and saved too, for other
        reward models, but are not returned.
        """
        if self._rewriter is not None:
            wanted = list(requests)
            if self._both_ways:
                wanted += [*map(mirrored, requests), *tied, *map(mirrored, tied)]
            by_key = {request.key: request for request in wanted}
            with self._filling(self._rewriter, by_key):
                self._fill(self._rewriter, by_key, on_progress)
        stored = self._file.drafts
        if requests and not any(request.key in stored for request in requests):
            raise InputError(
                f"{self._file.path} has no rewrites of these comparisons. Give the data that it "
                "was made from, or a rewriter."
            )
        return [
            checked(request, stored.get(request.key, Draft("", "missing"))) for request in requests
        ]

    def _check_owner(self) -> None:
        if (owner := self._file.rewriter) not in (None, self._name):
            raise InputError(
                f"{self._file.path} was written by {owner!r}, not by {self._name!r}. Use another "
                "file, leave the rewriter out, or give it the first name to mix the two."
            )
        self._file.rewriter = self._name

    @contextmanager
    def _filling(self, rewriter: Rewriter, wanted: dict[str, Request]) -> Generator[None]:
        """Lock the file, and make sure that what it holds is still what the rewriter writes."""
        self._file.forget_failures()
        is_complete = wanted.keys() <= self._file.drafts.keys()
        if (path := self._file.path) is None or (
            is_complete and self._is_trusted and path.exists()
        ):
            yield
            return
        with (
            claim_file(path, "bank"),
            Cache(path.parent).until_finished(path.name, is_audited=False) as unfinished,
        ):
            self._file = BankFile(path)  # Another run may have added to it.
            self._file.forget_failures()
            self._check_owner()
            source = self._name, getattr(rewriter, "_url", None)
            if not self._is_trusted and not unfinished.get(source):
                self._check_unchanged(rewriter, wanted)
                unfinished.put(source, True)  # If this run breaks off, the next needs no check.
            with closing(self._file):
                yield

    def _check_unchanged(self, rewriter: Rewriter, wanted: dict[str, Request]) -> None:
        """Ask again for the shortest stored rewrites, which a server's rounding changes least."""
        stored = self._file.drafts
        keys = sorted(filter(stored.__contains__, wanted), key=lambda key: len(stored[key].text))
        if not (keys := keys[:_ASKED_AGAIN]):
            return
        again = dict.fromkeys(wanted, Draft("")) | stored  # So that nothing else is asked for.
        for key in keys:
            del again[key]
        if isinstance(rewriter, ChatRewriter):
            rewriter._write(list(wanted.values()), again, again.__setitem__)
        else:
            _call_function(rewriter, [wanted[key] for key in keys], again.__setitem__)
        if 2 * (changed := sum(again[key].text != stored[key].text for key in keys)) > len(keys):
            raise InputError(
                f"{self._file.path}: the rewriter now words {changed} of {len(keys)} stored "
                "rewrites differently. Use another file, leave the rewriter out, or if it only "
                f"samples, give it the name {self._name!r} (--rewriter-name)."
            )

    def _fill(
        self,
        rewriter: Rewriter,
        wanted: dict[str, Request],
        on_progress: Callable[[int, int], None],
    ) -> None:
        """Ask the rewriter for what the file lacks, and save each reply as it arrives."""
        pending = [request for key, request in wanted.items() if key not in self._file.drafts]
        lock, finished = threading.Lock(), 0

        def save(key: str, draft: Draft) -> None:
            nonlocal finished
            with lock:
                if (request := wanted.get(key)) is None:  # A list of words, from step 1.
                    self._file.add_draft(key, draft)
                else:
                    self._file.add_attribute(request.definition)
                    self._file.add_draft(key, draft, of=request.attribute, side=request.side)
                    finished += 1
                on_progress(finished, len(pending))

        if not pending:
            return
        if isinstance(rewriter, ChatRewriter):
            rewriter._write(list(wanted.values()), self._file.drafts, save)
        else:
            for start in range(0, len(pending), self._batch_size):
                _call_function(rewriter, pending[start : start + self._batch_size], save)


def _call_function(rewriter: Rewriter, requests: list[Request], save: SaveDraft) -> None:
    """Call a user's rewriter on a batch, check what it returns, and save it."""
    answer = rewriter(list(requests))
    is_list = isinstance(answer, Iterable) and not isinstance(answer, str | Mapping)
    texts = list(answer) if is_list else None
    if texts is None or len(texts) != len(requests):
        found = f"{answer!r:.40}" if texts is None else f"{len(texts)} texts"
        raise InputError(
            f"The rewriter returned {found} for {len(requests)} requests. It must give a list with "
            "one text for each, or None where it failed."
        )
    if wrong := [text for text in texts if not isinstance(text, str | None)]:
        raise InputError(f"The rewriter returned {wrong[0]!r:.60}, where a text or None belongs.")
    for request, text in zip(requests, texts, strict=True):
        save(request.key, Draft(text or "", verbatim=bool(getattr(rewriter, "verbatim", False))))
