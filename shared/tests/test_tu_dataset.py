import pytest

from offprints.shared.errors import InputError
from offprints.shared.io import tu_dataset

FILES = {"A": "1, 2\n2, 1\n3, 4\n", "graph_indicator": "1\n1\n2\n2\n", "graph_labels": "0\n1\n"}


def read(folder, **changes):
    (folder / "raw").mkdir()
    for kind, text in (FILES | changes).items():
        (folder / "raw" / f"T_{kind}.txt").write_text(text)
    owners = tu_dataset.read_owners(prefix := tu_dataset.find_prefix(folder))
    edges = tu_dataset.edge_ends(tu_dataset.read_table(tu_dataset.part(prefix, "A")), owners)
    labels = tu_dataset.read_optional(prefix, "graph_labels", owners.max() + 1)
    assert tu_dataset.read_optional(prefix, "node_labels", len(owners)) is None
    return owners.tolist(), edges.tolist(), labels.integers(1).tolist()


def test_graphs_and_nodes_are_counted_from_zero(tmp_path):
    assert read(tmp_path) == ([0, 0, 1, 1], [[0, 1], [1, 0], [2, 3]], [[0], [1]])


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("0.5, -1\n2, 3e1\n", [1, 2]),
        ("0.5,-1\n\n2,30", [1, 3]),
        ("Attributes\n0,5;−1\n2;30;\n", [2, 3]),
        ('"0.5" -1\n2\t30\n', [1, 2]),
    ],
)
def test_tables_as_people_save_them_read_alike_and_know_their_lines(text, lines, tmp_path):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    table = tu_dataset.read_table(tmp_path / "a.txt")
    assert (table.values.tolist(), list(table.lines)) == ([[0.5, -1], [2, 30]], lines)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": "1, 2\n0, 1\n"}, "line 2: found 0, 1. The graph indicator has the nodes 1 to 4"),
        ({"A": "1, 3\n"}, "line 1: .* in two graphs"),
        ({"A": "1, 2\n1\n"}, "line 2: found 1 numbers"),
        ({"A": "1, 2.5\n"}, "2 whole numbers"),
        ({"A": "1, 2\nTotal, 2\n"}, "line 2: found 'Total, 2'"),
        ({"A": "1, nan\n"}, "finite"),
        ({"graph_indicator": "1\n1\n3\n3\n"}, "line 3: .* without gaps"),
        ({"graph_indicator": ""}, "empty"),
        ({"graph_labels": "0\n"}, "1 lines of numbers for 2 graphs"),
    ],
)
def test_a_fault_is_named_with_its_line(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **changes)
