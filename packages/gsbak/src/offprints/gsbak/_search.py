"""One image's search from start to end, and the loop that lets several share the model."""

import copy
import hashlib
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key

from ._boundary import round_to_bits
from ._fast import FastSearch
from ._goal import Array
from ._ledger import Asking, Ledger, State, StopError, Terms
from ._paper import Paper, PaperSearch
from ._result import Result

Model = Callable[[Tensor], Any]

_ROUNDING_QUERIES = 10


def fingerprint(tensor: Tensor) -> str:
    """A hash of a tensor's bytes."""
    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return hashlib.sha256(raw.numpy().tobytes()).hexdigest()


def search(
    image: Tensor,
    terms: Terms,
    paper: Paper | None,
    *,
    budget: int,
    start: Tensor | None,
    resume: Result | None,
    callback: Callable[[Result], object] | None,
) -> Asking[Result]:
    """The paper's search with these settings or, given none, ours."""
    key = content_key(fingerprint(image), image.shape, terms, paper)
    if resume is not None and resume._key != key:
        raise InputError(
            "`resume` comes from another image or other arguments. Only the budget may change."
        )
    if resume is not None and resume.queries > budget:
        raise InputError(
            f"`budget` is {budget}, but `resume` has spent {resume.queries}. Give the total."
        )
    reserve = _ROUNDING_QUERIES * terms.eight_bit
    spent = resume and resume.status == "budget" and resume.queries >= budget - reserve
    if resume and (spent or resume.status not in ("running", "budget")):
        return resume
    state = copy.deepcopy(resume._state) if resume else State()
    state.images = {name: each.to(image.device) for name, each in state.images.items()}
    ledger = Ledger(image, terms, state, budget)

    def report() -> None:
        if callback:
            callback(Result("running", key, terms.k, copy.deepcopy(state)))

    try:
        yield from _rounds(ledger, paper, start, reserve, report)
    except StopError as stop:
        status = stop.args[0]
    ledger.limit = budget
    with suppress(StopError):
        if "nearest" in state.images:
            yield from round_to_bits(ledger)
    return Result(status, key, terms.k, state)


def _rounds(
    ledger: Ledger,
    paper: Paper | None,
    start: Tensor | None,
    reserve: int,
    report: Callable[[], None],
) -> Asking[None]:
    """Go on until something raises `StopError`, leaving `reserve` queries of the budget."""
    state = ledger.state
    if not state.queries:
        yield from ledger.begin()
        if state.history:
            raise StopError("already")
    ledger.limit -= reserve
    method = PaperSearch(ledger, paper) if paper else FastSearch(ledger)
    if isinstance(method, PaperSearch) and start is not None and state.rounds is None:
        logits = yield from ledger.ask_one(start)
        if not ledger.goal.met(logits):
            raise InputError("`start` does not meet the goal. Give an image that does.")
        yield from method.enter(start.to(ledger.source), logits)
    while True:
        yield from method.advance()
        if "nearest" in state.images and state.queries >= 1.5 * state.rounded_at:
            yield from round_to_bits(ledger)
            state.rounded_at = state.queries
        report()


def run_in_step(model: Model, searches: Sequence[Asking[Result]], batch_size: int) -> list[Result]:
    """Answer all searches' waiting queries together, until each has returned."""
    answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
    results: dict[int, Result] = {}
    with torch.no_grad(), _evaluating(model), ExitStack() as first_call:
        first_call.enter_context(_refusing_training())
        while True:
            waiting: dict[int, Tensor] = {}
            for index, answer in answers.items():
                try:
                    waiting[index] = searches[index].send(answer)
                except StopIteration as end:
                    results[index] = end.value
            if not waiting:
                return [results[index] for index in sorted(results)]
            images = torch.cat(list(waiting.values()))  # A copy, which the model may overwrite.
            scores = np.concatenate([_scores(model, part) for part in images.split(batch_size)])
            first_call.close()
            ends = np.cumsum([len(each) for each in waiting.values()])
            answers = dict(zip(waiting, np.split(scores, ends[:-1]), strict=True))


def _scores(model: Model, images: Tensor) -> Array:
    output = model(images)
    scores = getattr(output, "logits", output)
    if not isinstance(scores, Tensor | np.ndarray):
        raise InputError(
            f"The model returned a {type(output).__name__}. Return its scores alone, as a tensor "
            "or an array."
        )
    if scores.ndim != 2 or len(scores) != len(images):
        raise InputError(
            f"The model gave shape {tuple(scores.shape)} for images of shape "
            f"{tuple(images.shape)}. It must give ({len(images)}, classes)."
        )
    if isinstance(scores, Tensor):
        scores = scores.detach().cpu().double().numpy()
    return np.array(scores, dtype=np.float64)


def _refusing_training() -> Any:
    """A context that notices a network in training mode inside a function, before it runs."""
    thread, layers = threading.get_ident(), torch.nn.modules

    def check(part: torch.nn.Module, _: tuple) -> None:
        drops = isinstance(part, layers.dropout._DropoutNd) and part.p > 0
        is_affected = drops or isinstance(part, layers.batchnorm._BatchNorm)
        if is_affected and part.training and threading.get_ident() == thread:
            raise InputError(
                f"The model runs a {type(part).__name__} in training mode, so its scores are not "
                "those of one image. Call `.eval()` on the network."
            )

    return layers.module.register_module_forward_pre_hook(check)


@contextmanager
def _evaluating(model: Model) -> Generator[None]:
    """Put a module into eval mode, and afterwards each of its parts back into its own."""
    owner = getattr(model, "__self__", model)
    modes = {}
    if isinstance(owner, torch.nn.Module):
        modes = {part: part.training for part in owner.modules() if hasattr(part, "training")}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, training in modes.items():
            part.training = training
