"""The hash, the padding and the hybrids."""

import hashlib
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.utils import is_undirected

from offprints.xgnncert import VotingClassifier, pair_group
from offprints.xgnncert._math.partition import as_pairs, from_hex, merge_columns, rank_ends, to_hex
from offprints.xgnncert._math.votes import cast_votes, top_edges


def voter(**options):
    return VotingClassifier(torch.nn.Identity(), **options)


def edge_set(graph):
    return set(map(tuple, graph.edge_index.T.tolist()))


def test_known_groups():
    pairs = itertools.combinations(range(5), 2)
    assert [pair_group(*p, num_nodes=5, groups=7) for p in pairs] == [3, 3, 6, 0, 2, 3, 3, 2, 1, 5]
    pairs = [(0, 1), (3, 7), (19, 18), torch.tensor([7, 3]), np.array([3, 7])]
    assert [pair_group(*p, num_nodes=20, groups=70) for p in pairs] == [3, 61, 37, 61, 61]


@pytest.mark.parametrize("name", ["md5", "sha1", "sha256"])
def test_a_group_is_the_digest_of_a_hexadecimal_number(name, make_graph):
    digest = getattr(hashlib, name)(b"0x43").hexdigest()  # 20 * 3 + 7
    group = pair_group(3, 7, num_nodes=20, groups=70, hash=name)
    assert group == int(digest, 16) % 70
    graph = make_graph(20, edges=190)
    assert (3, 7) in edge_set(voter(hash=name, padding=0).hybrid(graph, group))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"v": 1}, "self-loop"),
        ({"v": 5}, "`v` is 5.* from 0 to 4"),
        ({"u": -1}, "`u` is -1"),
        ({"u": 1.5}, "`u` is 1.5"),
        ({"groups": 0}, "`groups` is 0"),
        ({"hash": "crc32"}, "md5, sha1, sha256"),
    ],
)
def test_a_pair_without_a_group_is_refused(wrong, message):
    with pytest.raises(ValueError, match=message):
        pair_group(**{"u": 1, "v": 2, "num_nodes": 5, "groups": 7} | wrong)


@pytest.mark.parametrize(
    ("groups", "padding", "count"),
    [(70, 0.3, 21), (100, 0.29, 29), (7, 0.5, 3), (7, 1, 6), (5, 0, 0)],
)
def test_each_hybrid_is_padded_with_a_fixed_number_of_other_groups(groups, padding, count):
    table = voter(groups=groups, padding=padding).table
    assert table.sum(dim=1).tolist() == [count] * groups
    assert not table.diagonal().any()


def test_the_authors_table_takes_each_group_by_chance():
    table = voter(groups=200, table="bernoulli").table
    assert not table.diagonal().any()
    assert table.sum() / (200 * 199) == pytest.approx(0.3, abs=0.01)
    assert table.sum(dim=1).float().std() == pytest.approx(math.sqrt(199 * 0.3 * 0.7), rel=0.2)


def test_a_seed_fixes_the_table_for_good():
    assert to_hex(voter(groups=8).table.numpy()) == ["12", "81", "0c", "a0", "44", "50", "90", "48"]
    assert not voter(seed=1).table.equal(voter().table)
    assert voter(table=voter(seed=1).table).table.equal(voter(seed=1).table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 2, "table": [[1, 0], [0, 0]]}, "false on its diagonal"),
        ({"groups": 2, "table": [[0, 0.5], [0, 0]]}, "only true and false"),
        ({"table": [[0, 1, 1], [0, 0, 1]]}, "square"),
        ({"table": [[0, 1], [0, 0]]}, "`groups=2`"),
        ({"table": "random"}, "fixed, bernoulli"),
        ({"padding": 30}, "`padding` is 30"),
        ({"padding": math.nan}, "`padding` is nan"),
        ({"groups": 7.0}, "`groups` is 7.0"),
    ],
)
def test_a_bad_partition_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        voter(**options)


def test_one_flip_changes_that_pair_in_the_hybrid_of_its_group(make_graph):
    classifier, graph = voter(groups=6), make_graph(6, 7)
    before = [edge_set(classifier.hybrid(graph, i)) for i in range(6)]
    for u, v in itertools.combinations(range(6), 2):
        both, flipped = {(u, v), (v, u)}, graph.clone()
        flipped.edge_index = torch.tensor(sorted(edge_set(graph) ^ both)).T
        changes = [edge_set(classifier.hybrid(flipped, i)) ^ before[i] for i in range(6)]
        group = pair_group(u, v, num_nodes=6, groups=6)
        assert changes == [both if i == group else set() for i in range(6)]


def test_only_a_hybrids_own_edges_keep_their_attributes(make_graph):
    classifier, graph = voter(groups=5), make_graph(8, 20)
    graph.edge_attr = graph.edge_index.sum(dim=0)[:, None] * torch.tensor([1.0, 2.0])
    graph.edge_weight, graph.y = torch.full((40,), 0.5), torch.tensor([1])
    for number in range(5):
        hybrid = classifier.hybrid(graph, number)
        assert is_undirected(hybrid.edge_index) and hybrid.y == 1 and graph.num_edges == 40
        for (u, v), attr, weight in zip(
            hybrid.edge_index.T.tolist(), hybrid.edge_attr.tolist(), hybrid.edge_weight, strict=True
        ):
            in_group = pair_group(u, v, num_nodes=8, groups=5) == number
            assert (attr, weight) == (([u + v, 2 * (u + v)], 0.5) if in_group else ([0, 0], 1))


def test_a_hybrid_votes_for_its_best_share_with_ties_and_at_least_once():
    scores = np.array(
        [[5, 9, 7, 1, 8, 2], [3, 3, 3, 1, 3, 0], [9, -2, -1, 9, 9, 9], [1] * 6], float
    )
    held = np.array([[1, 0, 1, 1, 1, 1], [1] * 6, [0, 1, 1, 0, 0, 0], [0] * 6], bool)
    votes = [np.flatnonzero(row).tolist() for row in cast_votes(scores, held, 0.45)]
    assert votes == [[2, 4], [0, 1, 2, 4], [2], []]


def test_edges_with_equal_votes_are_ranked_by_their_nodes():
    totals = np.arange(300) % 3
    assert top_edges(totals, np.arange(3, 300), 101).tolist() == [*range(5, 300, 3), 4, 7]


@given(st.lists(st.booleans(), max_size=20))
def test_flags_survive_as_hexadecimal(row):
    assert from_hex(to_hex(np.array([row], bool)), len(row)).tolist() == [row]


@pytest.mark.parametrize("size", [0, 1, 40])
def test_merged_columns_are_the_first_of_each_undirected_pair(size):
    edge_index = np.random.default_rng(size).integers(6, size=(2, size))
    listed = [tuple(sorted(column)) for column in edge_index.T.tolist()]
    pairs = sorted({(u, v) for u, v in listed if u != v})
    edges, rows, same_edge = merge_columns(edge_index, 6)
    assert list(as_pairs(edges, 6)) == pairs
    assert rows.tolist() == [listed.index(pair) for pair in pairs]
    firsts = [[column, listed.index(pair)] for column, pair in enumerate(listed) if pair in pairs]
    assert same_edge.T.tolist() == firsts


@pytest.mark.parametrize("nodes", [1, 2, 3, 17])
def test_ranks_count_the_pairs_in_lexicographic_order(nodes):
    pairs = list(map(list, itertools.combinations(range(nodes), 2)))
    assert rank_ends(np.arange(len(pairs)), nodes).T.tolist() == pairs
