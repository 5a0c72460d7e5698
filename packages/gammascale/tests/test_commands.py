"""The commands, their figures, and the examples in the docs."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

from offprints.gammascale import Recipe, plateau_steps, sweep
from offprints.gammascale._adapters.precision import device_for
from offprints.gammascale._cli import demo
from offprints.gammascale._cli.app import main
from offprints.gammascale._cli.load import mlp
from offprints.gammascale._method import runner
from offprints.gammascale._method.config import decades
from offprints.gammascale._method.plot import draw_plane
from offprints.gammascale._method.result import phase_plane
from offprints.shared.io.formats import to_json
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.files import snapshot

PACKAGE = Path(__file__).parents[1]
CODE = """
import numpy as np, torch
from torch import nn

print("loading")
ready = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 4))

def sized(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))

def plain():
    return sized(8, 4)

def pairs():
    stored = np.load("blobs.npz")
    return torch.utils.data.StackDataset(stored["x"], stored["y"])

def endless(size, generator):
    inputs = torch.randn(size, 8, generator=generator)
    return inputs, inputs[:, 0]

def broken():
    raise KeyError("weights")

def unary(size): ...
"""
SMALL = "--steps 20 --seeds 1 --gammas 1 10 --gammas-per-decade 0 --learning-rates 1e-3 1e3"
ENDS = "--depth 2 --width 16 --init paper --gammas-per-decade 1 --rates-per-decade 0"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, blobs):
    monkeypatch.chdir(tmp_path)
    inputs, classes = (tensor.numpy() for tensor in blobs)
    np.savez("blobs.npz", x=inputs, y=classes)
    header = "a,b,c,d,e,f,g,h,label"
    np.savetxt("blobs.csv", np.c_[inputs, classes], "%g", ",", header=header, comments="")
    Path("own.py").write_text(CODE)


def run(line):
    return invoke(main, *line.split())


def result(line, code=3):
    outcome = run(f"{line} --json")
    assert outcome.code == code, outcome
    return json.loads(outcome.out)["data"]


def as_stored(value):
    return json.loads(to_json(value))


def test_a_sweep_of_a_table_measures_the_depth_and_saves_it():
    outcome = run(f"sweep blobs.csv {ENDS} --gammas 1e-4 1e4 --steps 100 --seeds 2 --out out")
    stored = json.loads(Path("out/sweep.json").read_text())
    found = stored["data"]
    assert (outcome.code, stored["format"], stored["version"]) == (0, "gammascale/sweep", 2)
    assert (found["lazy"]["value"], found["rich"]["value"]) == pytest.approx((2, 1), abs=0.15)
    assert f"The effective depth L is {2 / found['rich']['value']:.1f} (95%" in outcome.out
    assert "each example 6.7 times" in outcome.out
    edges = [window["lr_max"] for window in found["windows"] if window["gamma"] == 1e4]
    assert f"{(edges[0] * edges[1]) ** 0.5:.1e}" in outcome.out
    assert Path("out/sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "options", "recipe"),
    [
        (
            "--loss cross-entropy --min-accuracy 0.5",
            {"min_accuracy": 0.5},
            {"loss": "cross-entropy"},
        ),
        ("--optimizer adam --max-loss 0.2", {"max_loss": 0.2}, {"optimizer": "adam"}),
        ("--single-rate --resolution 0.5", {"resolution": 0.5}, {"single_rate": True}),
        (
            "--init paper --batch-size 5 --noise 1",
            {},
            {"init": "paper", "batch_size": 5, "noise": 1},
        ),
    ],
)
def test_the_command_is_the_function(flags, options, recipe, blobs):
    grid = {"gammas": [1, 10], "learning_rates": decades(1e-3, 1e3, 1), "seeds": [0]}
    model = partial(mlp, 8, 4, depth=4, width=6)
    expected = sweep(model, blobs, recipe=Recipe(steps=20, **recipe), **grid, **options)
    found = result(f"sweep blobs.npz {SMALL} --depth 4 --width 6 {flags}")
    assert {key: found[key] for key in vars(expected)} == as_stored(expected)


def test_every_way_to_name_a_model_and_data_gives_the_same_runs():
    pairs = ("blobs.npz", "plain"), ("own.py:pairs", "sized"), ("blobs.npz", "ready")
    first, *others = (result(f"sweep {data} --model own.py:{name} {SMALL}") for data, name in pairs)
    assert "converged" in {cell["regime"] for cell in first["cells"]}
    assert all(other["cells"] == first["cells"] for other in others)


def test_endless_data_and_regression():
    for data in ("own.py:endless", "blobs.csv --label a --regression --ignore label"):
        found = result(f"sweep {data} {SMALL}")
        assert found["windows"][0]["best"]["accuracy"] is None
        assert (found["passes"] == 0) == ("endless" in data)


def test_classes_stored_as_floats_are_refused(blobs):
    np.savez("floats.npz", x=blobs[0], y=blobs[1].double())
    run(f"sweep floats.npz {SMALL}").assert_refused("store them as integers", "--regression")
    found = result(f"sweep floats.npz {SMALL} --regression")
    assert {cell["accuracy"] for cell in found["cells"]} == {None}
    run(f"sweep blobs.npz {SMALL} --regression").assert_refused("give floats")
    assert not run(f"sweep blobs.npz {SMALL}").err


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--steps 3", "budget too short. Raise --steps"),
        ("--steps 3 --learning-rates 1e-9 1e-8", "edge outside the grid. Widen"),
    ],
)
def test_no_fit_is_undecided_and_is_still_drawn(flags, status):
    outcome = run(f"sweep blobs.npz --init paper --gammas 1e3 1e5 --seeds 1 --out out {flags}")
    assert outcome.code == 3
    assert f"The rich exponent is not fitted: {status}" in outcome.out
    assert "nothing trained" in outcome.out
    assert "effective depth" not in outcome.out
    assert Path("out/sweep.png").exists()


def test_an_interrupted_sweep_goes_on(monkeypatch):
    whole, calls, train_stack = result(f"sweep blobs.npz {SMALL}"), [], runner.train_stack

    def interrupted(problem, points, deadline):
        calls.append(points)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train_stack(problem, points, deadline)

    monkeypatch.setattr(runner, "train_stack", interrupted)
    outcome = run(line := f"sweep blobs.npz {SMALL} --out out")
    assert (outcome.code, outcome.out, Path("out/sweep.json").exists()) == (130, "", False)
    assert "the same command goes on" in outcome.err
    assert result(line) == whole
    assert calls[3] == calls[2]


def test_the_figure_shows_each_regime(blobs):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    grid = {"gammas": [1], "learning_rates": [1e-6, 1, 1e6], "seeds": [0], "resolution": None}
    portrait = sweep(model, blobs, recipe=Recipe(steps=50), **grid)
    draw_plane(axes := Figure().subplots(), phase_plane(portrait))
    key = {patch.get_facecolor(): patch.get_label() for patch in axes.get_legend().get_patches()}
    shown = [key[bar.get_facecolor()] for bar in axes.patches]
    assert shown == ["untrained", "converged", "diverged"]
    assert axes.patches[1].get_bbox().intervaly == pytest.approx([1e-3, 1e3])


def test_lr_by_hand():
    moves = result("lr 0.5 --gamma 0.1 1000 --depth 3 --widen 4", code=0)["moves"]
    assert [move["lr"] for move in moves] == pytest.approx([0.005, 50])
    assert moves[1]["layers"] == pytest.approx({"input": 200, "hidden": 50, "readout": 12.5})
    outcome = run("lr 0.001 --gamma 1600 --depth 2 --optimizer adam --base-gamma 100")
    assert outcome.out.split()[-2:] == ["1600", "0.004"]


def test_lr_finds_the_largest_gamma_that_a_budget_affords():
    line = "lr 0.3 --gamma 100 --depth 3 --plateau 40"
    found = result(f"{line} --steps 5000", code=0)
    assert plateau_steps(40, gamma=found["largest_gamma"], depth=3) == pytest.approx(2500)
    assert found["moves"][0]["plateau"] == plateau_steps(40, gamma=100, depth=3)
    assert "already takes half" in run(f"{line} --steps 80").out
    assert "and more" in run(f"{line} --steps 5000 --optimizer adam").out


def test_the_demo_concludes_from_its_runs(monkeypatch):
    monkeypatch.setattr(demo, "SEEDS", 1)
    monkeypatch.setattr(demo, "RECIPE", replace(demo.RECIPE, steps=30))
    monkeypatch.setattr(demo, "LONG_STEPS", 600)
    outcome = run("demo --out out")
    found = json.loads(Path("out/demo.json").read_text())["data"]
    assert outcome.code == 0
    assert found["conclusion"] in outcome.out
    assert "budget too short" in found["conclusion"]
    assert "4 of 6 runs train, and with the unscaled one 1" in found["conclusion"]
    assert found["unscaled"][0]["diverged"]
    assert Path("out/demo.png").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sweep absent.csv", "no such file"),
        ("sweep blobs.npz --label y", "go with a table"),
        ("sweep blobs.csv --label kind", "kind"),
        ("sweep blobs.csv --label a --regression --loss cross-entropy", "needs classes"),
        ("sweep blobs.npz --model own.py:plain --width 3", "no effect"),
        ("sweep blobs.npz --model resnet18", "FILE.py:NAME"),
        ("sweep blobs.npz --model quiet.py:absent", "no function 'absent'"),
        ("sweep blobs.npz --model quiet.py:broken", "raised KeyError"),
        ("sweep blobs.npz --model quiet.py:unary", "must take nothing"),
        ("sweep blobs.npz --model quiet.py:pairs", "torch module"),
        ("sweep quiet.py:unary", "must take nothing"),
        ("sweep quiet.py:plain", "quiet.py:plain: The data is a Sequential"),
        ("sweep blobs.npz --gammas 0 1", "--gammas"),
        ("sweep blobs.npz --learning-rates 1 nan", "--learning-rates"),
        ("sweep blobs.npz --steps 0", "steps"),
        ("sweep blobs.npz --noise inf", "noise"),
        ("sweep blobs.npz --readout head", "readout"),
        ("sweep blobs.npz --device abacus", "device 'abacus'"),
        ("sweep blobs.npz --dtype bfloat16", "--dtype"),
        ("sweep blobs.npz --width 60000 --depth 900", "--ignore-size"),
        ("sweep blobs.npz --width 10000000", "--width"),
        (
            "sweep blobs.npz --gammas-per-decade 100 --rates-per-decade 100 --seeds 9",
            "the limit is",
        ),
        ("sweep blobs.npz --steps 10000000 --out out", "--ignore-size"),
        ("sweep blobs.npz --out blobs.csv", "is a file"),
        ("sweep blobs.npz --out .", "sweep.png is no result of this command"),
        ("demo --out .", "demo.json is no result of this command"),
        ("lr nan --gamma 1 --depth 2", "`lr` is nan"),
        ("lr 1 --gamma 1 0 --depth 2", "`gamma` is 0"),
        ("lr 1 --gamma 1e-200 --depth 2", "no float64 number"),
        ("lr 1 --gamma 1 --depth 0.5", "weight layers"),
        ("lr 1 --gamma 1 --depth 2 --widen 0", "widen"),
        ("lr 1 --gamma 1 --depth 2 --plateau 0", "plateau"),
        ("lr 1 --gamma 1 --depth 2 --steps 9", "needs --plateau"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(line, words):
    Path("quiet.py").write_text(CODE.replace('print("loading")', ""))
    for name in ("sweep.png", "demo.json"):
        Path(name).write_text("the user's")
    before = snapshot(".")
    run(line).assert_refused(words)
    assert snapshot(".") == before


@pytest.mark.parametrize("line", ["sweep --help", "lr 1 --gamma 2 --depth 2"])
def test_torch_is_imported_only_to_train(line):
    code = (
        "import atexit, sys; from offprints.gammascale._cli.app import main; "
        f"atexit.register(lambda: print('torch' in sys.modules)); main({line.split()})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")


@pytest.mark.parametrize("page", ["README.md", "MANUAL.md"])
def test_the_examples_print_what_they_show(page):
    examples = readme_examples(PACKAGE / page)
    assert examples
    for code, shown in examples:
        assert_prints(code, shown)


def test_runs_take_the_dtype_that_was_asked_for_and_no_tf32(monkeypatch):
    convolutions, seen, train_stack = torch.backends.cudnn.conv, set(), runner.train_stack

    def watched(problem, points, deadline):
        seen.add((problem.dtype, convolutions.fp32_precision))
        return train_stack(problem, points, deadline)

    monkeypatch.setattr(runner, "train_stack", watched)
    result(f"sweep blobs.npz {SMALL} --dtype float64")
    assert seen == {(torch.float64, "ieee")} and convolutions.fp32_precision == "tf32"


def test_float64_never_goes_to_an_apple_gpu():
    apple, card = torch.device("mps"), torch.device("cuda")
    assert device_for(torch.float64, apple).type == "cpu"
    assert [device_for(torch.float32, apple), device_for(torch.float64, card)] == [apple, card]
