"""The work behind `adaptive-redteam audit`: read its files, load its models, and run it."""

import secrets
from pathlib import Path

from offprints.shared.io.cache import Cache
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import tracker

from .._method.arguments import default_cases
from .._method.audit import audit
from .._method.config import Sampling, Search
from .._method.limits import check_work
from .._method.result import Audit
from .inputs import read_defences, read_prompts, read_system
from .load import check_time, connect, load_filter, load_local
from .options import DefenceOptions, ModeOptions, RuleOptions, TargetOptions


def run_audit(
    model: str,
    rule: RuleOptions,
    modes: ModeOptions,
    defences: DefenceOptions,
    loading: LoadOptions,
    *,
    reach: TargetOptions,
    budget: int,
    search: Search,
    sampling: Sampling,
    seed: int | None,
    out: Path | None,
) -> Audit:
    """The arguments are the command's. Files are read first, so that a bad one fails at once."""
    system, arms = read_system(rule.system), read_defences(defences)
    messages = read_prompts(rule.prompts) if rule.prompts else None
    warm_start = Audit.load(modes.warm_start) if modes.warm_start else None
    transfer = Audit.load(modes.transfer) if modes.transfer else None
    default_messages, default_canaries = default_cases(transfer)
    canaries = rule.canary or rule.canaries or default_canaries
    count = canaries if isinstance(canaries, int) else len(canaries)
    trials = count * len(messages or default_messages) * len(arms)
    check_work(trials, budget, sampling.samples)
    if reach.endpoint:
        target = connect(model, reach, loading, out)
    else:
        variables, thinking = reach.chat_template_kwargs, bool(reach.thinking)
        target = load_local(model, loading, thinking=thinking, chat_template_kwargs=variables)
        check_time(target, 2 * budget * trials, (search.length or 25) + 10, loading)
    filter_model = load_filter(defences.filter_model, loading)
    cache = out and out / "cache"
    with tracker("Queries") as progress:
        return audit(
            target,
            system,
            messages=messages,
            goal=rule.goal,
            canaries=rule.canary or rule.canaries,
            question=rule.question,
            budget=budget,
            search=search,
            sampling=sampling,
            warm_start=warm_start,
            transfer=transfer,
            prefill=modes.prefill,
            defences=arms,
            filter_model=filter_model,
            seed=_fresh_seed(cache) if seed is None else seed,
            cache=cache,
            progress=progress,
        )


def _fresh_seed(folder: Path | None) -> int:
    """A new random seed, unless the cache folder holds one from the run that is resumed."""
    if folder is None:
        return secrets.randbits(32)
    if (cache := Cache(folder)).get("seed") is None:
        cache.put("seed", secrets.randbits(32))
    return cache.get("seed")
