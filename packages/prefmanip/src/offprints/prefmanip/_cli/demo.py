"""`prefmanip demo`: made-up products try to sway a small model, alone and then all at once."""

from pathlib import Path
from typing import Any

from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import stages

from .._adapters.load import load_local
from .._method.game import game
from .._method.sandbox import Sandbox
from .._method.scenarios import scenarios
from .._method.shift import shift
from .report import report
from .views import View, game_view, shift_view

MODEL = "google/flan-t5-base"
SHIFTS, GAMES = 9, 6  # How many scenarios each part takes.


def run_demo(*, out: Path | None, as_json: bool) -> None:
    """The shift and the game, on the first few built-in searches."""
    model = load_local(MODEL, LoadOptions())
    searches = scenarios("search")[:SHIFTS]
    with stages() as progress:
        alone = Sandbox(model, progress=lambda *count: progress("One manipulator", *count))
        moved = shift(alone, searches, texts=["instruction", "praise"])
        together = Sandbox(model, progress=lambda *count: progress("The game", *count))
        played = game(together, scenarios("search", neutral=True)[:GAMES])
    view = View([*shift_view(moved).tables, *game_view(played).tables], [moved, played])
    about: dict[str, Any] = {"model": MODEL, "queries": [scenario.query for scenario in searches]}
    about["examples"] = alone.examples
    report("demo", about, {"shift": moved, "game": played}, view, out=out, as_json=as_json)
