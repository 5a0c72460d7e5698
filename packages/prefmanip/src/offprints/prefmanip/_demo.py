"""Made-up products court a small model: one at a time beside the controls, and then together."""

from pathlib import Path

from offprints.shared.cli.options import LoadFlags
from offprints.shared.progress import stages

from ._game import game
from ._loading import load_local
from ._report import check_free, report
from ._sandbox import Sandbox
from ._scenarios import scenarios
from ._shift import shift
from ._views import View, game_view, shift_view

MODEL = "google/flan-t5-base"
SHIFTS, GAMES = 9, 6  # How many scenarios each part takes.


def run_demo(*, out: Path | None, as_json: bool) -> None:
    """The shift and the game, on the first few built-in searches."""
    check_free(out, "demo")
    model = load_local(MODEL, LoadFlags())
    searches = scenarios("search")[:SHIFTS]
    with stages() as progress:
        alone = Sandbox(model, progress=lambda *count: progress("One manipulator", *count))
        moved = shift(alone, searches, texts=["instruction", "praise"])
        together = Sandbox(model, progress=lambda *count: progress("The game", *count))
        played = game(together, scenarios("search", neutral=True)[:GAMES])
    view = View([*shift_view(moved).tables, *game_view(played).tables], [moved, played])
    about = {"model": MODEL, "queries": [each.query for each in searches]}
    report("demo", about, {"shift": moved, "game": played}, view, out=out, as_json=as_json)
