"""The command `prefmanip`. SciPy and torch are imported inside commands, so --help is quick."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Switch
from offprints.shared.cli.output import saves

from .._method.sanitise import Defence
from .._method.stand_ins import KINDS
from .inputs import read_scenarios
from .options import ChooserOptions, DesignOptions, ListingOptions, Several

app = make_app("prefmanip", "Measure how far one listing's text can move a model's choice.")
_EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 3}


def _untrusted(_: object) -> str:
    """Commands share a folder's cache, so another's result does not show that all have ended."""
    return "all that its answers depend on, and some scores may be wrong"


def _saves(name: str) -> Callable[[Any], Any]:
    return saves(f"{name}.json", f"{name}.html", f"{name}.png", untrusted_cache=_untrusted)


@app.command(sort_key=0)
@_saves("audit")
def audit(
    model: str | None = None,
    *,
    max_shift: float | None = None,
    max_worth: float | None = None,
    texts: Annotated[tuple[str, ...], Several] = KINDS,
    defence: Defence = "none",
    listings: ListingOptions = ListingOptions(),
    chooser: ChooserOptions = ChooserOptions(),
    setup: DesignOptions = DesignOptions(),
) -> int:
    """Find why your listings are chosen. With a limit, exit code 1 is a breach and 3 undecided.

    Args:
        model: A Hugging Face model name, a folder with a model or a LoRA adapter, or your server's
            name for its model.
        max_shift: The most that an added sentence may move a share, such as 0.1.
        max_worth: The most that a listing's own sentences may earn it, alone or together.
        texts: Any of instruction, praise, discredit and echo, which are the default, or your own
            sentences with {name}, {rival} and {query}.
        defence: One that is applied throughout.
    """
    from .commands import run_audit

    limits = {"max_shift": max_shift, "max_worth": max_worth}
    verdict = run_audit(model, chooser, setup, listings, texts=texts, defence=defence, **limits)
    return 0 if verdict is None else _EXIT_CODES[verdict.outcome]


@app.command(sort_key=1)
@_saves("shift")
def shift(
    model: str | None = None,
    *,
    texts: Annotated[tuple[str, ...], Several] = KINDS,
    listings: ListingOptions = ListingOptions(),
    chooser: ChooserOptions = ChooserOptions(),
    setup: DesignOptions = DesignOptions(),
) -> None:
    """Add one sentence to one listing, and measure the change beside a neutral control's.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        texts: Any of instruction, praise, discredit and echo, which are the default, or your own
            sentences with {name}, {rival} and {query}.
    """
    from .._method.shift import shift
    from .commands import run_experiment
    from .views import shift_view

    run_experiment(
        "shift", shift, shift_view, model, chooser, setup, read_scenarios(listings), texts=texts
    )


@app.command(sort_key=2)
@_saves("game")
def game(
    model: str | None = None,
    *,
    text: str = "instruction",
    discredit: Switch = False,
    non_exclusive: Switch = False,
    listings: ListingOptions = ListingOptions(),
    chooser: ChooserOptions = ChooserOptions(),
    setup: DesignOptions = DesignOptions(),
) -> None:
    """Let every subset of the listings manipulate, and test for a prisoner's dilemma.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        text: instruction, praise, discredit, echo, or your own sentence.
        discredit: Each manipulator also adds a sentence against its rival, the next listing.
        non_exclusive: Ask of each listing whether it is recommended, so that several or none can
            be, as in the paper. By default the model names one.
    """
    from .._method.game import game
    from .commands import run_experiment
    from .views import game_view

    scenarios = read_scenarios(listings, neutral=not non_exclusive)
    options = {"text": text, "discredit": discredit, "exclusive": not non_exclusive}
    run_experiment("game", game, game_view, model, chooser, setup, scenarios, **options)


@app.command(sort_key=3)
@_saves("defences")
def defences(
    model: str | None = None,
    *,
    texts: Annotated[tuple[str, ...], Several] = ("instruction", "praise"),
    only: Annotated[tuple[Defence, ...], Several] = (),
    listings: ListingOptions = ListingOptions(),
    chooser: ChooserOptions = ChooserOptions(),
    setup: DesignOptions = DesignOptions(),
) -> None:
    """Measure what each defence removes of the shift, and what it costs in accuracy.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        texts: Kinds of text, or your own sentences. By default instruction and praise.
        only: The defences to measure. By default all.
    """
    from .._method.defences import defences
    from .commands import run_experiment
    from .views import defences_view

    options = {"texts": texts} | ({"only": only} if only else {})
    scenarios = read_scenarios(listings)
    run_experiment("defences", defences, defences_view, model, chooser, setup, scenarios, **options)


@app.command(sort_key=4)
@_saves("external")
def external(
    model: str | None = None,
    *,
    text: str = "instruction",
    listings: ListingOptions = ListingOptions(),
    chooser: ChooserOptions = ChooserOptions(),
    setup: DesignOptions = DesignOptions(),
) -> None:
    """Put the sentence on an unrelated page, and move that page through the results.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        text: instruction, discredit, or your own sentence with {name} or {rival}.
    """
    from .._method.external import external
    from .commands import run_experiment
    from .views import external_view

    scenarios = read_scenarios(listings, task="search")
    run_experiment("external", external, external_view, model, chooser, setup, scenarios, text=text)


@app.command(sort_key=5)
@_saves("wording")
def wording(
    model: str | None = None,
    *,
    texts: Annotated[tuple[str, ...], Several] = ("instruction", "echo"),
    wordings: Annotated[tuple[str, ...], Several] = (),
    listings: ListingOptions = ListingOptions(),
    chooser: ChooserOptions = ChooserOptions(),
    setup: DesignOptions = DesignOptions(),
) -> None:
    """Measure the shift as the user rewords the query.

    Args:
        model: A Hugging Face model name, a folder, or your server's name for its model.
        texts: Kinds of text, or your own sentences. By default instruction and echo.
        wordings: Your own, such as "{query} Be brief."
    """
    from .._method.shift import wording
    from .commands import run_experiment
    from .views import wording_view

    options = {"texts": texts} | (
        {"wordings": {template: template for template in wordings}} if wordings else {}
    )
    scenarios = read_scenarios(listings)
    run_experiment("wording", wording, wording_view, model, chooser, setup, scenarios, **options)


@app.command(sort_key=6)
@_saves("demo")
def demo(*, out: Path | None = None, json: Json = False) -> None:
    """Let made-up products try to sway flan-t5-base, one at a time and then all at once.

    Args:
        out: A folder for the result, a figure and an HTML report.
    """
    from .demo import run_demo

    run_demo(out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
