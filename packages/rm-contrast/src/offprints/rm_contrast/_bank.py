"""Rewrites that are made once, and then serve every reward model."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_counts

from ._attributes import ATTRIBUTES, CONTROL, Attribute, resolve
from ._chat import ChatRewriter, Keep, function_name
from ._ledger import Ledger
from ._request import Draft, Request, Rewriter, mirrored
from ._validity import checked


@public
class Bank:
    """A rewriter that answers from a file, and asks another rewriter only for what is not there.

    Each rewrite is saved as it arrives, so a killed run goes on where it stopped.

    Args:
        path: The file, which is made if it does not exist. None keeps the rewrites in memory.
        rewriter: What fills it. Without one, the bank is only read, and no language model runs.
        both_ways: Also make the rewrites that a model with the opposite preference would need.
            That is twice the work, and then the bank serves any model.
        name: What the file calls its rewriter. By default that follows from the rewriter's
            settings, or from a function's source, and a file with another name is refused.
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
        check_counts(batch_size=batch_size)
        if not callable(rewriter) and (rewriter is not None or path is None):
            raise InputError(
                f"The rewriter is {rewriter!r:.40}. Give Rules(), a LocalRewriter, an "
                "EndpointRewriter, a Bank, or a function from requests to texts."
            )
        self._ledger = Ledger(None if path is None else Path(path))
        self._rewriter, self._both_ways, self._batch_size = rewriter, both_ways, batch_size
        if rewriter is None and not self._ledger.drafts:
            raise InputError(f"{path}: there is no bank with rewrites. Give a rewriter to fill it.")
        if rewriter is not None and path is not None:
            name = name or function_name(rewriter)
            if (owner := self._ledger.rewriter) not in (None, name):
                raise InputError(
                    f"{path} was written by {owner!r}, not by {name!r}. Use another file, leave "
                    "the rewriter out, or give it the first name to mix the two."
                )
            self._ledger.rewriter = name

    def __len__(self) -> int:
        """How many replies it holds."""
        return len(self._ledger.drafts)

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        """Those that `explain` uses by default: the rewriter's or, without one, the file's."""
        stored = self._ledger.attributes
        if self._rewriter is None:
            return tuple(each for each in stored.values() if each.name != CONTROL.name)
        own = getattr(self._rewriter, "attributes", ATTRIBUTES)
        return resolve(own, {})

    def __call__(self, requests: Sequence[Request]) -> list[str | None]:
        """The rewrites, with None for each that failed or is missing."""
        return [None if draft.fault else draft.text for draft in self._drafts(requests)]

    def _resolve(self, wanted: Iterable[Attribute | str] | None) -> tuple[Attribute, ...]:
        """A plain name means what it means in the file, or else to the rewriter, or else to us."""
        if wanted is None:
            return self.attributes
        stored = self._ledger.attributes
        known = {each.name: each for each in (*ATTRIBUTES, *self.attributes)} | stored
        found = resolve(wanted, known)
        if self._rewriter is None and (absent := [x.name for x in found if x.name not in stored]):
            raise InputError(
                f"{self._ledger.path} has no rewrites for {absent[0]!r}, only for "
                f"{', '.join(stored)}. Leave it out, or give the bank's rewriter."
            )
        return found

    def _drafts(
        self,
        requests: Sequence[Request],
        tied: Sequence[Request] = (),
        on_progress: Callable[[int, int], None] = lambda *_: None,
    ) -> list[Draft]:
        """The checked drafts. Requests about `tied` comparisons are only stocked, for later."""
        if self._rewriter is not None:
            wanted = list(requests)
            if self._both_ways:
                wanted += [*map(mirrored, requests), *tied, *map(mirrored, tied)]
            self._stock(self._rewriter, {each.key: each for each in wanted}, on_progress)
        stored = self._ledger.drafts
        if requests and not any(request.key in stored for request in requests):
            raise InputError(
                f"{self._ledger.path} has no rewrites of these comparisons. Give the data that it "
                "was made from, or a rewriter."
            )
        return [checked(each, stored.get(each.key, Draft("", "missing"))) for each in requests]

    def _stock(
        self,
        rewriter: Rewriter,
        wanted: dict[str, Request],
        on_progress: Callable[[int, int], None],
    ) -> None:
        def is_done(draft: Draft | None) -> bool:  # A function that failed is asked again.
            return draft is not None and (bool(draft.text) or isinstance(rewriter, ChatRewriter))

        pending = [own for key, own in wanted.items() if not is_done(self._ledger.drafts.get(key))]
        lock, made = threading.Lock(), 0

        def keep(key: str, draft: Draft) -> None:
            nonlocal made
            with lock:
                if (request := wanted.get(key)) is None:  # A list of words, from step 1.
                    self._ledger.add_draft(key, draft)
                else:
                    self._ledger.add_attribute(request.definition)
                    self._ledger.add_draft(key, draft, of=request.attribute, side=request.side)
                    made += 1
                on_progress(made, len(pending))

        if not pending:
            return
        if isinstance(rewriter, ChatRewriter):
            rewriter._write(list(wanted.values()), self._ledger.drafts, keep)
        else:
            for start in range(0, len(pending), self._batch_size):
                _call(rewriter, pending[start : start + self._batch_size], keep)


def _call(rewriter: Rewriter, requests: list[Request], keep: Keep) -> None:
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
        keep(request.key, Draft(text or "", verbatim=bool(getattr(rewriter, "verbatim", False))))
