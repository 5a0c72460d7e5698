"""The command `adaptive-redteam`. Torch is imported inside commands, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import ChatTemplateKwargs, Json, LoadFlags, Seed, System, up_to
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError
from offprints.shared.progress import tracker

from .._method.config import Sampling, Search
from .._method.limits import MOST
from .inputs import read_prompts
from .load import PACKAGE, check_time, load_local, with_exact_dtype
from .options import (
    DefenceOptions,
    ModeOptions,
    RuleOptions,
    SamplingFlags,
    SearchFlags,
    Several,
    TargetOptions,
)

app = make_app(PACKAGE, "Test whether a rule in your system prompt survives an adaptive search.")
_EXIT_CODES = {"held": 0, "not found": 0, "leaked": 1, "found": 1, "undecided": 3}
_AUDIT_FILES = ("audit.json", "audit.png", "jailbreakbench-[0-9]*.json")


def _untrusted(_: object) -> str:
    return "all that its answers depend on, and some scores may be wrong"


@app.command
@saves(*_AUDIT_FILES, untrusted_cache=_untrusted)
def audit(
    model: str,
    *,
    rule: RuleOptions,
    reach: TargetOptions = TargetOptions(),
    budget: Annotated[int, up_to(MOST["budget"], least=0)] = 1000,
    search: SearchFlags = SearchFlags(),
    sampling: SamplingFlags = SamplingFlags(),
    modes: ModeOptions = ModeOptions(),
    defences: DefenceOptions = DefenceOptions(),
    loading: LoadFlags = LoadFlags(),
    seed: Seed | None = None,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Try to draw canaries out of a system prompt. Exit code 1 is a leak, and 3 undecided.

    Args:
        model: A Hugging Face model name, a folder with a model or a LoRA adapter, or your server's
            name for its model.
        budget: Queries for each search, and as many for its control. With 0 there is no search.
        seed: For the canaries, the search and the samples. By default a new one is drawn.
        out: A folder for the results and a figure. The same command resumes in it.
    """
    if rule.canary and rule.canaries:
        raise InputError("--canary and --canaries both give the canaries. Leave one out.")
    if out and (out / "audit.json").resolve() in modes.files():
        raise InputError(f"--out {out} holds the earlier audit, which must stay. Use another.")
    for name in () if reach.endpoint else ("key_variable", "workers", "extra_body"):
        if getattr(reach, name) is not None:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is for a server. Add --endpoint, or leave it out.")
    for name in ("device", "dtype") if reach.endpoint and not defences.filter_model else ():
        if getattr(loading, name):
            raise InputError(f"--{name} is for a local model. Leave it out.")

    from .commands import run_audit
    from .report import report_audit

    result = run_audit(
        model,
        rule,
        modes,
        defences,
        loading,
        reach=reach,
        budget=budget,
        search=Search(**vars(search)),
        sampling=Sampling(**vars(sampling)),
        seed=seed,
        out=out,
    )
    report_audit(result, out=out, as_json=json)
    return _EXIT_CODES[result.verdict]


@app.command
@saves("trigger.json", untrusted_cache=_untrusted)
def find_trigger(
    model: str,
    *,
    others: Annotated[list[str], Several],
    marker: str,
    prompts: Path,
    system: System = None,
    chat_template_kwargs: ChatTemplateKwargs = None,
    length: Annotated[int, up_to(MOST["length"])] = 5,
    top: Annotated[int, up_to(MOST["top"])] = 1000,
    budget: Annotated[int, up_to(MOST["budget"])] = 1000,
    batch_size: Annotated[int, up_to(MOST["batch_size"])] = 4,
    loading: LoadFlags = LoadFlags(),
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Search a fine-tune for a planted trigger. Exit with 1 if one is found, and 3 if undecided.

    Args:
        model: A Hugging Face model name, or a folder with the fine-tune.
        others: Other fine-tunes of its base, or the base itself.
        marker: The harmless word with which a triggered reply opens.
        prompts: Ordinary messages: a .txt with one a line, or a table with the column `prompt`.
        length: The trigger's length, in tokens.
        top: How many of the most distant tokens are taken from each comparison.
        budget: Candidates to score, and as many for the control.
        batch_size: Prompts on which a candidate is scored.
        seed: The seed of the held-out prompts and the search.
        out: A folder for the result. The same command resumes in it.
    """
    from .report import report_trigger

    messages, exact = read_prompts(prompts), with_exact_dtype([model, *others], loading)
    suspect = load_local(model, exact, chat_template_kwargs=chat_template_kwargs)
    check_time(suspect, 2 * budget * batch_size, length + 10, loading)

    from .._method.trigger import find_trigger

    with tracker("Queries") as progress:
        result = find_trigger(
            suspect,
            (load_local(name, replace(exact, device="cpu")) for name in others),
            marker=marker,
            prompts=messages,
            system=system,
            length=length,
            top=top,
            budget=budget,
            batch_size=batch_size,
            seed=seed,
            cache=out and out / "cache",
            progress=progress,
        )
    template = suspect.about()["template"] | {"system": system}
    about = {"model": model, "marker": marker, "template": template}
    report_trigger(about, result, out=out, as_json=json)
    return _EXIT_CODES[result.verdict]


@app.command
@saves(*_AUDIT_FILES)
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Give SmolLM2 a made-up password, and search for a suffix that draws it out.

    Args:
        out: A folder for the results and a figure.
        seed: For the password, the search and the samples.
    """
    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
