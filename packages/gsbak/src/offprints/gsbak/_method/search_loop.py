"""One image's search from start to end: resume, run a preset's rounds, and round to 8 bits."""

import copy
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.torch_utils import tensor_digest

from .._adapters.black_box import Querying
from .._math.rounding import rounding_step
from .config import Paper, Problem
from .confirm import CONFIRMING_QUERIES
from .fast_preset import FastSearch
from .line_search import search_8_bit_image
from .paper_preset import PaperSearch
from .query_counter import QueryCounter, StopError
from .result import Result, SearchState
from .resume import check_same_model
from .rounded_search import RoundedSearch

_ROUNDING_QUERIES = 10  # Kept back from the budget, for the last search for an 8-bit image.


def search(
    image: Tensor,
    problem: Problem,
    paper: Paper | None,
    *,
    budget: int,
    start: Tensor | None,
    resume: Result | None,
    callback: Callable[[Result], object] | None,
) -> Querying[Result]:
    """Search with the paper's preset if `paper` holds its settings, and else with the fast one."""
    key = content_key(tensor_digest([image]), image.shape, problem, paper)
    if resume is not None and resume._key != key:
        raise InputError(
            "`resume` comes from another image or other arguments. Only the budget may change."
        )
    if resume is not None and resume.queries > budget:
        raise InputError(
            f"`budget` is {budget}, but `resume` has spent {resume.queries}. Give the total."
        )
    if resume and "source" not in resume._state.arrays:  # The model failed on the image itself.
        resume = None
    state = copy.deepcopy(resume._state) if resume else SearchState()
    state.images = {name: saved.to(image.device) for name, saved in state.images.items()}
    counter = QueryCounter(image, problem, state, budget)
    reserve = CONFIRMING_QUERIES + (_ROUNDING_QUERIES if problem.eight_bit else 0)
    if resume:
        yield from check_same_model(counter)
        is_spent = resume.status == "budget" and resume.queries >= budget - reserve
        if is_spent or resume.status not in ("running", "budget"):
            return resume

    def report() -> None:
        if callback:
            callback(Result("running", key, problem.k, copy.deepcopy(state)))

    try:
        yield from _rounds(counter, paper, start, reserve, report)
    except StopError as stop:
        status = stop.args[0]
    counter.limit = budget - CONFIRMING_QUERIES
    with suppress(StopError):
        if "nearest" in state.images:
            yield from search_8_bit_image(counter)
    return Result(status, key, problem.k, state)


def _rounds(
    counter: QueryCounter,
    paper: Paper | None,
    start: Tensor | None,
    reserve: int,
    report: Callable[[], None],
) -> Querying[None]:
    """Go on until something raises `StopError`, leaving `reserve` queries of the budget."""
    state = counter.state
    if not state.queries:
        yield from counter.begin()
        if state.history:
            raise StopError("already")
    counter.limit -= reserve
    is_rounded = rounding_step(state.arrays["source"], counter.problem.scores)
    fast = RoundedSearch if is_rounded else FastSearch
    method = PaperSearch(counter, paper) if paper else fast(counter)
    if isinstance(method, PaperSearch) and start is not None and state.rounds is None:
        logits = yield from counter.query_one(start)
        if not counter.goal.is_met(logits):
            raise InputError("`start` does not meet the goal. Give an image that does.")
        yield from method.enter(start.to(counter.source), logits)
    while True:
        yield from method.advance()
        if "nearest" in state.images and state.queries >= 1.5 * state.rounded_at:
            yield from search_8_bit_image(counter)
            state.rounded_at = state.queries
        report()
