"""Damaged files are read or refused in one line, and never crash a reader."""

from offprints.xgnncert import Certificate
from testkit.fuzz import assert_reads_or_refuses


def test_a_certificate(make_explainer, make_graph, tmp_path):
    graph, path = make_graph(), tmp_path / "certificate.json"
    make_explainer(voting={"groups": 12})(graph.x, graph.edge_index).certificate.save(path)
    assert_reads_or_refuses(lambda: Certificate.load(path), path, 700)
