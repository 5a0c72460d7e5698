"""The search for each γ's learning rates, against known edges and the grid; and the time budget."""

import itertools
import json
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from offprints.gammascale import Recipe, sweep
from offprints.gammascale._cli.app import main
from offprints.gammascale._cli.load import mlp
from offprints.gammascale._method import sweep as sweep_module
from offprints.gammascale._method import training
from offprints.gammascale._method.config import decades
from offprints.gammascale._method.regimes import Cell, sort_column, window_of
from offprints.gammascale._method.search import Search
from offprints.shared.errors import InputError
from testkit.commands import invoke

NET, RECIPE = partial(mlp, 8, 4, depth=2, width=16), Recipe(steps=60, init="paper")
SIDES = [1e-4, 1e-3, 1e-2, 1e2, 1e3, 1e4]


def searched(regime, gammas, resolution=0.05):
    """The windows that the search finds, where `regime(log γ, log η)` says what a run does."""
    search, windows = Search("sgd", resolution, 0.01, 100), []
    for wave in search.waves(gammas, is_first_seed=True):
        next_points, columns = search.plan(wave, 0, windows), {gamma: [] for gamma in wave}
        while points := next_points(columns):
            for gamma, lr in points:
                found = regime(math.log10(gamma), math.log10(lr))
                cell = Cell(0, gamma, lr, found, abs(math.log10(lr)), None, 1.0)
                assert lr not in [earlier.lr for earlier in columns[gamma]]
                columns[gamma] = sort_column([*columns[gamma], cell])
        windows += map(window_of, columns.values())
    assert sorted(window.gamma for window in windows) == list(gammas)
    return windows


@pytest.mark.parametrize("resolution", [0.001, 0.05, 0.3])
@pytest.mark.parametrize(
    ("slope", "offset", "quiet"), [(0.3, 7.01, 0), (-1, -9.3, 0), (2.5, 0.2, 0), (1, -2.6, 3)]
)
def test_it_finds_edges_that_are_nothing_like_its_guess(slope, offset, quiet, resolution):
    """For `quiet` decades above the window, runs look untrained."""

    def regime(log_gamma, log_lr):
        above = log_lr - (slope * log_gamma + offset)
        return "converged" if -1.5 < above < 0 else "diverged" if above >= quiet else "untrained"

    for window in searched(regime, SIDES, resolution):
        edge = slope * math.log10(window.gamma) + offset
        assert abs(math.log10(window.lr_max) - edge) <= resolution / 2 + 1e-6
        assert abs(math.log10(window.lr_min) - (edge - 1.5)) <= 2 * resolution + 1e-6


@pytest.mark.parametrize("regime", ["untrained", "converged", "diverged"])
def test_it_ends_where_all_rates_do_the_same(regime):
    assert not any(window.bracketed for window in searched(lambda *_: regime, [1e-3, 1, 1e3]))


def test_it_agrees_with_the_grid_in_a_fraction_of_the_runs(blobs):
    options = {"recipe": RECIPE, "seeds": [0, 1]}
    grid = sweep(NET, blobs, learning_rates=decades(1e-14, 1e12, 1), **options)
    found = sweep(NET, blobs, **options)
    assert len(found.cells) < len(grid.cells) / 4 and found.finished
    assert [(w.seed, w.gamma) for w in found.windows] == [(w.seed, w.gamma) for w in grid.windows]
    assert found.lazy.value == pytest.approx(grid.lazy.value, abs=0.05)
    assert found.rich.value == pytest.approx(grid.rich.value, abs=0.05)


@pytest.fixture
def _a_step_takes_a_minute(monkeypatch):
    clock = SimpleNamespace(monotonic=partial(next, itertools.count(step=60)))
    for module in (sweep_module, training):
        monkeypatch.setattr(module, "time", clock)


@pytest.mark.usefixtures("_a_step_takes_a_minute")
def test_a_budget_returns_what_is_finished_and_the_same_call_goes_on(blobs, tmp_path):
    call = partial(sweep, NET, blobs, recipe=RECIPE, gammas=SIDES, seeds=[0, 1])
    whole, sizes = call(), []
    with pytest.raises(InputError, match="No γ was finished in 10 minutes"):
        call(max_minutes=10)
    while not (part := call(max_minutes=900, cache=tmp_path)).finished:
        assert set(part.windows) < set(whole.windows) and list(part.goals) == [0]
        assert part.rich.status in ("out of time", "fitted") and len(sizes) < 20
        sizes.append(len(part.windows))
    assert part == whole and sizes[0] < sizes[-1] == len(SIDES)


@pytest.mark.usefixtures("_a_step_takes_a_minute")
def test_the_command_is_undecided_until_it_has_had_the_time(blobs, tmp_path):
    np.savez(tmp_path / "blobs.npz", x=blobs[0], y=blobs[1])
    line = "sweep", tmp_path / "blobs.npz", "--steps", 60, "--seeds", 1, "--depth", 2
    line += "--init", "paper", "--out", tmp_path / "out"
    short = invoke(main, *line, "--max-minutes", 900)
    assert short.code == 3 and "out of time" in " ".join(short.out.split())
    whole = invoke(main, *line, "--json")
    assert whole.code == 0 and json.loads(whole.out)["data"]["finished"]
