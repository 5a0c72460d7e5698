"""A certificate's file, and `xgnncert verify`."""

import json
import subprocess
import sys

import pytest

from offprints.xgnncert import Certificate
from offprints.xgnncert._cli.app import main
from offprints.xgnncert._method import certificate as certificate_module
from testkit.commands import invoke


@pytest.fixture
def certificate(make_explainer, make_graph):
    graph = make_graph()
    return make_explainer(voting={"groups": 40})(graph.x, graph.edge_index).certificate


@pytest.fixture
def edited(certificate, tmp_path):
    def edit(change):
        certificate.save(path := tmp_path / "certificate.json")
        document = json.loads(path.read_text())
        change(document["data"])
        path.write_text(json.dumps(document))
        return path

    return edit


@pytest.mark.parametrize(("nodes", "edges"), [(9, 12), (4, 0), (1, 0)])
def test_a_saved_certificate_loads_and_holds(nodes, edges, make_explainer, make_graph, tmp_path):
    graph, path = make_graph(nodes, edges), tmp_path / "new" / "certificate.json"
    explainer = make_explainer(attacker="keeps-explanation", bound="paper", voting={"hash": "sha1"})
    certificate = explainer(graph.x, graph.edge_index).certificate
    certificate.save(str(path))
    assert repr(Certificate.load(path)) == repr(certificate)
    assert "attacker='keeps-explanation', bound='paper'" in repr(certificate)
    outcome = invoke(main, "verify", path)
    assert outcome.code == 0 and "The certificate holds" in outcome.out


def test_verify_needs_no_torch(edited, certificate):
    code = (
        "import sys; sys.modules['torch'] = None; "
        "from offprints.xgnncert._cli.app import main; main()"
    )
    command = [sys.executable, "-c", code, "verify", edited(len), "--json"]
    verdict = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["data"]
    assert verdict["holds"] and tuple(verdict["radii"]) == certificate.radii


def test_edges_kept_reads_the_radii(certificate, monkeypatch):
    monkeypatch.setattr(Certificate, "radii", (3, 1, 0))
    assert [certificate.edges_kept(flips) for flips in range(5)] == [3, 2, 1, 1, 0]


def test_no_radius_passes_the_labels(make_explainer, make_graph):
    graph = make_graph(5, 2)  # With k = 10, no rival can ever push an edge out.
    explainer = make_explainer(k=10, attacker="keeps-explanation")
    certificate = explainer(graph.x, graph.edge_index).certificate
    assert certificate.radii == (certificate.label_radius,) * 2 and certificate.label_radius > 0


def test_hybrids_that_no_flip_reaches_strengthen_a_certificate(
    make_explainer, make_graph, monkeypatch
):
    graph, seen = make_graph(5, 4), {}
    monkeypatch.setattr(
        certificate_module, "explanation_radii", lambda *_, **named: seen.update(named)
    )
    explainer = make_explainer(voting={"groups": 7})
    assert explainer(graph.x, graph.edge_index).certificate.radii is None
    group, table = [3, 3, 6, 0, 2, 3, 3, 2, 1, 5], explainer.model.table
    assert seen["touchable"].tolist() == [i in group for i in range(7)]
    assert seen["could_hold"].tolist() == [[g == i or table[i, g] for g in group] for i in range(7)]


def setting(*keys):
    def change(data):
        *way, last, value = keys
        for key in way:
            data = data[key]
        data[last] = value(data[last]) if callable(value) else value

    return change


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (setting("claims", "radii", 0, lambda radius: radius + 1), "states radii"),
        (setting("claims", "label_radius", 99), "states label_radius"),
        (setting("claims", "label", lambda label: (label + 1) % 3), "states label"),
        (setting("claims", "edges", lambda edges: edges[::-1]), "states edges"),
        (setting("k", 2), "but its votes give"),
        (setting("votes", 3, "ff" * 5), "Hybrid 3 votes for a pair that it does not hold"),
        (setting("votes", lambda rows: ["00" * 5] * 40), "casts fewer votes"),
        (setting("predictions", 0, lambda c: (c + 1) % 3), "Hybrid 0 votes although"),
        (setting("partition", "hash", "sha256"), "does not hold"),
    ],
)
def test_an_altered_certificate_fails(change, fault, edited):
    outcome = invoke(main, "verify", path := edited(change))
    assert outcome.code == 1 and "does NOT hold" in outcome.out and fault in outcome.out
    with pytest.raises(ValueError, match=fault):
        Certificate.load(path)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: data.pop("votes"), "'votes' is missing"),
        (setting("votes", lambda rows: rows[1:]), "each of 40 groups"),
        (setting("votes", 0, "zz"), "hexadecimal"),
        (setting("num_nodes", 10**9), "does not hold"),
        (setting("graph", 0, [0, 9]), "`graph` is 9"),
        (setting("graph", 0, [2, 2]), "self-loop"),
        (setting("predictions", 0, 3), "`predictions` is 3"),
        (setting("attacker", "none"), "`attacker`"),
        (setting("partition", "table", 0, "ff" * 5), "diagonal"),
        (setting("claims", None), "NoneType"),
    ],
)
def test_a_damaged_certificate_is_refused(change, problem, edited):
    invoke(main, "verify", edited(change)).assert_refused("certificate.json", "damaged", problem)


def test_other_files_are_refused(tmp_path):
    invoke(main, "verify", path := tmp_path / "none.json").assert_refused("none.json")
    path.write_text("{}")
    invoke(main, "verify", path).assert_refused("no xgnncert/certificate file")
    path.write_text('{"format": "xgnncert/certificate", "version": 3, "data": {}}')
    invoke(main, "verify", path).assert_refused("version 3")


def test_the_figure_shows_the_names_and_the_radius(certificate, tmp_path):
    certificate.draw(path := tmp_path / "figure.svg", names=[f"atom{n}" for n in range(9)])
    assert (
        "atom8" in path.read_text() and f"survives {certificate.label_radius}" in path.read_text()
    )
    with pytest.raises(ValueError, match="`names` has 2 entries"):
        certificate.draw(path, names="CN")
