"""`train`, `explain` and `demo` on a small TU folder, and the README's examples."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch_geometric.io import read_tu_data

from offprints.xgnncert import Certificate
from offprints.xgnncert._cli import demo, explain_command, report
from offprints.xgnncert._cli.app import main
from offprints.xgnncert._cli.device import repeatable_device
from offprints.xgnncert._cli.inputs import read_dataset
from offprints.xgnncert._cli.load import Encoding, TrainedModel
from offprints.xgnncert._method import training
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.files import failing_writes, snapshot
from testkit.fuzz import assert_reads_or_refuses

TRAIN = ("--epochs", 6, "--groups", 12, "--width", 8, "--batch-size", 8)
RINGS = [demo.ringed_tree(np.random.default_rng(number)) for number in range(30)]


def write_rings(folder):
    """Thirty graphs, labelled -1 and 1, with node labels 10 to 14 and two node attributes."""
    generator, nodes = np.random.default_rng(0), demo.NODES
    kinds = (
        "A",
        "graph_indicator",
        "graph_labels",
        "node_labels",
        "node_attributes",
        "edge_attributes",
    )
    files = {kind: [] for kind in kinds}
    for number, (graph, ring) in enumerate(RINGS):
        for u, v in graph.edge_index.T.tolist():
            files["A"].append(f"{u + number * nodes + 1}, {v + number * nodes + 1}")
            files["edge_attributes"].append(int((min(u, v), max(u, v)) in ring))
        files["graph_indicator"] += [number + 1] * nodes
        files["graph_labels"].append(2 * graph.y.item() - 1)
        files["node_labels"] += (10 + graph.x.argmax(dim=1)).tolist()
        files["node_attributes"] += [
            f"{a:.2f}, {b:.2f}" for a, b in generator.random((nodes, 2)) / 9
        ]
    folder.mkdir(parents=True)
    for kind, lines in files.items():
        (folder / f"Rings_{kind}.txt").write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_rings(folder / "data" / "raw")
    outcome = invoke(main, "train", folder / "data", "--out", folder / "model", *TRAIN)
    assert outcome.code == 0, outcome
    return folder


@pytest.fixture
def here(original, tmp_path, monkeypatch):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_FIGURES", 1)


def file(kind):
    return Path(f"data/raw/Rings_{kind}.txt")


def train(*flags, out="new"):
    return invoke(main, "train", "data", "--out", out, *TRAIN, *flags)


def explain(*flags, graphs="0-1"):
    return invoke(main, "explain", "data", "--model", "model", "--k", 6, "--graphs", graphs, *flags)


def data_of(outcome):
    assert outcome.code == 0, outcome
    return json.loads(outcome.out)["data"]


def test_the_reader_agrees_with_pygs(here):
    dataset = read_dataset(Path("data"))
    data, slices, _ = read_tu_data("data/raw", "Rings")
    graphs = [Encoding.of(dataset).graph(dataset, number) for number in range(30)]
    assert torch.cat([graph.x for graph in graphs]).equal(data.x.roll(-2, dims=1))
    assert torch.cat([graph.edge_index for graph in graphs], dim=1).equal(data.edge_index)
    assert torch.cat([graph.y for graph in graphs]).equal(data.y)
    assert [graph.num_edges for graph in graphs] == slices["edge_index"].diff().tolist()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(", ", "\t").encode("utf-16"),
        lambda text: text.replace(", ", ";").replace(".", ",").encode(),
        lambda text: text.replace(", ", " ").replace("\n", " \n\n").encode(),
        lambda text: ('"' + text.replace(", ", '","').replace("\n", '",\n"')[:-1]).encode(),
        lambda text: f"# Exported in 2025\nfirst, second\n{text}".encode(),
    ],
    ids=["Windows", "UTF-16 with tabs", "decimal commas", "blank lines", "quoted", "titles"],
)
def test_files_as_people_save_them(save, here):
    clean = read_dataset(Path("data")).key
    for path in Path("data/raw").iterdir():
        path.write_bytes(save(path.read_text()))
    assert read_dataset(Path("data/raw")).key == clean


@pytest.mark.parametrize(
    ("kind", "line", "words"),
    [
        ("A", "n/a, 2", ["Rings_A.txt, line 1", "a number in every cell"]),
        ("A", ", 2", ["Rings_A.txt, line 1", "a number in every cell"]),
        ("A", "0, 1", ["line 1", "nodes 1 to 540"]),
        ("A", "1, 19", ["line 1", "two graphs"]),
        ("A", "1, 2.5", ["line 1", "whole numbers"]),
        ("A", "1, 2, 3", ["line 2", "line 1 has 3"]),
        ("graph_indicator", "0", ["line 1", "from 1"]),
        ("graph_indicator", "32", ["line 1", "without gaps"]),
        ("graph_labels", "", ["29 lines", "30 graphs"]),
        ("graph_labels", "0.5", ["line 1", "one whole number"]),
        ("node_labels", "99", ["graph 0", "label 99", "never seen"]),
        ("node_attributes", "nan, 1", ["line 1", "finite"]),
        ("edge_attributes", "2", ["line 1", "0 or 1"]),
    ],
)
def test_a_bad_line_is_named(kind, line, words, here):
    file(kind).write_text(f"{line}\n{file(kind).read_text().partition(chr(10))[2]}")
    explain("--truth", "--out", "results").assert_refused(file(kind).name, *words)
    assert not Path("results").exists()


def test_odd_edges_are_read_with_a_warning(here):
    expected, lines = data_of(explain("--json")), file("A").read_text().splitlines()
    file("A").write_text("\n".join([*lines[1:], lines[1], "3, 3"]))
    outcome = explain("--json")
    assert data_of(outcome) == expected
    assert all(word in outcome.err for word in ("self-loops", "repeated", "one-way"))


def test_train_tests_on_graphs_that_it_held_out(here):
    stored = data_of(train("--json", out="model"))["training"]
    dataset, trained = read_dataset(Path("data")), TrainedModel.load(Path("model"), max_nodes=18)
    graphs = [trained.encoding.graph(dataset, number) for number in stored["held_out"]]
    right = [(trained.classifier(g.x, g.edge_index).argmax() == g.y).item() for g in graphs]
    assert stored["graphs"] + len(graphs) == 30 and len(graphs) in (5, 6)
    assert stored["test"]["accuracy"] == np.mean(right) > stored["test"]["commonest_class"]
    saved = {path.name for path in Path("model").iterdir()}
    assert saved == {".offprints.json", "model.json", "model.safetensors", "train.png"}
    assert len(list(Path("data").rglob("*"))) == 7
    assert "edges withheld" in train(out="model").out


def test_an_interrupted_training_ends_with_the_same_weights(here, monkeypatch):
    train_epoch, epochs = training.TrainingSet.train_epoch, []

    def interrupted(*arguments):
        epochs.append(arguments)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    monkeypatch.setattr(training.TrainingSet, "train_epoch", interrupted)
    assert train().code == 130
    train("--seed", 1).assert_refused("--overwrite")
    assert "after epoch 2" in train().err and len(epochs) == 7
    assert (
        Path("new/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()
    )


def test_train_replaces_a_model_only_when_asked(here):
    flags = ("--layer", "gin", "--held-out", 0, "--hash", "sha1", "--json")
    for kind in ("node_labels", "node_attributes"):
        file(kind).unlink()
    train(*flags, out="model").assert_refused("--overwrite")
    before = snapshot("model")
    del before[Path("model/.offprints.json")]  # It records the checkpoint of a failed run.
    assert train(*flags, "--overwrite", "--learning-rate", 1e30, out="model").code == 2
    with failing_writes("model.json"):
        assert train(*flags, "--overwrite", out="model").code == 2
    assert before.items() <= snapshot("model").items()
    stored = data_of(train(*flags, "--overwrite", out="model"))
    assert stored["training"]["test"] is None and stored["partition"]["hash"] == "sha1"
    assert explain().code == 0


def test_graphs_without_edges_train_and_have_empty_explanations(here):
    file("A").write_text("")
    assert train("--overwrite", out="model").code == 0
    assert data_of(explain("--json"))["graphs"][0]["certificate"]["edges"] == []
    outcome = explain("--explainer", "pgexplainer")
    warning, error = outcome.err.splitlines()
    assert outcome.code == 2 and "no edges" in warning and "no PGExplainer" in error


def test_the_saved_pgexplainer_is_the_fitted_one(here):
    trained = TrainedModel.load(Path("model"), max_nodes=18)
    stored = load_file("model/model.safetensors")
    assert trained.pgexplainer.mlp[0].weight.equal(stored["pgexplainer.mlp.0.weight"])
    expected = data_of(explain("--explainer", "pgexplainer", "--json"))["graphs"]
    file("A").write_text("".join(file("A").read_text().splitlines(keepends=True)[:72]))
    assert data_of(explain("--explainer", "pgexplainer", "--json"))["graphs"] == expected


def test_what_cannot_be_trained_on_is_refused(here):
    train(out="data/raw/model").assert_refused("inside the input's folder")
    train(out="model/model.json").assert_refused("is a file")
    train("--hybrids", 13).assert_refused("--hybrids", "12")
    train("--max-nodes", 17).assert_refused("graph 0", "18 nodes", "--max-nodes")
    invoke(main, "train", "model", "--out", "new").assert_refused("NAME_A.txt")
    file("graph_labels").write_text("1\n" * 30)
    train().assert_refused("only the label 1")
    file("graph_labels").unlink()
    train().assert_refused("Rings_graph_labels.txt is missing")
    assert not Path("new").exists()
    assert data_of(explain("--json"))["graphs"][0]["true_label"] is None


@pytest.mark.parametrize("base", ["gradient", "gnnexplainer", "pgexplainer"])
def test_explain_saves_certificates_that_verify(base, here):
    flags = ("--explainer", base, "--out", "results", "--attacker", "keeps-explanation", "--truth")
    (row,) = data_of(explain(*flags, "--json", graphs="3"))["graphs"]
    certificate, (_, ring) = Certificate.load("results/graph-3.json"), RINGS[3]
    assert list(certificate.radii) == row["certificate"]["radii"]
    assert certificate.attacker == "keeps-explanation"
    assert row["voted_label"] == 2 * certificate.label - 1
    assert row["precision"] == len(ring & set(certificate.edges)) / 6
    assert Path("results/graph-3.png").read_bytes().startswith(b"\x89PNG")


def test_explain_reuses_finished_graphs_and_mixes_no_runs(here, monkeypatch):
    row, done = explain_command.ExplainJob._row, []
    monkeypatch.setattr(explain_command.ExplainJob, "_row", lambda *a: done.append(a[1]) or row(*a))
    monkeypatch.setattr(report, "_FIGURES", 0)
    explain("--out", "results")
    assert explain("--out", "results", graphs="2,0-1").out == explain(graphs="2 0 1 2").out
    assert done == [0, 1, 2, 2, 0, 1]
    explain("--out", "results", "--bound", "paper").assert_refused("--overwrite")
    assert explain("--out", "results", "--bound", "paper", "--overwrite").code == 0
    assert len(list(Path("results").glob("graph-*.json"))) == 2


@pytest.mark.parametrize("changed", [(), ("--bound", "paper")])
def test_old_certificates_stay_until_the_new_ones_are_all_saved(changed, here, monkeypatch):
    monkeypatch.setattr(report, "_FIGURES", 0)
    explain("--out", "results", graphs="0-2")
    before, flags = snapshot("results"), (*changed, "--overwrite", "--json")
    expected = data_of(explain(*flags, "--out", "fresh"))
    with failing_writes("graph-1.json"):
        explain(*flags, "--out", "results").assert_refused("No space")
    with failing_writes("explain.json"):
        explain(*flags, "--out", "results").assert_refused("No space")
    assert before.items() <= snapshot("results").items()

    monkeypatch.setattr(
        explain_command.ExplainJob, "_row", lambda *_: pytest.fail("It was redone.")
    )
    assert data_of(explain(*flags, "--out", "results")) == expected
    assert data_of(explain(*changed, "--json", "--out", "results")) == expected
    first, second = ({p.relative_to(out) for p in snapshot(out)} for out in ("results", "fresh"))
    assert first == second


def test_an_attack_that_breaks_a_certificate_is_exit_code_1(here, monkeypatch):
    search = explain_command.search_attack
    monkeypatch.setattr(explain_command, "search_attack", lambda *a, **k: search(*a, **k, tries=4))
    outcome = explain("--attack", 2)
    assert outcome.code == 0 and "None of 16 attacks" in outcome.out
    monkeypatch.setattr(Certificate, "radii", (9,) * 6)
    outcome = explain("--attack", 1)
    assert outcome.code == 1 and "BROKE the certificate of graph 0, 1" in outcome.out


def test_what_cannot_be_explained_is_refused(here):
    for graphs in ("30", "5-2", "first", "1.5"):
        explain(graphs=graphs).assert_refused("--graphs", "0 to 29")
    explain("--max-nodes", 5).assert_refused("18 nodes")
    file("edge_attributes").unlink()
    explain("--truth").assert_refused("edge_attributes", "--truth")
    file("node_attributes").unlink()
    explain().assert_refused("0 attributes", "trained with 2")
    torch.save({}, "model/model.safetensors")
    explain().assert_refused("damaged")
    Path("model/model.json").unlink()
    explain().assert_refused("no model.json")


def test_without_the_extra_there_is_advice_and_no_figure(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "networkx", None)
    outcome = explain("--out", "results")
    assert outcome.code == 0 and "xgnncert[plot]" in outcome.err
    with pytest.raises(ValueError, match=r"xgnncert\[plot\]"):
        Certificate.load("results/graph-0.json").draw("figure.png")


def test_a_small_demo(tmp_path, monkeypatch):
    for name, value in {"TRAIN": 40, "TEST": 4, "ATTACKED": 1, "TRIES": 6}.items():
        monkeypatch.setattr(demo, name, value)
    outcome = invoke(main, "demo", "--out", tmp_path)
    result = json.loads((tmp_path / "demo.json").read_text())["data"]
    assert result["conclusion"] in outcome.out and (result["violations"], result["tried"]) == (
        0,
        12,
    )
    assert result["voting"]["kept"] >= result["voting"]["certified"]
    assert invoke(main, "verify", tmp_path / "certificate.json").code == 0


def test_the_readmes_examples(tmp_path, monkeypatch):
    voting, motifs = readme_examples(Path(__file__).parents[1] / "README.md")
    monkeypatch.chdir(tmp_path)
    assert_prints(*voting)
    assert_prints(*motifs)


def test_a_damaged_model_is_read_or_refused(here):
    assert_reads_or_refuses(
        lambda: TrainedModel.load(Path("model"), max_nodes=18), "model/model.json"
    )


@pytest.mark.parametrize("explainer", ["gradient", "pgexplainer"])
def test_certificates_from_any_device_and_dtype_verify(explainer, device, here):
    place = "--device", device, "--dtype", "float64"
    train = "train", "data", "--out", "wide", *TRAIN
    assert invoke(main, *train, *place).code == 0
    assert {x.dtype for x in load_file("wide/model.safetensors").values()} == {torch.float64}
    invoke(main, *train).assert_refused("other data or options")

    explain = "explain", "data", "--model", "wide", "-k", 2, "--graphs", 0, "--out", "out"
    outcome = invoke(main, *explain, "--explainer", explainer, *place)
    assert outcome.code == 0, outcome
    assert json.loads(invoke(main, "verify", "out/graph-0.json", "--json").out)["data"]["holds"]
    invoke(main, *explain, "--explainer", explainer).assert_refused("another model")
    invoke(main, *explain, "--dtype", "bfloat16").assert_refused("--dtype")


def test_a_gpu_sums_in_a_fixed_order_or_is_not_used(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    chooser = "offprints.xgnncert._cli.device.choose_device"
    monkeypatch.setattr(chooser, lambda name, **_: torch.device(name or "mps"))
    with repeatable_device("cuda", "float32"):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
    with repeatable_device(None, "float32") as default:
        assert default.type == "cpu"
    with pytest.raises(ValueError, match="no fixed order"), repeatable_device("mps", "float32"):
        pass
