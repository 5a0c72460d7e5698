"""No pass without evidence, no lost file, and no absurd size."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from offprints.xgnncert import VotingClassifier, search_attack, train_on_hybrids
from offprints.xgnncert._cli import explain_command, report
from offprints.xgnncert._cli.app import app, main
from testkit.commands import invoke
from testkit.gates import gate_contract

TRAIN = "--epochs", 6, "--groups", 12, "--width", 8
EXPLAIN = "data", "--model", "model", "--k", 2, "--graphs", 0


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Twelve paths of six nodes, whose label is that of their nodes, and a model of them."""
    folder = tmp_path_factory.mktemp("original")
    edges = [(node, node + 1) for node in range(1, 72) if node % 6]
    files = {
        "A": [f"{u}, {v}\n{v}, {u}" for u, v in edges],
        "graph_indicator": [node // 6 + 1 for node in range(72)],
        "graph_labels": [0, 1] * 6,
        "node_labels": [node // 6 % 2 * 2 + node % 2 for node in range(72)],
    }
    (folder / "data").mkdir()
    for kind, lines in files.items():
        (folder / f"data/P_{kind}.txt").write_text("".join(f"{line}\n" for line in lines))
    assert invoke(main, "train", folder / "data", "--out", folder / "model", *TRAIN).code == 0
    return folder


@pytest.fixture(autouse=True)
def _files(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(report, "_FIGURES", 0)
    monkeypatch.setattr(explain_command, "search_attack", partial(search_attack, tries=4))


def prepare_model(case):
    """One hybrid alone certifies no flip, and a head of zeros gives a constant."""
    if case == "tiny":
        flags = "--groups", 1, "--epochs", 1, "--overwrite"
        assert invoke(main, "train", "data", "--out", "model", *flags).code == 0
    if case == "constant":
        weights = load_file("model/model.safetensors")
        zeros = torch.zeros_like(weights["model.head.weight"])
        save_file(weights | {"model.head.weight": zeros}, "constant.safetensors")
        Path("constant.safetensors").replace("model/model.safetensors")


def damage(path, case):
    if case in ("empty", "unreadable"):
        path.write_bytes(b"" if case == "empty" else path.read_bytes()[:40] + b"?, ?")


def explain_case(case, _):
    prepare_model(case)
    damage(Path("data/P_graph_indicator.txt"), case)
    return *EXPLAIN, "--attack", 1


def verify_case(case, _):
    prepare_model(case)
    assert invoke(main, "explain", *EXPLAIN, "--out", "out").code == 0
    damage(Path("out/graph-0.json"), case)
    return ("out/graph-0.json",)


test_contract = gate_contract(app, main, {"explain": explain_case, "verify": verify_case})


@pytest.mark.parametrize(
    ("case", "words"), [("tiny", "promises nothing"), ("constant", "all their pairs one score")]
)
def test_a_certificate_that_nothing_could_break_is_undecided(case, words):
    prepare_model(case)
    attacked = invoke(main, "explain", *EXPLAIN, "--attack", 1, "--out", "out")
    for outcome in (attacked, invoke(main, "verify", "out/graph-0.json")):
        assert outcome.code == 3 and "Undecided" in outcome.out and words in outcome.out


def test_an_attack_on_one_node_is_undecided(make_explainer, make_graph):
    graph = make_graph(nodes=1, edges=0)
    attack = search_attack(make_explainer(), graph.x, graph.edge_index, flips=1)
    assert attack.violation is None and "no pair" in attack.undecided
    with pytest.raises(TypeError, match="undecided"):
        bool(attack)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (("train", "data"), "model.safetensors"),
        (("train", "data"), "checkpoint.safetensors"),
        (("explain", *EXPLAIN), "graph-7.png"),
        (("demo",), "certificate.json"),
    ],
)
def test_no_foreign_file_is_replaced(command, name):
    Path(name).write_text("the user's")
    invoke(main, *command, "--out", ".", "--overwrite").assert_refused(name, "is no result")
    assert Path(name).read_text() == "the user's"


def test_absurd_sizes_are_refused(make_model):
    outcome = invoke(main, "train", "data", "--out", "new", "--width", 10_000, "--depth", 100)
    outcome.assert_refused("square of --width")
    for call in (
        lambda: VotingClassifier(make_model(), groups=10**6),
        lambda: train_on_hybrids(VotingClassifier(make_model()), [], epochs=10**10),
    ):
        with pytest.raises(ValueError, match="the limit is"):
            call()
