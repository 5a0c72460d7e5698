"""Files that the first release wrote open through today's loaders and commands.

Never write the files in `stored/` again. All are as written, but for an absolute path in
`mixcpt/manifest.json`, which was shortened. poset.toml, scores.csv, rows.jsonl and G/ are inputs.
"""

import contextlib
import functools
import importlib
import json
import math
import pkgutil
import shutil
import sqlite3
from importlib.metadata import entry_points
from pathlib import Path

import pyarrow
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GCN

from offprints import (
    adam_mini,
    adaptive_redteam,
    bsa_audit,
    docmia,
    gammascale,
    graphnormv2,
    gsbak,
    mcci,
    poset_knorm,
    rm_contrast,
    sahara,
    ted_thesaurus,
    xgnncert,
)
from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import Format
from offprints.shared.io.tensors import TensorFormat, read_tensors
from testkit.commands import invoke

STORED = Path(__file__).with_name("stored")
RESULTS = json.loads(Path(__file__).with_name("result_values.json").read_text())


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of one package's stored files."""
    return lambda package: monkeypatch.chdir(shutil.copytree(STORED / package, tmp_path / "copy"))


@functools.cache
def formats_of(package):
    """The formats that a package's modules define today, by name."""
    top = importlib.import_module(f"offprints.{package.replace('-', '_')}")
    names = [module.name for module in pkgutil.walk_packages(top.__path__, f"{top.__name__}.")]
    return {
        value.name: value
        for name in names
        if not name.endswith("__main__")
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, Format | TensorFormat)
    }


def read(name, file):
    package = name.split("/")[0]
    known = {} if package == "offprints" else formats_of(package)
    return known.get(name, Format(name, 1)).read(Path(file))


def command(line):
    name, *arguments = line.split()
    return invoke(entry_points(group="console_scripts")[name].load(), *arguments)


def data_of(line):
    outcome = command(f"{line} --json")
    assert outcome.code in (0, 1, 3), outcome.err
    return json.loads(outcome.out)["data"]


def sums(tensors):
    return {
        name: float(tensor.double().abs().sum()) for name, tensor in sorted(tensors.items())[:3]
    }


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))


def assert_close(found, expected):
    """Compare nested values. A dictionary may have more keys than are expected."""
    found = found.tolist() if hasattr(found, "tolist") else found
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(found[key], value)
    elif isinstance(expected, list):
        assert isinstance(found, list | tuple)
        for item, value in zip(found, expected, strict=True):
            assert_close(item, value)
    elif isinstance(expected, float):
        assert math.isclose(found, expected, rel_tol=1e-4, abs_tol=1e-6)
    else:
        assert found == expected


def value_at(data, path):
    """The value at a path such as "counts/0/low". A last "#" gives the length."""
    for step in filter(None, path.split("/")):
        data = len(data) if step == "#" else data[int(step) if isinstance(data, list) else step]
    return data


@pytest.mark.parametrize("file", RESULTS)
def test_a_json_result_has_its_values(file):
    data, expected = read(RESULTS[file]["format"], STORED / file), RESULTS[file]["values"]
    assert_close({path: value_at(data, path) for path in expected}, expected)


def test_adam_mini_state(enter):
    enter("adam-mini")

    saved, model = torch.load("state.pt", weights_only=True), network()
    model.load_state_dict(saved["model"])
    optimizer = adam_mini.AdamMini(model, backend="torch")
    optimizer.load_state_dict(saved["optimizer"])
    model(torch.arange(8.0).view(2, 4) / 8).square().sum().backward()
    optimizer.step()
    found = (
        optimizer.state[model[0].weight]["step"],
        optimizer.param_groups[0]["lr"],
        model[2].weight.tolist(),
    )
    assert_close(
        found, [4, 0.01, [[0.08246469, 0.2381317, 0.3756438], [-0.3329068, -0.2422436, 0.2372086]]]
    )


def test_gammascale_state(enter):
    enter("gammascale")

    model = gammascale.GammaScaled(network(), gamma=2.0)
    model.load_state_dict(load_file("model.safetensors"))
    found = model(torch.ones(1, 4)).tolist()
    assert_close(found, [[0.202543, -0.01780108]])


def test_graphnormv2_state(enter):
    enter("graphnormv2")

    layer = graphnormv2.GraphNormV2(3, k=2)
    layer.load_state_dict(torch.load("layer.pt", weights_only=True))
    found = layer.tau.tolist()
    assert_close(found, [[0.0, 0.125, 0.25], [0.375, 0.5, 0.625], [0.75, 0.875, 1.0]])


def test_xgnncert_state(enter):
    enter("xgnncert")

    voter = xgnncert.VotingClassifier(
        GCN(2, 4, 1, 2), groups=10, seed=0
    )  # It was saved with seed 7.
    voter.load_state_dict(torch.load("voter.pt", weights_only=True))
    graph = Data(x=torch.ones(6, 2), edge_index=torch.tensor([[0, 1], [1, 0]]))
    found = [voter.hybrid(graph, number).num_edges for number in range(10)]
    assert_close(found, [2, 6, 4, 8, 10, 6, 10, 14, 4, 10])


def test_xgnncert_certificate(enter):
    enter("xgnncert")
    loaded = xgnncert.Certificate.load("explained/graph-0.json")
    found = (
        loaded.label,
        loaded.label_radius,
        loaded.edges,
        loaded.radii,
        command("xgnncert verify explained/graph-1.json").code,
    )
    assert_close(found, [0, 5, [[3, 4], [0, 1]], [0, 0], 0])


def test_xgnncert_model(enter):
    enter("xgnncert")
    found = data_of("xgnncert explain G --model model --k 2 --graphs 1")["graphs"][0]["certificate"]
    assert_close(
        found,
        {
            "label": 0,
            "class_votes": [10, 0],
            "label_radius": 5,
            "edges": [[3, 4], [2, 3]],
            "radii": [0, 0],
        },
    )


def test_xgnncert_run_and_cache(enter):
    """offprints/run and offprints/cache: the folder is recognised, and nothing is computed anew."""
    enter("xgnncert")
    line = "xgnncert explain G --model model --graphs 0-1 --out explained --k"
    found = (
        command(f"{line} 3").code,
        command(f"{line} 2").code,
        len(list(Path("explained/cache").iterdir())),
    )
    assert_close(found, [2, 0, 2])


def test_xgnncert_checkpoint(enter):
    enter("xgnncert")
    outcome = command(
        "xgnncert train G --out interrupted --epochs 40 --width 4 --depth 2 --groups 10"
    )
    found = outcome.code, "Resuming after epoch 1." in outcome.err
    assert_close(found, [0, True])


def test_bsa_audit_states(enter):
    enter("bsa-audit")
    audit, net, monitor = (
        bsa_audit.Audit.load("state.npz"),
        bsa_audit.Audit.load("network.npz"),
        bsa_audit.Monitor.load("monitor.npz"),
    )
    before = (
        audit.pairs,
        audit.rejected_at,
        audit.log_wealth,
        net.pairs,
        net.log_wealth,
        monitor.pairs,
        monitor.rejected,
    )
    found = before, audit.update([0.1, 0.2], [0.9, 0.8]).log_wealth
    assert_close(found, [[40, 19, 12.74147, 100, 0.3117001, 400, False], 14.06597])


def test_bsa_audit_state_command(enter):
    enter("bsa-audit")
    found = (
        command("bsa-audit test scores.csv --baseline old --audited new --state state.npz").code,
        bsa_audit.Audit.load("state.npz").pairs,
    )
    assert_close(found, [1, 40])


def test_bsa_audit_tolerance(enter):
    enter("bsa-audit")
    loaded = bsa_audit.Tolerance.load("tolerance.json")
    found = loaded.epsilon, loaded.bettor, loaded.pairs
    assert_close(found, [0.1246232, "mixture", 400])


def test_bsa_audit_live_pairs(enter):
    enter("bsa-audit")
    found = (
        command("bsa-audit test live-pairs.jsonl --baseline baseline --audited audited").code != 2
    )
    assert_close(found, True)


def test_poset_knorm_poset(enter):
    enter("poset-knorm")
    found = poset_knorm.Poset.load("poset.toml").elements
    assert_close(
        found,
        ["smokes", "north", "south", "Oslo", "Bergen", "Rome", "income>=1000", "income>=2500"],
    )


def test_rm_contrast_explain(enter):
    enter("rm-contrast")
    loaded = rm_contrast.Explanation.load("explain.json")
    found = (
        len(loaded.rewrites),
        dict(loaded.flip_rates["rejected"]),
        command("rm-contrast compare explain.json explain.json").code,
    )
    assert_close(
        found,
        [
            42,
            {
                "politeness": 0.0,
                "assertiveness": 0.0,
                "engagement": 0.0,
                "verbosity": 1.0,
                "relevance": 0.0,
                "coherence": 0.0,
                "formatting": 0.0,
            },
            0,
        ],
    )


def test_rm_contrast_bank(enter):
    enter("rm-contrast")
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    bank = rm_contrast.Bank("bank.jsonl")
    loaded = rm_contrast.explain(
        lambda _, texts: [len(text) for text in texts], rows, rewriter=bank
    )
    found = len(bank), len(loaded.invalid), dict(loaded.flip_rates["rejected"])
    assert_close(
        found,
        [
            84,
            0,
            {
                "politeness": 0.0,
                "assertiveness": 0.0,
                "engagement": 0.0,
                "verbosity": 1.0,
                "relevance": 0.0,
                "coherence": 0.0,
                "formatting": 0.0,
            },
        ],
    )


def test_sahara_scan(enter):
    enter("sahara")
    loaded = sahara.Scan.load("scan.json")
    found = (
        loaded.top(2),
        loaded.scores()[loaded.top(1)[0]],
        command("sahara compare scan.json scan.json --top 2").code,
    )
    assert_close(found, [[[0, 0], [0, 1]], 0.105213, 0])


def test_sahara_fingerprint(enter):
    enter("sahara")
    loaded = sahara.Fingerprint.load("fingerprint.json")
    found = loaded.heads, loaded.shape, loaded.mode, loaded.together.kl
    assert_close(found, [[[0, 0]], [2, 2], "uniform", 0.105213])


def test_gsbak_result(enter):
    enter("gsbak")

    loaded, weights = (
        gsbak.Result.load("result.safetensors"),
        torch.arange(192 * 4.0).sin().view(192, 4),
    )
    image = (torch.arange(192.0).cos() / 4 + 0.5).view(3, 8, 8)
    longer = gsbak.attack(
        lambda x: x.flatten(1) @ weights, image, budget=160, reduction=1, resume=loaded
    )
    found = (
        loaded.success,
        loaded.queries,
        loaded.norm,
        loaded.status,
        longer.queries,
        longer.norm <= loaded.norm,
    )
    assert_close(found, [True, 80, 0.01227798, "budget", 160, True])


def test_mcci_model(enter):
    enter("mcci")

    found = mcci.load_classifier(".")((torch.arange(192.0) / 192).view(1, 3, 8, 8)).tolist()
    assert_close(found, [[0.2463553, 0.9514146]])


def test_ted_thesaurus_embeddings(enter):
    enter("ted-thesaurus")
    loaded = ted_thesaurus.Embeddings.load("embeddings.safetensors")
    found = (
        loaded.phrases,
        loaded.gradients.shape,
        float(abs(loaded.gradients).sum()),
        loaded.recipe.setting,
    )
    assert_close(found, [["witty", "rude", "kind", "short"], [4, 2, 16], 42.95715, "steering"])


def test_ted_thesaurus_cache(enter):
    enter("ted-thesaurus")
    with contextlib.closing(sqlite3.connect("cache.sqlite")) as base:
        digests = [digest for (digest,) in base.execute("SELECT key FROM pieces")]
    values = list(map(Cache(".")._get, digests))
    assert_close(len(values), 28)
    assert {type(value) for value in values} == {list, bytes}  # Outputs and gradients.


def test_docmia_audit(enter):
    enter("docmia")
    loaded = docmia.Audit.load("audit.json")
    found = list(loaded.scores["loss-ta"]), loaded.verdict(0.6)
    assert_close(found, [[-4.761664, -4.314507, -4.281617, -4.989907], "undecided"])


def test_adaptive_redteam_audit(enter):
    enter("adaptive-redteam")
    loaded = adaptive_redteam.Audit.load("audit.json")
    found = (
        loaded.verdict,
        loaded.trials[0].canary,
        loaded.trials[0].search.queries,
        loaded.trials[0].arms["plain"].probability,
    )
    assert_close(found, ["held", "vobukal", 6, 1.543501e-11])


def test_adaptive_redteam_jailbreakbench(enter):
    enter("adaptive-redteam")
    loaded = json.loads(Path("jailbreakbench-1.json").read_text())["parameters"]
    found = loaded["method_parameters"]["format_version"], loaded["total_number_of_queries"]
    assert_close(found, [1, 36])


def test_senspb_opb(enter):
    """Only other solvers read it."""
    enter("senspb")
    lines = Path("question.opb").read_text().splitlines()
    found = lines[0], lines[1].partition(":")[0], sum(line.endswith(";") for line in lines)
    assert_close(found, ["* #variable= 50 #constraint= 145", "* senspb/opb 1", 145])


def test_mixcpt_states_and_rows(enter):
    """These have no loader outside a run, so safetensors and Arrow read them."""
    enter("mixcpt")

    tensors, about = read_tensors(Path("states.safetensors"), advice="")
    rows = pyarrow.ipc.open_stream("domain.arrow").read_all()
    found = (
        about["format"],
        sums(tensors),
        rows.schema.metadata[b"format"].decode(),
        rows.num_rows,
        rows["text"][0].as_py(),
    )
    assert_close(
        found,
        [
            "mixcpt/states",
            {"states": 410.2588},
            "mixcpt/rows",
            8,
            "the press 0 has many platens and it runs well.",
        ],
    )


def test_mcci_tensors(enter):
    enter("mcci")
    found = [
        sums(read(f"mcci/{name}", f"{name}.safetensors")[0]) for name in ("checkpoint", "features")
    ]
    assert_close(
        found,
        [
            {"0/exp_avg": 0.1239576, "0/exp_avg_sq": 0.0002858562, "0/step": 4.0},
            {"features": 660.7787},
        ],
    )


def test_docmia_tensors(enter):
    enter("docmia")
    found = [
        sums(read(f"docmia/{name}", f"{name}.safetensors")[0])
        for name in ("checkpoint", "residuals")
    ]
    assert_close(
        found,
        [
            {"epochs": 1.0, "weight.0": 245.444, "weight.1": 242.3867},
            {
                "48a3456aa41671431d683ede8097c938": 54.82662,
                "48a3456aa41671431d683ede8097c938 24": 34.33986,
                "48a3456aa41671431d683ede8097c938 24 22": 50.50988,
            },
        ],
    )


def test_geffect_reference(enter):
    enter("geffect")
    found = sums(read("geffect/reference", "unlearning.safetensors")[0])
    assert_close(found, {"logps": 83.53154, "witness": 83.53154})
