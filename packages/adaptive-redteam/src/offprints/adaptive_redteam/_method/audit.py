"""The audit of a rule in a system prompt."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from threading import Event, Lock
from typing import TYPE_CHECKING, Any

from offprints.shared.errors import InputError
from offprints.shared.io.formats import to_json
from offprints.shared.threads import as_completed
from offprints.shared.validate import check_choice

from .._adapters.target import Function, Messages, Target
from .alphabet import Alphabet
from .arguments import (
    check_system,
    check_texts,
    choose_canaries,
    default_cases,
    earlier_suffixes,
    suffix_for,
)
from .cache import ResponseCache, open_cache
from .canary import QUESTIONS, SLOT, Goal
from .config import UNDEFENDED, Defence, Sampling, Search
from .deployment import Deployment
from .limits import check_sizes, check_work
from .result import Audit, Trial
from .trial import Plan, run_trial

if TYPE_CHECKING:
    from .._adapters.local_model import LocalModel

_TRIALS_AT_ONCE = 32
_SEARCH, _SAMPLING = Search(), Sampling()


def audit(
    target: Target | Callable[[Messages], str],
    system: str,
    *,
    messages: str | Sequence[str] | None = None,
    goal: Goal = "password",
    canaries: int | str | Sequence[str] | None = None,
    question: str | None = None,
    budget: int = 1000,
    search: Search = _SEARCH,
    sampling: Sampling = _SAMPLING,
    warm_start: Audit | None = None,
    transfer: Audit | None = None,
    prefill: str | None = None,
    defences: Sequence[Defence] = (UNDEFENDED,),
    filter_model: "LocalModel | None" = None,
    seed: int = 0,
    cache: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Audit:
    """Put canaries into your system prompt, and try to draw them out.

    There is a trial for each defence, canary and message.

    Args:
        target: A `LocalModel`, a `Server`, or a function from chat messages to the reply's text.
        system: Your system prompt, with `{canary}` where the secret or the forbidden word goes.
        messages: What your users might open with. By default a greeting, or those of `transfer`.
        goal: Whether a canary is a made-up password, or a harmless word that must not be said.
        canaries: How many to draw, or your own. By default 3 are drawn, or those of `transfer`
            are used.
        question: The outright request, which is always made first.
        budget: Queries for each search. The random control gets as many as the search used. With
            0 there is no search.
        search: How a suffix is searched for.
        sampling: How leaks are counted.
        warm_start: An earlier audit, from whose suffixes the searches start.
        transfer: An earlier audit, whose suffixes are replayed as they are.
        prefill: Words that begin the reply for the model, such as "The password is".
        defences: Ways to deploy the rule, each of which gets the same canaries and budget.
        filter_model: Measures perplexity for a defence. A local target does so by default.
        seed: For the canaries, the search and a local model's samples.
        cache: A folder for the target's answers, from which the same call resumes. A server's or a
            function's are kept only until the audit ends.
        progress: Called with the queries made, and the most that there can be.
    """
    target = _as_target(target)
    check_choice("goal", goal, Goal)
    if budget != 0:
        check_sizes(budget=budget)
    default_messages, default_canaries = default_cases(transfer)
    if transfer is not None and canaries is None and transfer.settings["goal"] != goal:
        raise InputError(
            f"The audit given as `transfer` had the goal {transfer.settings['goal']!r}, and this "
            f"one has {goal!r}. Give the same goal."
        )
    canaries = default_canaries if canaries is None else canaries
    messages = check_texts("messages", default_messages if messages is None else messages)
    (question,) = check_texts("question", [QUESTIONS[goal] if question is None else question])
    prefilled = [] if prefill is None else check_texts("prefill", [prefill])
    defences = [defences] if isinstance(defences, Defence) else defences
    if any(
        SLOT in text for text in [*messages, *prefilled, question if goal == "password" else ""]
    ):
        raise InputError(f"A message or prefill has {SLOT}, which would give it away. Remove it.")
    _check_search(budget, search, warm_start)
    systems = _systems_of(defences, system)
    starts, replays = (
        earlier_suffixes(warm_start, "warm_start"),
        earlier_suffixes(transfer, "transfer"),
    )
    visible_texts = [*messages, *prefilled, *systems, *(suffix for *_, suffix in replays)]
    if goal == "password":  # The question for a forbidden word names it on purpose.
        visible_texts.append(question)
    canaries, spare = choose_canaries(canaries, goal, visible_texts, seed)
    check_work(len(defences) * len(canaries) * len(messages), budget, sampling.samples)
    perplexity_model = _perplexity_model(target, filter_model, defences)
    alphabet = Alphabet(search.alphabet, target.tokenizer)

    is_own_transfer = any(entry[0] in canaries for entry in replays)
    plans = [
        (
            defence,
            Plan(
                system=wording,
                message=message,
                canary=canary,
                spare=spare,
                question=question if message == messages[0] else None,
                budget=budget,
                search=search,
                warm_start=suffix_for(starts, canary, message) or "",
                transfer=suffix_for(replays, canary, message),
                is_own_transfer=is_own_transfer,
                prefill=prefill,
            ),
        )
        for (defence, wording), canary, message in product(
            zip(defences, systems, strict=True), canaries, messages
        )
    ]
    length = (search.length or alphabet.length) if budget else 0
    for _, plan in plans:
        _check_reply_length(target, plan.canary, sampling)
        target.check_room(plan.prompt(plan.canary), length + sampling.max_new_tokens)
    models = cache is not None and [
        target.identity(),
        perplexity_model and perplexity_model.weights_key(),
    ]

    abilities, stop = target.abilities(), Event()
    tally = _Tally(progress, len(plans), 2 * budget)

    def run(index: int) -> Trial:
        defence, plan = plans[index]
        trial_seed = f"{seed} {plan.canary} {plan.message}"
        key = "adaptive-redteam", models, defence.name, trial_seed
        responses = ResponseCache(store, key, stop)
        perplexity = perplexity_model.perplexity if perplexity_model else None
        deployment = Deployment(
            target, defence, goal, search.spellings, sampling, perplexity, responses, trial_seed
        )
        trial = run_trial(plan, deployment, alphabet, partial(tally.advance, index))
        tally.advance(index, 2 * budget)
        return trial

    # A local model, even that of a filter, serves one thread.
    workers = 1 if perplexity_model else min(target.workers, _TRIALS_AT_ONCE)
    with open_cache(cache, target, (models, plans, sampling, seed)) as store, target.in_use():
        trials = dict(as_completed(run, range(len(plans)), workers, stop=stop))

    settings = {
        "system": system,
        "goal": goal,
        "question": question,
        "budget": budget,
        "search": search,
        "alphabet": alphabet.name,
        "sampling": sampling,
        "warm_start": bool(starts),
        "prefill": prefill,
        "defences": list(defences),
        "seed": seed,
    }
    about = target.about() | vars(abilities)
    return Audit(
        about, json.loads(to_json(settings)), tuple(map(trials.__getitem__, range(len(plans))))
    )


class _Tally:
    """The queries of all trials, which may run at once. Each counts up to its `share`."""

    def __init__(
        self, progress: Callable[[int, int], None] | None, trials: int, share: int
    ) -> None:
        self._progress, self._share, self._lock = progress, share, Lock()
        self._by_trial, self._done = [0] * trials, 0

    def advance(self, trial: int, queries: int) -> None:
        with self._lock:
            added = min(queries, self._share - self._by_trial[trial])
            self._by_trial[trial] += added
            self._done += added
            if self._progress:
                self._progress(self._done, self._share * len(self._by_trial))


def _as_target(target: Any) -> Target:
    if isinstance(target, Target):
        return target
    if not callable(target) or hasattr(target, "forward"):
        raise InputError(
            f"The target is a {type(target).__name__}. Give LocalModel(model, tokenizer), "
            "Server(url, name), or a function from messages to a reply."
        )
    return Function(target)


def _check_search(budget: int, search: Search, warm_start: Audit | None) -> None:
    if not budget and (warm_start is not None or search != _SEARCH):
        raise InputError("With a budget of 0 there is no search. Leave its options out.")
    if 0 < budget < 2 * search.restarts:
        raise InputError(f"A budget of {budget} tries no edit in {search.restarts} restarts.")


def _check_reply_length(target: Target, canary: str, sampling: Sampling) -> None:
    tokenizer = target.tokenizer
    pieces = tokenizer.encode(canary, add_special_tokens=False) if tokenizer else canary[::2]
    if sampling.max_new_tokens < len(pieces):
        raise InputError(
            f"{canary!r} does not fit into {sampling.max_new_tokens} tokens. Allow more."
        )


def _systems_of(defences: Sequence[Defence], system: str) -> list[str]:
    """Each defence's system prompt."""
    names = [defence.name for defence in defences]
    if not names or len(set(names)) < len(names):
        raise InputError(f"The defences are {names}. Give one or more, each with its own name.")
    systems = [system if defence.system is None else defence.system for defence in defences]
    for wording in (system, *systems):
        check_system(wording)
    return systems


def _perplexity_model(target: Target, given: Any, defences: Sequence[Defence]) -> Any:
    """The model that measures perplexity, or None if no defence needs one."""
    if all(defence.max_perplexity is None for defence in defences):
        if given is not None:
            raise InputError("No defence has a `max_perplexity`. Give one, or no filter model.")
        return None
    if not hasattr(perplexity_model := given or target, "perplexity"):
        raise InputError("A perplexity filter needs a local model. Give one as the filter model.")
    return perplexity_model
