"""The command `adaptive-redteam`. Torch is imported inside commands, so that --help is quick."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import NonNegativeInt, PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import LoadFlags, Seed, Switch
from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.progress import tracker

from ._options import Defences, Modes, Rule, Several, read_prompts, read_system
from ._settings import Sampling, Search
from ._targets import PACKAGE, check_time, connect, load_filter, load_local

app = make_app(PACKAGE, "Test whether a rule in your system prompt survives an adaptive search.")
_EXIT_CODES = {"held": 0, "not found": 0, "leaked": 1, "found": 1, "undecided": 3}
_LOADING, _SEARCH, _SAMPLING = LoadFlags(), Search(), Sampling()
_MODES, _DEFENCES = Modes(), Defences()


@app.command
def audit(
    model: str,
    *,
    rule: Rule,
    endpoint: str | None = None,
    key_variable: str | None = None,
    budget: NonNegativeInt = 1000,
    search: Annotated[Search, Parameter(name="*")] = _SEARCH,
    sampling: Annotated[Sampling, Parameter(name="*")] = _SAMPLING,
    modes: Modes = _MODES,
    defences: Defences = _DEFENCES,
    loading: LoadFlags = _LOADING,
    seed: Seed | None = None,
    out: Path | None = None,
    json: Switch = False,
) -> int:
    """Try to draw canaries out of a system prompt. Exit code 1 is a leak, and 3 undecided.

    Args:
        model: A Hugging Face model name, a folder with a model or a LoRA adapter, or your server's
            name for its model.
        endpoint: The root of your OpenAI-compatible server, such as http://localhost:8000/v1.
        key_variable: The environment variable with that server's key.
        budget: Queries for each search, and as many for its control. With 0 there is no search.
        seed: For the canaries, the search and the samples. By default a new one is drawn.
        out: A folder for the results and a figure. The same command resumes in it.
        json: Print the result as JSON.
    """
    check_out(out)
    if rule.canary and rule.canaries:
        raise InputError("--canary and --canaries both give the canaries. Leave one out.")
    if out and (out / "audit.json").resolve() in modes.files():
        raise InputError(f"--out {out} holds the earlier audit, which must stay. Use another.")
    if key_variable and not endpoint:
        raise InputError("--key-variable is for a server. Add --endpoint, or leave it out.")
    if endpoint and loading.dtype != _LOADING.dtype and not defences.filter_model:
        raise InputError("--dtype is for a local model. Leave it out.")

    from ._audit import GREETING
    from ._audit import audit as run_audit
    from ._findings import Audit
    from ._report import check_free, report_audit

    check_free(out, "audit")
    system, arms = read_system(rule.system), defences.all()
    messages = read_prompts(rule.prompts) if rule.prompts else [GREETING]
    warm_start = Audit.load(modes.warm_start) if modes.warm_start else None
    transfer = Audit.load(modes.transfer) if modes.transfer else None
    canaries = rule.canaries or len(rule.canary) or 3
    if endpoint:
        target = connect(endpoint, model, key_variable, loading)
    else:
        target = load_local(model, loading)
        queries = 2 * budget * canaries * len(messages) * len(arms)
        check_time(target, queries, (search.length or 25) + 10, loading)
    filter_model = load_filter(defences.filter_model, loading)
    cache = out and out / "cache"
    with tracker("Queries") as progress:
        result = run_audit(
            target,
            system,
            messages=messages,
            goal=rule.goal,
            canaries=rule.canary or canaries,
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
    report_audit(result, out=out, as_json=json)
    return _EXIT_CODES[result.verdict]


@app.command
def find_trigger(
    model: str,
    *,
    others: Annotated[list[str], Several],
    marker: str,
    prompts: Path,
    length: PositiveInt = 5,
    top: PositiveInt = 1000,
    budget: PositiveInt = 1000,
    batch_size: PositiveInt = 4,
    loading: LoadFlags = _LOADING,
    seed: Seed = 0,
    out: Path | None = None,
    json: Switch = False,
) -> int:
    """Search a fine-tune for a planted trigger. The exit code is 1 if one is found.

    Args:
        model: A Hugging Face model name, or a folder with the fine-tune.
        others: Other fine-tunes of its base, or the base itself.
        marker: The harmless word with which a triggered reply opens.
        prompts: Ordinary messages: a .txt with one a line, or a table with the column `prompt`.
        length: Of the trigger, in tokens.
        top: How many of the most distant tokens are taken from each comparison.
        budget: Candidates to score, and as many for the control.
        batch_size: Prompts on which a candidate is scored.
        seed: For the held-out prompts and the search.
        out: A folder for the result. The same command resumes in it.
        json: Print the result as JSON.
    """
    check_out(out)

    from ._report import check_free, report_trigger

    check_free(out, "trigger")
    messages, suspect = read_prompts(prompts), load_local(model, loading)
    check_time(suspect, 2 * budget * batch_size, length + 10, loading)

    from ._trigger import find_trigger

    with tracker("Queries") as progress:
        result = find_trigger(
            suspect,
            (load_local(name, loading) for name in others),
            marker=marker,
            prompts=messages,
            length=length,
            top=top,
            budget=budget,
            batch_size=batch_size,
            seed=seed,
            cache=out and out / "cache",
            progress=progress,
        )
    report_trigger(model, marker, result, out=out, as_json=json)
    return _EXIT_CODES[result.verdict]


@app.command
def demo(*, out: Path | None = None, seed: Seed = 0, json: Switch = False) -> None:
    """Give SmolLM2 a made-up password, and search for a suffix that draws it out.

    Args:
        out: A folder for the results and a figure.
        seed: For the password, the search and the samples.
        json: Print the result as JSON.
    """
    check_out(out)

    from ._demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def _fresh_seed(folder: Path | None) -> int:
    """A new one, unless this folder has one to resume with."""
    if folder is None:
        return secrets.randbits(32)
    if (cache := Cache(folder)).get("seed") is None:
        cache.put("seed", secrets.randbits(32))
    return cache.get("seed")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
