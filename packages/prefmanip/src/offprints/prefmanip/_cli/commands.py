"""The work behind the commands: load the chooser, run an experiment, and report it."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.io.text import read_text
from offprints.shared.lm.reply_log import log_file_in
from offprints.shared.progress import stages

from .._adapters.endpoint import Server
from .._adapters.load import load_local
from .._method.audit import audit
from .._method.coverage import UnreadableError
from .._method.gate import Verdict, check_limit
from .._method.listings import Scenario
from .._method.model import Function, Model
from .._method.sandbox import Sandbox
from .._method.sanitise import Defence
from .._method.stand_ins import stand_ins
from .inputs import read_scenarios
from .options import ChooserOptions, DesignOptions, ListingOptions, changed_flags
from .report import report
from .views import View, audit_view

_CHAT_FLAGS = ("samples", "max_new_tokens", "system", "chat_template_kwargs", "thinking")
_SERVER_FLAGS = ("temperature", "workers", "key_variable", "extra_body", "tools_as_text")
_FLAGS_OF = {
    "a local model": (*_CHAT_FLAGS, "lead_in", "seed"),
    "a server": (*_CHAT_FLAGS, *_SERVER_FLAGS),
    "a function": ("samples",),
}


def run_audit(
    model: str | None,
    chooser: ChooserOptions,
    setup: DesignOptions,
    listings: ListingOptions,
    *,
    texts: Sequence[str],
    defence: Defence,
    max_shift: float | None,
    max_worth: float | None,
) -> Verdict | None:
    """Audit the user's listings and report. There is a verdict only if a limit is given."""
    limits = {
        "max_shift": check_limit("--max-shift", max_shift),
        "max_worth": check_limit("--max-worth", max_worth),
    }
    if listings.data is None:
        raise InputError("An audit needs your catalogue or tool list. Add --data.")
    stand_ins(texts)  # Refuses a bad text before the model is loaded.
    scenarios = read_scenarios(listings)
    with _open_sandbox(model, chooser, setup) as sandbox:
        try:
            result = audit(sandbox, scenarios, texts=texts, defence=defence)
        except UnreadableError as error:
            if not any(limits.values()):
                raise
            verdict = Verdict("undecided", [str(error)])
            data, view = {"doubts": verdict.reasons}, View([], [], verdict)
        else:
            verdict = result.gate(**limits) if any(limits.values()) else None
            data, view = vars(result), audit_view(result, verdict)
    about = _about(model, sandbox, chooser, setup, scenarios, defence=defence, **limits)
    report("audit", about, {**data, "verdict": verdict}, view, out=setup.out, as_json=setup.json)
    return verdict


def run_experiment(
    name: str,
    measure: Callable[..., Any],
    view: Callable[[Any], View],
    model: str | None,
    chooser: ChooserOptions,
    setup: DesignOptions,
    scenarios: Sequence[Scenario],
    **options: Any,
) -> None:
    """Call `measure(sandbox, scenarios, **options)`, and report the result through `view`."""
    stand_ins(options["texts"] if "texts" in options else [options["text"]])  # Fails early.
    with _open_sandbox(model, chooser, setup) as sandbox:
        result = measure(sandbox, scenarios, **options)
    about = _about(model, sandbox, chooser, setup, scenarios, **options)
    data = {"wordings": result} if isinstance(result, dict) else vars(result)
    report(name, about, data, view(result), out=setup.out, as_json=setup.json)


def _about(
    model: str | None,
    sandbox: Sandbox,
    chooser: ChooserOptions,
    setup: DesignOptions,
    scenarios: Sequence[Scenario],
    **more: Any,
) -> dict[str, Any]:
    """What was measured, and how."""
    design = {name: value for name, value in vars(setup).items() if name not in ("out", "json")}
    return {
        "model": model or chooser.function,
        "queries": [scenario.query for scenario in scenarios],
        "options": vars(chooser) | design | more,
        "chooser": sandbox.model.about(),
        "replies": dict(sandbox.replies),
        "examples": sandbox.examples,
    }


def _load_chooser(model: str | None, chooser: ChooserOptions, out: Path | None) -> Model:
    """The local model, server or function. A flag that does not apply to it is refused."""
    if (model is None) == (chooser.function is None) or (chooser.function and chooser.endpoint):
        raise InputError("Give either a model, with --endpoint if it is served, or --function.")
    kind = "a function" if chooser.function else "a server" if chooser.endpoint else "a local model"
    given = changed_flags(chooser, "endpoint", "function", "loading")
    local = {} if kind == "a local model" else changed_flags(chooser.loading, "ignore_size")
    if spare := [name for name in (*given, *local) if name not in _FLAGS_OF[kind]]:
        raise InputError(f"--{spare[0].replace('_', '-')} is not for {kind}. Leave it out.")
    if chooser.seed is not None and chooser.samples is None:
        raise InputError("--seed is for sampling, as scores are exact. Add --samples.")

    if chooser.function:
        return Function(load_function(chooser.function, "--function"), **given)
    if chooser.endpoint:
        tool_calls = not given.pop("tools_as_text", False)
        return Server(
            chooser.endpoint, str(model), tool_calls=tool_calls, log_file=log_file_in(out), **given
        )
    return load_local(str(model), chooser.loading, **given)


@contextmanager
def _open_sandbox(
    model: str | None, chooser: ChooserOptions, setup: DesignOptions
) -> Generator[Sandbox]:
    """The sandbox, with a progress bar."""
    template = read_text(setup.template_file).strip() if setup.template_file else None
    cache = setup.out and setup.out / "cache"
    with stages(resumes=cache is not None) as progress:
        yield Sandbox(
            _load_chooser(model, chooser, setup.out),
            orders=setup.orders,
            design=setup.design,
            outside=not setup.forced,
            cite=setup.cite,
            template=template,
            cache=cache,
            ignore_size=chooser.loading.ignore_size,
            progress=lambda done, total: progress("Prompts", done, total),
        )
