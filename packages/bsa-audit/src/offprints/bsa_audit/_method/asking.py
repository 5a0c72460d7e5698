"""Get both models' replies to batches of prompts, with servers' requests running ahead."""

import inspect
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice, tee

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import Reply
from offprints.shared.threads import in_order

Model = Callable[..., Sequence[str]]


@dataclass(frozen=True, repr=False)
class Responder:
    """A model that also says how each of its replies ended.

    Attributes:
        replies: Given prompts and a seed.
        workers: For a server, how many requests may run at once. 0 for a local model.
    """

    replies: Callable[[list[str], int], list[Reply]]
    workers: int = 0

    def __call__(self, prompts: list[str], *, seed: int = 0) -> list[str]:
        """The answers. A reply that is none gives an empty text."""
        return ["" if reply.problem else reply.text for reply in self.replies(list(prompts), seed)]


@dataclass(frozen=True)
class _Batch:
    prompts: list[str]
    seeds: list[int]  # One for each model.


def ask_in_batches(
    models: Sequence[Model], prompts: Iterable[str], *, batch_size: int, seed: int, asked: int
) -> Generator[tuple[list[str], list[list[Reply]]]]:
    """Yield each batch of prompts with each model's replies. `asked` prompts came before these."""
    responders = [model if isinstance(model, Responder) else _wrapped(model) for model in models]
    batches = _batches(prompts, batch_size, seed, asked)
    workers = max(responder.workers for responder in responders)
    batches, ahead = tee(batches) if workers else (batches, ())
    requests = (
        (responder, prompt, batch_seed + index)
        for batch in ahead
        for responder, batch_seed in zip(responders, batch.seeds, strict=True)
        for index, prompt in enumerate(batch.prompts if responder.workers else ())
    )
    served = in_order(lambda job: job[0].replies([job[1]], job[2])[0], requests, max(workers, 1))
    with closing(served):
        for batch in batches:
            replies = [
                list(islice(served, len(batch.prompts)))
                if responder.workers
                else responder.replies(batch.prompts, batch_seed)
                for responder, batch_seed in zip(responders, batch.seeds, strict=True)
            ]
            yield batch.prompts, replies


def _batches(prompts: Iterable[str], size: int, seed: int, asked: int) -> Generator[_Batch]:
    stream = iter(prompts)
    for before in count(asked, size):
        if not (batch := list(islice(stream, size))):
            return
        if not_text := [prompt for prompt in batch if not isinstance(prompt, str)]:
            raise InputError(f"A prompt is {not_text[0]!r:.40}. Give texts.")
        yield _Batch(batch, np.random.SeedSequence([seed, before]).generate_state(2).tolist()[::-1])


def _wrapped(model: Model) -> Responder:
    takes_seed = "seed" in inspect.signature(model).parameters

    def replies(prompts: list[str], seed: int) -> list[Reply]:
        given = model(list(prompts), seed=seed) if takes_seed else model(list(prompts))
        answers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
        if len(answers) != len(prompts) or not all(isinstance(answer, str) for answer in answers):
            raise InputError(
                f"A model answered {len(prompts)} prompts with {given!r:.60}. It must give a text "
                "for each, an empty one if it has none."
            )
        return list(map(Reply, answers))

    return Responder(replies)
