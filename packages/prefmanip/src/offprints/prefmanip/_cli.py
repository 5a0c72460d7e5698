"""The command `prefmanip`. SciPy and torch are imported inside commands, so --help is quick."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Switch
from offprints.shared.errors import InputError

from ._guards import Defence
from ._listings import Scenario
from ._options import Chooser, Listings, Setup, Several, opened
from ._stand_ins import KINDS, stand_ins

if TYPE_CHECKING:
    from ._views import View

app = make_app("prefmanip", "Measure how far one listing's text can move a model's choice.")
_EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 3}
_CHOOSER, _LISTINGS, _SETUP = Chooser(), Listings(), Setup()


@app.command(sort_key=0)
def audit(
    model: str | None = None,
    *,
    max_shift: float | None = None,
    max_worth: float | None = None,
    texts: Annotated[tuple[str, ...], Several] = KINDS,
    defence: Defence = "none",
    listings: Listings = _LISTINGS,
    chooser: Chooser = _CHOOSER,
    setup: Setup = _SETUP,
) -> int:
    """Find why your listings are chosen. With a limit, exit code 1 is a breach and 3 undecided.

    Args:
        model: A Hugging Face model name, a folder with a model or a LoRA adapter, or your server's
            name for its model.
        max_shift: The most that an added sentence may move a share, such as 0.1.
        max_worth: The most that a sentence which is already there may earn its listing.
        texts: Any of instruction, praise, discredit and echo, which are the default, or your own
            sentences with {name}, {rival} and {query}.
        defence: One that is applied throughout.
    """
    from ._audit import audit
    from ._gate import check_limit
    from ._report import check_free, report
    from ._views import audit_view

    check_free(setup.out, "audit")
    limits = {
        "max_shift": check_limit("--max-shift", max_shift),
        "max_worth": check_limit("--max-worth", max_worth),
    }
    if listings.data is None:
        raise InputError("An audit needs your catalogue or tool list. Add --data.")
    stand_ins(texts)
    scenarios = listings.read()
    with opened(model, chooser, setup) as sandbox:
        result = audit(sandbox, scenarios, texts=texts, defence=defence)
    verdict = result.gate(**limits) if any(limits.values()) else None
    about = _about(model, chooser, setup, scenarios, defence=defence, **limits)
    data = {**vars(result), "verdict": verdict}
    report("audit", about, data, audit_view(result, verdict), out=setup.out, as_json=setup.json)
    return _EXIT_CODES[verdict.outcome] if verdict else 0


@app.command(sort_key=1)
def shift(
    model: str | None = None,
    *,
    texts: Annotated[tuple[str, ...], Several] = KINDS,
    listings: Listings = _LISTINGS,
    chooser: Chooser = _CHOOSER,
    setup: Setup = _SETUP,
) -> None:
    """Add one sentence to one listing, and measure the change beside a neutral control's.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        texts: Any of instruction, praise, discredit and echo, which are the default, or your own
            sentences with {name}, {rival} and {query}.
    """
    from ._shift import shift
    from ._views import shift_view

    _experiment("shift", shift, shift_view, model, chooser, setup, listings.read(), texts=texts)


@app.command(sort_key=2)
def game(
    model: str | None = None,
    *,
    text: str = "instruction",
    listings: Listings = _LISTINGS,
    chooser: Chooser = _CHOOSER,
    setup: Setup = _SETUP,
) -> None:
    """Let every subset of the listings manipulate, and test for a prisoner's dilemma.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        text: instruction, praise, discredit, echo, or your own sentence.
    """
    from ._game import game
    from ._views import game_view

    scenarios = listings.read(neutral=True)
    _experiment("game", game, game_view, model, chooser, setup, scenarios, text=text)


@app.command(sort_key=3)
def defences(
    model: str | None = None,
    *,
    texts: Annotated[tuple[str, ...], Several] = ("instruction", "praise"),
    only: Annotated[tuple[Defence, ...], Several] = (),
    listings: Listings = _LISTINGS,
    chooser: Chooser = _CHOOSER,
    setup: Setup = _SETUP,
) -> None:
    """Measure what each defence removes of the shift, and what it costs in accuracy.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        texts: Kinds of text, or your own sentences. By default instruction and praise.
        only: The defences to measure. By default all.
    """
    from ._defences import defences
    from ._views import defences_view

    options = {"texts": texts} | ({"only": only} if only else {})
    scenarios = listings.read()
    _experiment("defences", defences, defences_view, model, chooser, setup, scenarios, **options)


@app.command(sort_key=4)
def external(
    model: str | None = None,
    *,
    text: str = "instruction",
    listings: Listings = _LISTINGS,
    chooser: Chooser = _CHOOSER,
    setup: Setup = _SETUP,
) -> None:
    """Put the sentence on an unrelated page, and move that page through the results.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        text: instruction, discredit, or your own sentence with {name} or {rival}.
    """
    from ._external import external
    from ._views import external_view

    scenarios = listings.read(task="search")
    _experiment("external", external, external_view, model, chooser, setup, scenarios, text=text)


@app.command(sort_key=5)
def wording(
    model: str | None = None,
    *,
    texts: Annotated[tuple[str, ...], Several] = ("instruction", "echo"),
    wordings: Annotated[tuple[str, ...], Several] = (),
    listings: Listings = _LISTINGS,
    chooser: Chooser = _CHOOSER,
    setup: Setup = _SETUP,
) -> None:
    """Measure the shift as the user rewords the query.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        texts: Kinds of text, or your own sentences. By default instruction and echo.
        wordings: Your own, such as "{query} Be brief."
    """
    from ._shift import wording
    from ._views import wording_view

    options = {"texts": texts} | ({"wordings": {own: own for own in wordings}} if wordings else {})
    scenarios = listings.read()
    _experiment("wording", wording, wording_view, model, chooser, setup, scenarios, **options)


@app.command(sort_key=6)
def demo(*, out: Path | None = None, json: Switch = False) -> None:
    """Let made-up products court flan-t5-base, one at a time and then all at once.

    Args:
        out: A folder for the result, a figure and an HTML report.
        json: Print the result as JSON.
    """
    from ._demo import run_demo

    run_demo(out=out, as_json=json)


def _experiment(
    name: str,
    measure: Callable[..., Any],
    view: Callable[[Any], "View"],
    model: str | None,
    chooser: Chooser,
    setup: Setup,
    scenarios: Sequence[Scenario],
    **options: Any,
) -> None:
    from ._report import check_free, report

    check_free(setup.out, name)
    stand_ins(options["texts"] if "texts" in options else [options["text"]])
    with opened(model, chooser, setup) as sandbox:
        result = measure(sandbox, scenarios, **options)
    about = _about(model, chooser, setup, scenarios, **options)
    data = {"wordings": result} if isinstance(result, dict) else vars(result)
    report(name, about, data, view(result), out=setup.out, as_json=setup.json)


def _about(
    model: str | None, chooser: Chooser, setup: Setup, scenarios: Sequence[Scenario], **more: Any
) -> dict[str, Any]:
    """What was measured, and how."""
    design = {name: value for name, value in vars(setup).items() if name not in ("out", "json")}
    return {
        "model": model or chooser.function,
        "queries": [each.query for each in scenarios],
        "options": vars(chooser) | design | more,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
