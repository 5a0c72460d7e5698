"""Damaged files are read or refused in one line, and never crash a reader."""

import pytest

from offprints.graphnormv2._cli.inputs import read_tables
from testkit.fuzz import assert_reads_or_refuses


@pytest.mark.parametrize("name", ["edges.csv", "nodes.csv"])
def test_tables(name, tmp_path):
    (edges := tmp_path / "edges.csv").write_text("source,target,weight\n1,2,1.5\n2,3,2\n")
    (nodes := tmp_path / "nodes.csv").write_text(
        "node,age,label,split\n1,31,red,train\n2,4.5,blue,test\n3,0,red,val\n"
    )
    assert_reads_or_refuses(lambda: read_tables(edges, nodes, ()), tmp_path / name, 400)
