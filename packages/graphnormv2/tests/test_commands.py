"""The commands, the files that they read, and the examples in the docs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.io import read_tu_data
from torch_geometric.nn import GCN

from offprints.graphnormv2 import probe
from offprints.graphnormv2._cli import demo
from offprints.graphnormv2._cli.app import main
from offprints.graphnormv2._cli.commands import as_data
from offprints.graphnormv2._cli.inputs import read_folder, read_tables
from testkit.commands import assert_prints, invoke, readme_examples

PACKAGE = Path(__file__).parents[1]
EDGES = "source,target,weight\nann,bo,1.5\nbo,cy,2\ncy,ann,0.25\ncy,di,1\ndi,ed,1\ned,flo,3\n"
NODES = """node,age,height,label,split
ann,31,1.5,red,train
bo,25,1.75,red,val
cy,40,1.6,red,test
di,52,1.8,blue,train
ed,19,1.7,blue,val
flo,33,1.9,blue,test
"""
MODEL = """
from torch_geometric.nn import GCN
from offprints.graphnormv2 import swap_norms

def build(features):
    return GCN(features, 4, 3)

def normed(features):
    return swap_norms(build(features), k=2)

def wide():
    return GCN(9, 4, 2)
"""
TABLES = "edges.csv", "--features", "nodes.csv"
QUICK = "--epochs", 2, "--width", 4, "--depths", 1, 2, "--norms", "none,graphnormv2+residual"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, zoo):
    monkeypatch.chdir(tmp_path)
    for name, text in {"edges.csv": EDGES, "nodes.csv": NODES, "net.py": MODEL}.items():
        Path(name).write_text(text)
    sizes = [3, 4, 5, 1, 6, 4]
    edges = zoo.union(*map(zoo.tree, sizes)).edge_index.T + 1
    parts = {
        "A": [f"{u}, {v}" for u, v in edges.tolist()],
        "graph_indicator": [graph for graph, size in enumerate(sizes, 1) for _ in range(size)],
        "graph_labels": [1, -1] * 3,
        "node_labels": [node % 3 for node in range(23)],
        "node_attributes": [f"{node / 4}, -1e-2" for node in range(23)],
    }
    Path("toy/raw").mkdir(parents=True)
    for kind, lines in parts.items():
        Path(f"toy/raw/TOY_{kind}.txt").write_text("".join(f"{line}\n" for line in lines))


def result(*arguments):
    outcome = invoke(main, *arguments, "--json")
    assert outcome.code == 0, outcome
    return json.loads(outcome.out)["data"]


def tables(*ignore):
    return as_data(read_tables(Path("edges.csv"), Path("nodes.csv"), ignore))


def weighted(data):
    return dict(zip(map(tuple, data.edge_index.T.tolist()), data.edge_weight.tolist(), strict=True))


def test_a_tu_folder_reads_as_in_pyg():
    ours, (theirs, _, _) = as_data(read_folder(Path("toy"))), read_tu_data("toy/raw", "TOY")
    assert torch.equal(ours.x, theirs.x[:, [2, 3, 4, 0, 1]]) and torch.equal(ours.y, theirs.y)
    first = ours.batch.bincount().cumsum(0) - ours.batch.bincount()
    local = ours.edge_index - first[ours.batch[ours.edge_index]]
    assert sorted(local.T.tolist()) == sorted(theirs.edge_index.T.tolist())


def test_tables_give_an_undirected_graph_with_features_labels_and_a_split(caplog):
    Path("nodes.csv").write_text(f"{NODES}gus,60,1.4,,\n")
    data = tables()
    assert "line 8: 'gus' is kept as a node without edges" in caplog.text
    once = {(0, 1): 1.5, (1, 2): 2, (2, 0): 0.25, (2, 3): 1, (3, 4): 1, (4, 5): 3}
    assert weighted(data) == once | {(v, u): weight for (u, v), weight in once.items()}
    assert data.x[1].tolist() == [25, 1.75] and data.y.tolist() == [1, 1, 1, 0, 0, 0, -1]
    assert data.val_mask.nonzero().flatten().tolist() == [1, 4]
    assert tables("Age", "split").x.shape == (7, 1) and "val_mask" not in tables("split")


def test_tables_as_a_spreadsheet_saves_them(caplog):
    expected = tables()
    for name, text in {"edges.csv": EDGES + "bo,ann,1.5\n", "nodes.csv": NODES}.items():
        header, rows = text.replace(",", ";").replace(".", ",").split("\n", 1)
        saved = f"Our club\n\n{header.title()}\n{rows}\n;;\n"
        Path(name).write_text(saved, "utf-16", newline="\r\n")
    data = tables()
    assert weighted(data) == weighted(expected)
    assert torch.equal(data.x, expected.x) and torch.equal(data.y, expected.y)
    assert "line 5: this edge runs one way" in caplog.text


def test_a_row_of_totals_is_no_node():
    expected = tables()
    Path("nodes.csv").write_text(f"{NODES}Total,200,10.25,,\n")
    Path("edges.csv").write_text(f"{EDGES}Total,,8.75\n")
    data = tables()
    assert torch.equal(data.x, expected.x) and weighted(data) == weighted(expected)


def test_spellings_of_a_name_are_one_node_and_repeats_one_edge(caplog):
    rows = "3,é\ne\u0301,3.0\n 3,3\n10,3\n3,10\n10,3\n"
    Path("edges.csv").write_text(f"source,target\n{rows}", "utf-8")
    graph = read_tables(Path("edges.csv"), None, ())
    assert graph.nodes == 3 and not caplog.text  # The self-loop is no one-way edge.
    assert sorted(graph.edges.T.tolist()) == [[0, 1], [1, 0], [1, 1], [1, 2], [2, 1]]


def test_names_that_differ_only_in_case_need_a_table_of_nodes():
    Path("edges.csv").write_text(EDGES.replace("cy,ann", "cy,Ann"))
    invoke(main, "probe", "edges.csv").assert_refused("'Ann'", "'ann'", "only in case")
    invoke(main, "probe", *TABLES).assert_refused("line 4", "'Ann' is not in nodes.csv")
    Path("nodes.csv").write_text(f"{NODES}Ann,60,1.4,,\n")
    assert result("probe", *TABLES)["nodes"] == 7


def test_another_encoding_is_refused():
    Path("edges.csv").write_text(EDGES.replace("flo", "Łucja"), "cp1250")
    invoke(main, "probe", "edges.csv").assert_refused("line 7", "Save it as UTF-8")


def test_a_probe_shows_what_a_norm_prevents():
    flags = "probe", "toy", "--depth", 100, "--width", 4, "--activation", "none"
    for norm in ("none", "batch"):  # Statistics over all graphs keep no single one from collapsing.
        assert result(*flags, "--norm", norm)["layers"][-1]["share"] < 1e-6
    for norm in ("graph", "graphnormv2", "orthonormal+residual"):
        assert result(*flags, "--norm", norm)["layers"][-1]["share"] > 0.05
    outcome = invoke(main, *flags, "--out", "out")
    firsts = [line.split()[0] for line in outcome.out.splitlines() if line.strip()]
    assert firsts[3:-1] == ["1", "2", "4", "8", "16", "32", "64", "100"]
    assert sorted(path.name for path in Path("out").iterdir()) == [
        ".offprints.json",
        "probe.json",
        "probe.png",
    ]


def test_a_probe_of_edges_alone_says_what_the_features_are():
    outcome = invoke(main, "probe", "edges.csv", "--layer", "gat", "--depth", 2)
    assert outcome.code == 0 and "log-degree" in outcome.err and "6 nodes" in outcome.out


def test_a_probe_of_the_users_model_is_the_one_from_python():
    data = tables()
    torch.manual_seed(3)
    expected = probe(GCN(2, 4, 3), Data(data.x, data.edge_index, edge_weight=data.edge_weight))
    found = result("probe", *TABLES, "--model", "net.py:build", "--seed", 3)["layers"]
    assert [layer["mu"] for layer in found] == pytest.approx(
        [layer.mu for layer in expected.measures]
    )
    found = result("probe", "toy", "--model", "net.py:normed", "--layers", "norms.0", "norms.1")
    assert [layer["name"] for layer in found["layers"]] == ["norms.0", "norms.1"]
    assert not Path("__pycache__").exists()


@pytest.mark.parametrize("data", [("toy",), TABLES])
def test_compare_resumes_and_writes_only_to_out(data):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    outcome = invoke(main, "compare", *data, *QUICK, "--seeds", 2, "--out", "out")
    assert outcome.code == 0
    assert ("tie for the highest" if data[0] == "toy" else "noise of the seeds") in outcome.out
    stored = json.loads(Path("out/compare.json").read_text())
    assert (stored["format"], stored["version"]) == ("graphnormv2/compare", 1)
    cached = Path("out/cache/cache.jsonl").read_text()
    assert len(stored["data"]["runs"]) == cached.count("\n") == 8
    assert result("compare", *data, *QUICK, "--seeds", 2, "--out", "out") == stored["data"]
    assert Path("out/cache/cache.jsonl").read_text() == cached
    assert len(result("compare", *data, *QUICK, "--seeds", 3, "--out", "out")["runs"]) == 12
    invoke(main, "compare", *data, *QUICK, "--dropout", 0, "--out", "out").assert_refused(
        "--overwrite"
    )
    outside = (path for path in Path().rglob("*") if path.is_file() and "out" not in path.parts)
    assert {path: path.read_bytes() for path in outside} == before


def test_the_demo_concludes_from_its_run(monkeypatch):
    monkeypatch.setattr(demo, "DRAWS", 1)
    outcome = invoke(main, "demo", "--out", "out")
    assert "dominant eigenvector with 'none'." in outcome.out
    assert "full rank of 8 with 'residual', 'graphnormv2+residual'." in outcome.out
    curves = json.loads(Path("out/demo.json").read_text())["data"]["curves"]
    assert len(curves["none"]) == 256 and Path("out/demo.png").exists()
    assert curves["batch"][40] == pytest.approx(curves["graphnormv2"][40])


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("edges.csv", "source", "from", "no column 'source'"),
        ("edges.csv", "cy,di", "cy,dee", "line 5: the node 'dee' is not in nodes.csv"),
        ("edges.csv", "cy,di", "cy,", "line 5: target is empty"),
        ("edges.csv", "cy,di,1", "bo,ann,1", "line 5: this edge weighs 1, but 1.5"),
        ("edges.csv", "0.25", "-2", "line 4: the weight is -2"),
        ("edges.csv", "0.25", "", "line 4: weight is empty"),
        ("nodes.csv", "flo", "bo", "line 7: the node 'bo' is there twice"),
        ("nodes.csv", "52", "old", "--ignore age"),
        ("nodes.csv", "52", "inf", "line 5: age is empty or not finite"),
        ("nodes.csv", "52", "1e300", "too large"),
        ("nodes.csv", "red,val", "red,dev", "line 3: split is 'dev'"),
        ("nodes.csv", "label", "5", "--ignore 5"),
        (
            "toy/raw/TOY_A.txt",
            "1, 2\n",
            "1, 99\n",
            "line 1: found 1, 99. The graph indicator has the nodes 1 to 23",
        ),
        (
            "toy/raw/TOY_A.txt",
            "1, 2\n",
            "1, 9\n",
            "line 1: found 1, 9. These nodes are in two graphs",
        ),
        ("toy/raw/TOY_A.txt", "1, 2\n", "1, 2.5\n", "2 whole numbers"),
        (
            "toy/raw/TOY_graph_indicator.txt",
            "4\n",
            "3\n",
            "line 14: found 5. A graph before that one has no node",
        ),
        ("toy/raw/TOY_graph_labels.txt", "-1\n", "", "found 5 lines of numbers for 6 graphs"),
        ("toy/raw/TOY_node_attributes.txt", "0.5,", "nan,", "line 3"),
    ],
)
def test_a_bad_file_gets_one_line(file, old, new, words):
    Path(file).write_text(Path(file).read_text().replace(old, new, 1))
    invoke(main, "compare", *(["toy"] if "toy" in file else TABLES)).assert_refused(words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("probe nowhere", "no such file or folder"),
        ("probe cora", "pickles"),
        ("probe mine", "found no NAME_A.txt"),
        ("probe toy --features nodes.csv", "toy is a folder"),
        ("probe edges.csv --features nodes.csv --ignore size", "no such column"),
        ("probe toy --norm layer", "no norm 'layer'"),
        ("probe toy --layers convs.0", "--layers has no effect without --model"),
        ("probe toy --model net.py:build --depth 3", "--depth has no effect with --model"),
        ("probe toy --model net.py:build --kind anchored", "has none"),
        ("probe toy --model net.py", "FILE.py:NAME"),
        ("probe toy --model net.py:absent", "has no function 'absent'"),
        ("probe toy --model net.py:wide", "5 features"),
        ("probe toy --out toy/results", "inside the input's folder"),
        ("probe toy --out edges.csv", "is a file"),
        ("probe toy --out mine", "probe.json is no result of this command"),
        ("demo --out mine", "demo.png is no result of this command"),
        ("compare edges.csv", "no labels"),
        ("probe toy --width 16000 --depth 9000", "--ignore-size"),
        ("probe toy --width 1000000", "--width"),
        ("compare toy --epochs 10000000000", "--epochs"),
        ("compare toy --depths 2 10000000000", "--depths"),
        ("compare toy --norms batch --alpha 0.5", "--alpha has no effect"),
        ("compare toy --norms batch -k 2", "--k has no effect"),
        ("compare toy --dropout 1", "`dropout` is 1"),
        ("compare toy --device abacus", "'abacus' cannot be used"),
    ],
)
def test_bad_options_get_one_line(arguments, words):
    for file in ("cora/raw/ind.cora.graph", "mine/probe.json", "mine/demo.png"):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text("the user's")
    invoke(main, *arguments.split()).assert_refused(words)


def test_help_does_not_import_torch():
    code = (
        "import atexit, sys; from offprints.graphnormv2._cli.app import main; "
        "atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules))); "
        "main(['compare', '--help'])"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "--depths" in out and out.endswith("set()\n")


@pytest.mark.parametrize("page", ["README.md", "MANUAL.md"])
def test_the_examples_print_what_they_show(page):
    examples = readme_examples(PACKAGE / page)
    assert examples
    for code, shown in examples:
        assert_prints(code, shown)


@pytest.mark.parametrize("layer", ["gcn", "gin", "gat"])
def test_each_kind_of_layer_is_measured_against_what_it_collapses_to(layer):
    flags = "--layer", layer, "--depth", 150, "--activation", "none", "--width", 2, "--json"
    Path("edges.csv").write_text("source,target\nann,bo\nbo,cy\ncy,ann\ncy,di\ncy,ed\ncy,flo\n")
    outcome = invoke(main, "probe", *TABLES, *flags)
    assert json.loads(outcome.out)["data"]["layers"][-1]["share"] < 1e-9


def test_a_model_gets_the_files_order_of_features_and_may_print():
    Path("nodes.csv").write_text(NODES.replace("age,height", "f2,f10"))
    loud = "def loud(n):\n (m := build(n)).convs[0].register_forward_pre_hook(say)\n return m"
    say = "\ndef say(_, inputs):\n    print(inputs[0][0].tolist())\n"
    Path("net.py").write_text(MODEL + say + loud)
    outcome = invoke(main, "probe", *TABLES, "--model", "net.py:loud", "--json")
    assert json.loads(outcome.out) and "[31.0, 1.5]" in outcome.err


def test_measurements_are_refused_as_labels():
    Path("nodes.csv").write_text(NODES.replace("red", "0.25"))
    invoke(main, "compare", *TABLES, *QUICK).assert_refused("line 2", "Give a class")
