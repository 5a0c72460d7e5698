"""Damaged files are read or refused in one line, and never crash a reader."""

from offprints.xgnncert import Certificate, Motif, MotifClassifier
from testkit.fuzz import assert_reads_or_refuses


def test_a_certificate(make_explainer, make_graph, tmp_path):
    graph, path = make_graph(), tmp_path / "certificate.json"
    make_explainer(voting={"groups": 12})(graph.x, graph.edge_index).certificate.save(path)
    assert_reads_or_refuses(lambda: Certificate.load(path), path, 700)


def test_a_motif_classifier(make_graph, tmp_path):
    graph, path = make_graph(), tmp_path / "motifs.json"
    graph.x = graph.x.new_ones(9, 1)
    motif = Motif(is_ring=False, nodes=(0, 0, 0), edges=(0, 0), copies=2, weight=2.0)
    MotifClassifier((motif,), 1.0, ((1.0,),), ((),), None).save(path)
    assert_reads_or_refuses(lambda: MotifClassifier.load(path).certify(graph), path, 300)
