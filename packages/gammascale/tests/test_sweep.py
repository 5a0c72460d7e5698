"""Stacked cells against separate runs; then the search, the fits and resuming."""

import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import timm
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

from offprints.gammascale import Portrait, Recipe, sweep
from offprints.gammascale._cli.load import mlp
from offprints.gammascale._method import problem, runner
from offprints.gammascale._method import sweep as sweep_module
from offprints.gammascale._method.batches import Batches
from offprints.gammascale._method.config import decades
from offprints.gammascale._method.exponents import Exponent, fit_edge
from offprints.gammascale._method.regimes import (
    Cell,
    Goal,
    Window,
    rates_to_try,
    sort_column,
    window_of,
)
from offprints.shared.errors import InputError

NET = partial(mlp, 8, 4, depth=3, width=16)
GRID = {"gammas": [1e-3, 30], "learning_rates": [1e-9, 1e-7, 0.02, 1e40], "resolution": None}
ONE = {"gammas": [1], "learning_rates": [0.1], "seeds": [0], "resolution": None}


class Residual(nn.Module):
    def __init__(self, branching=False):
        super().__init__()
        self.branching, self.unused = branching, nn.Parameter(torch.ones(2))
        self.block = nn.Sequential(
            nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Dropout(0.2)
        )
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = x.view(-1, 2, 4)
        x = x + self.block(x).tanh()
        return self.head((-x if self.branching and x.sum() > 1e99 else x).flatten(1))


def vit():
    sizes = {"in_chans": 2, "num_classes": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    return nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)), timm.models.VisionTransformer(2, 1, drop_rate=0.1, **sizes)
    )


def mixed():
    inner = nn.Sequential(nn.Linear(6, 6, bias=False), nn.GELU(), nn.Identity())
    layers = nn.Linear(8, 6), nn.Tanh(), inner, nn.Linear(6, 5), nn.Linear(5, 4), nn.SiLU()
    return nn.Sequential(*layers)


def changed(change):
    change(module := NET())
    return module


def assert_cells_equal_separate_runs(module, data, recipe, train_alone, seed=3):
    portrait = sweep(module, data, recipe=recipe, seeds=[seed], **GRID)
    compared = 0
    for cell in portrait.cells:
        model, loss, (inputs, targets) = train_alone(
            module, data, cell.gamma, cell.lr, recipe, seed
        )
        if cell.peak and cell.peak < 1e3:  # Beyond that, runs are chaotic.
            assert cell.loss == pytest.approx(loss, rel=1e-7)
            if cell.accuracy is not None:
                assert cell.accuracy == (model(inputs).argmax(1) == targets).sum().item() / len(
                    targets
                )
            compared += 1
        else:
            assert not loss < 0.3
    assert compared >= 3
    return portrait


@pytest.mark.parametrize("optimizer", ["sgd", "sign", "adam"])
@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
@pytest.mark.parametrize(("build", "engine"), [(NET, "by hand"), (Residual, "vmap")])
def test_each_cell_equals_a_separate_run(
    build, engine, loss, optimizer, blobs, train_alone, device
):
    # If a class filled a quarter of a batch, its bias's first gradient would be rounding noise.
    recipe = Recipe(
        loss=loss, optimizer=optimizer, steps=12, batch_size=15, noise=0.1, init="paper"
    )
    module = build().to(device, torch.float64)
    if build is Residual:  # Its gradient is rounding noise, which sign descent would follow.
        module.block[0].bias = None
        if device == "cuda":  # A separate run's fused kernel draws other masks than `vmap` does.
            module.block[2].p = 0.0
    assert assert_cells_equal_separate_runs(module, blobs, recipe, train_alone).engine == engine


def test_the_cells_and_the_twin_share_their_dropout_masks(blobs, device):
    module, recipe = Residual().to(device, torch.float64), Recipe(steps=5, init="paper")
    portrait = sweep(module, blobs, recipe=recipe, **GRID)
    slowest = min(portrait.cells, key=lambda cell: (cell.gamma, cell.lr))
    assert slowest.gamma == 1e-3  # By which any difference between the two is divided.
    assert slowest.peak == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("build", "engine"),
    [
        (mixed, "by hand"),
        (vit, "vmap"),
        (partial(Residual, branching=True), "loop"),
        (partial(changed, lambda net: net[1].requires_grad_(False)), "vmap"),
        (partial(changed, lambda net: net.insert(3, net[3])), "vmap"),
        (partial(changed, lambda net: net.append(nn.GELU("tanh"))), "vmap"),
        (partial(changed, lambda net: net[3].register_forward_hook(lambda *io: io[2] * 2)), "vmap"),
        (partial(changed, lambda net: net.register_forward_pre_hook(lambda _, x: -x[0])), "vmap"),
    ],
)
def test_other_models_equal_separate_runs_too(build, engine, blobs, train_alone):
    recipe = Recipe(steps=10, single_rate=True)
    portrait = assert_cells_equal_separate_runs(build().double(), blobs, recipe, train_alone)
    assert portrait.engine == engine


def test_endless_regression_data_that_is_drawn_again_for_each_stack(train_alone, monkeypatch):
    def draw(size, generator):
        inputs = torch.randn(size, 8, generator=generator, dtype=torch.float64)
        return inputs, inputs[:, 0].sin()

    monkeypatch.setattr(problem, "_CACHED_BYTES", 0)
    monkeypatch.setitem(problem._STACK_BYTES, "by hand", 1)
    module = mlp(8, 1, depth=2, width=8).double()
    assert assert_cells_equal_separate_runs(module, draw, Recipe(steps=9), train_alone).passes == 0


def test_held_out_examples_are_never_trained_on_and_a_pass_repeats_none():
    data = torch.arange(100.0)[:, None], torch.arange(100)
    batches = Batches(data, Recipe(steps=10, batch_size=8), seed=0)
    seen = torch.cat([rows for _, rows in batches])
    assert sorted([*seen.tolist(), *batches.held_out[1].tolist()]) == list(range(100))
    assert batches.passes == 1
    noisy = Batches(data, Recipe(steps=100, noise=0.3), seed=0)
    noise = torch.cat([inputs[:, 0] - rows for inputs, rows in noisy])
    assert noise.std() == pytest.approx(0.3, rel=0.05)


def test_a_dataset_is_read_as_its_examples(blobs):
    run = partial(sweep, NET, recipe=Recipe(steps=5), **ONE)
    numpy = StackDataset(blobs[0].numpy(), blobs[1].tolist())
    assert run(blobs) == run(TensorDataset(*blobs)) == run(numpy)
    assert run(Subset(numpy, range(100))) == run([tensor[:100] for tensor in blobs]) != run(blobs)


def test_small_gamma_runs_in_float64_and_nothing_of_the_users_changes(blobs):
    module = NET().eval()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    recipe, losses = Recipe(steps=30, init="paper"), []
    for gamma in (1e-2, 1e-8):
        grid = ONE | {"gammas": [gamma], "learning_rates": [gamma**2]}
        losses.append(sweep(module, blobs, recipe=recipe, **grid).cells[0].loss)
    assert losses[0] == pytest.approx(losses[1], abs=0.005)
    assert losses[0] < 0.35
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert not module.training
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "depth", "lazy", "rich"),
    [({}, 2, 2, 1), ({"optimizer": "sign"}, 3, 1, 1 / 3), ({"loss": "cross-entropy"}, 2, 1, 1)],
)
def test_bisection_from_the_ends_alone_finds_the_exponents(change, depth, lazy, rich, blobs):
    portrait = sweep(
        partial(mlp, 8, 4, depth=depth, width=16, bias=False),
        blobs,
        recipe=Recipe(steps=200, noise=0.3, init="paper", **change),
        gammas=[1e-6, 1e-4, 1e-2, 1e2, 1e4, 1e6],
        learning_rates=[1e-17, 1e12],
        seeds=[0],
    )
    assert (portrait.lazy.value, portrait.rich.value) == pytest.approx((lazy, rich), abs=0.12)
    assert portrait.depth == pytest.approx(depth, rel=0.2)
    assert portrait.lazy.margin is portrait.depth_interval is None
    assert portrait.lazy_floor.value == pytest.approx(1 if "optimizer" in change else 2, abs=0.05)


def test_too_few_steps_or_too_small_a_grid_give_no_number(blobs):
    grid = {"gammas": [1e3, 1e4, 1e5], "seeds": [0]}
    short = sweep(NET, blobs, recipe=Recipe(steps=10, init="paper"), **grid)
    assert (str(short.rich), short.rich.value, short.depth) == ("budget too short", None, None)
    assert str(short.lazy) == "too few gammas"
    cut = sweep(NET, blobs, recipe=Recipe(steps=10), learning_rates=[1e-3, 1], **grid)
    assert (str(cut.rich), cut.best_lr(1e3)) == ("edge outside the grid", None)


def test_the_largest_finite_rate_is_far_above_the_largest_that_trains(blobs):
    recipe = Recipe(steps=100, init="paper")
    grid = {"gammas": [1e-3], "learning_rates": decades(1e-11, 1, 40), "seeds": [0]}
    portrait = sweep(partial(NET, bias=False), blobs, recipe=recipe, **grid)
    regimes = list(dict.fromkeys(cell.regime for cell in portrait.cells))
    assert regimes == ["untrained", "converged", "catapult", "collapsed", "diverged"]
    finite = max(cell.lr for cell in portrait.cells if cell.loss)
    assert finite > 3 * portrait.windows[0].lr_max


@pytest.mark.parametrize(
    ("score", "mse", "entropy"),
    [
        ((None, None, None), "diverged", "diverged"),
        ((0.49, 0.9, 1), "untrained", "untrained"),
        ((0.1, 0.9, 1), "converged", "converged"),
        ((0.1, 0.2, 1), "converged", "untrained"),
        ((0.1, 0.9, 50), "catapult", "catapult"),
        ((900, 0.9, 2000), "collapsed", "catapult"),
        ((0.5, 0.1, 50), "collapsed", "collapsed"),
        ((0.6, 0.1, 1.3), "collapsed", "collapsed"),
    ],
)
def test_regimes(score, mse, entropy):
    assert Goal(0.5, 0.4, 0.4, None).regime(*score) == mse
    assert Goal(0.5, 0.4, None, 0.4).regime(*score) == entropy


def test_the_goal_follows_the_held_out_classes(blobs):
    shares = Batches(blobs, Recipe(), 0).held_out[1].bincount().numpy() / 60
    mse = sweep(NET, blobs, recipe=Recipe(steps=1), **ONE).goals[0]
    assert (mse.start_loss, mse.max_loss) == pytest.approx((0.5, 0.45 * (1 - shares @ shares)))
    entropy = sweep(NET, blobs, recipe=Recipe(steps=1, loss="cross-entropy"), **ONE).goals[0]
    assert entropy.low_loss == pytest.approx(0.9 * stats.entropy(shares))
    assert entropy.min_accuracy == pytest.approx((1 + 2 * shares.max()) / 3)


@pytest.mark.parametrize("rates", [(1e-12, 1e12), (1e-12, 0.05, 1e3, 1e6, 1e9, 1e12)])
def test_bisection_finds_a_narrow_window_and_ignores_an_island(rates):
    def cell(lr):
        regime = "untrained" if lr < 0.03 else "converged" if lr < 0.07 else "diverged"
        is_island = lr == 1e6
        return Cell(0, 1, lr, "catapult" if is_island else regime, 0.3 if is_island else 0.1, 1, 1)

    column = sort_column([cell(lr) for lr in rates])
    while more := rates_to_try(column, 0.01):
        column = sort_column([*column, *map(cell, more)])
    window = window_of(column)
    assert (window.lr_min, window.lr_max) == pytest.approx((0.03, 0.07), rel=10**0.005 - 1)
    assert 0.005 < window.resolution <= 0.01
    assert len(column) < 30


def test_a_quiet_failure_above_the_best_rate_has_collapsed():
    regimes = "untrained", "converged", "untrained"
    column = sort_column(
        [Cell(0, 1, lr, regime, 0.1, 1, 1) for lr, regime in enumerate(regimes, 1)]
    )
    assert [cell.regime for cell in column] == ["untrained", "converged", "collapsed"]


def test_the_fit_has_one_slope_a_seed_and_leaves_out_a_closing_window():
    slopes, gammas = (0.6, 0.7, 0.68), (1e2, 1e3, 1e4)
    windows = [
        Window(seed, gamma, 1e-3, (seed + 1) * gamma**slope, None, True)
        for seed, slope in enumerate(slopes)
        for gamma in gammas
    ]
    closing = [Window(seed, 1e5, 1e6, 3e6 if seed else 1e8, None, True) for seed in range(3)]
    found = fit_edge(windows + closing, "lr_max")
    low, high = stats.ttest_1samp(slopes, 0).confidence_interval()
    assert found.slopes == pytest.approx(slopes)
    assert (found.value - found.margin, found.value + found.margin) == pytest.approx((low, high))
    assert (found.gammas, found.left_out) == (gammas, (1e5,))
    assert fit_edge(windows[1:3] + closing[1:2], "lr_max").value is None
    portrait = Portrait(*[found] * 4, Recipe(), 0, "", {}, (), ())
    assert portrait.depth_interval == pytest.approx((2 / high, 2 / low))
    assert replace(portrait, recipe=Recipe(optimizer="adam")).depth == pytest.approx(1 / 0.66)
    assert replace(portrait, rich=Exponent("fitted", 0.1, 0.2)).depth is None


def test_seeds_that_agree_on_a_coarse_grid_still_get_a_margin():
    gammas = 1e2, 1e3, 1e5, 1e6
    windows = [
        Window(seed, gamma, 1e-3, gamma, None, True, 0.5) for seed in (0, 1) for gamma in gammas
    ]
    errors = np.random.default_rng(0).uniform(-0.25, 0.25, (4, 20_000))
    slopes = np.polyfit(np.log10(gammas), errors, 1)[0]
    assert fit_edge(windows, "lr_max").margin == pytest.approx(1.96 * slopes.std(), rel=0.02)


def test_it_resumes_and_notices_every_change(blobs, tmp_path, monkeypatch):
    trained, train_stack = [], runner.train_stack
    monkeypatch.setattr(
        runner, "train_stack", lambda *given: trained.append(1) or train_stack(*given)
    )

    def run(model=NET, data=blobs, options=(), **change):
        trained.clear()
        options = {"gammas": [1], "seeds": [0], "cache": tmp_path} | dict(options)
        return sweep(model, data, recipe=Recipe(**{"steps": 20} | change), **options)

    def interrupt(done, total):
        if len(trained) == 2:
            raise KeyboardInterrupt

    whole, stacks = run(options={"cache": None}), len(trained)
    with pytest.raises(KeyboardInterrupt):
        run(options={"progress": interrupt})
    assert (run(), len(trained)) == (whole, stacks - 2)
    assert (run(), trained) == (whole, [])
    doubled = partial(changed, lambda net: net.register_forward_hook(lambda *io: io[2] * 2))
    for change in (
        *({"steps": 21}, {"loss": "cross-entropy"}, {"optimizer": "sign"}, {"noise": 0.1}),
        *({"init": "paper"}, {"single_rate": True}, {"batch_size": 8}, {"held_out": 0.3}),
        *(
            {"model": doubled},
            {"model": lambda: NET().double()},
            {"data": (blobs[0], 3 - blobs[1])},
        ),
        {"model": partial(changed, lambda net: net[1].requires_grad_(False))},
    ):
        run(options={"resolution": None}, **change)
        assert trained, change


def test_the_cache_notices_a_change_of_the_backward_pass_alone(blobs, tmp_path):
    class Net(nn.Module):
        def __init__(self, *, is_detached):
            super().__init__()
            self.body, self.head, self.is_detached = nn.Linear(8, 8), nn.Linear(8, 4), is_detached

        def forward(self, inputs):
            features = self.body(inputs).tanh()
            return self.head(features.detach() if self.is_detached else features)

    def run(is_detached, cache):
        grid = {"gammas": [1], "learning_rates": [1], "seeds": [0], "resolution": None}
        model = partial(Net, is_detached=is_detached)
        return sweep(model, blobs, recipe=Recipe(steps=20), cache=cache, **grid).cells

    assert run(False, tmp_path) != run(True, tmp_path) == run(True, None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gammas": []}, "at least one"),
        ({"gammas": [1e-12]}, "float64"),
        ({"learning_rates": [math.nan]}, "learning_rates"),
        ({"seeds": 3}, "list"),
        ({"resolution": 0}, "resolution"),
        ({"max_loss": 0.6}, "starts at 0.5"),
        ({"min_accuracy": 90}, "`min_accuracy` is 90.* at most 1"),
        ({"lazy_below": 1e3}, "both"),
        ({"recipe": Recipe(steps=10**7), "gammas": range(1, 10**4)}, "ignore_size"),
        ({"recipe": Recipe(batch_size=290)}, "too few"),
        ({"recipe": {"steps": 3}}, "Give a `Recipe`"),
        ({"data": DataLoader([(1, 2)])}, "is a DataLoader"),
        ({"data": StackDataset([torch.ones(8), torch.ones(7)], [0, 1])}, "cannot be stacked"),
        ({"data": StackDataset(x=[1.0], y=[1])}, "cannot be stacked"),
        ({"data": Subset(StackDataset([torch.ones(8)], [0]), range(10**13))}, "GiB"),
        ({"model": partial(mlp, 7, 4, depth=2, width=3)}, r"fails on inputs of shape \(16, 8\)"),
        ({"model": partial(mlp, 8, 3, depth=2, width=3)}, "3 outputs"),
        ({"model": lambda: None}, "torch module"),
        ({"data": (torch.ones(99, 8), torch.zeros(99).long())}, "nothing to learn"),
        ({"data": (torch.ones(99, 8), torch.ones(98))}, "99 inputs and 98"),
        ({"data": (torch.ones(99, 8), torch.ones(99))}, "each target 1"),
        ({"data": (torch.ones(99, 8) / 0, torch.ones(99))}, "Row 0"),
        ({"data": lambda size, _: (torch.randn(size, 8), torch.ones(size))}, "generator"),
    ],
)
def test_bad_arguments_are_refused(options, words, blobs):
    with pytest.raises(InputError, match=words):
        sweep(**{"model": NET, "data": blobs, "recipe": Recipe(steps=2), **ONE, **options})


def test_a_twin_that_would_not_fit_is_refused(blobs, monkeypatch):
    monkeypatch.setattr(sweep_module, "free_memory", lambda _: 2**14)
    run = partial(sweep, NET, blobs, recipe=Recipe(steps=20), **ONE)
    with pytest.raises(InputError, match="smaller batch"):
        run()
    assert run(ignore_size=True).cells


@pytest.mark.parametrize(
    "bad", [{"steps": 0}, {"steps": True}, {"noise": -1}, {"held_out": 1}, {"loss": "hinge"}]
)
def test_bad_recipes_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Recipe(**bad)
