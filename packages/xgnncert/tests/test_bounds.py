"""The radii against brute force, which shares no code with them."""

import functools
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offprints.xgnncert import label_radius
from offprints.xgnncert._math import bounds

ATTACKERS, BOUNDS, DEPTH = ("any", "keeps-explanation"), ("pairwise", "paper"), 3


@dataclass(frozen=True)
class Case:
    """Pairs are numbers. `votes[i]` is the set for which hybrid i votes."""

    group: tuple[int, ...]
    padding: tuple[frozenset, ...]
    edges: frozenset
    votes: tuple[frozenset, ...]
    k: int

    @property
    def pairs(self):
        return range(len(self.group))

    def could_hold(self, hybrid, pair):
        return self.group[pair] == hybrid or self.group[pair] in self.padding[hybrid]

    def ranked(self, pairs, votes):
        return sorted(pairs, key=lambda pair: (-sum(pair in cast for cast in votes), pair))

    def radii(self, attacker, bound, limit=DEPTH):
        hybrids = range(len(self.votes))
        return bounds.explanation_radii(
            np.array([[pair in cast for pair in self.pairs] for cast in self.votes]),
            np.array(sorted(self.edges), dtype=np.int64),
            could_hold=np.array([[self.could_hold(i, p) for p in self.pairs] for i in hybrids]),
            touchable=np.isin(hybrids, self.group),
            k=self.k,
            limit=limit,
            attacker=attacker,
            bound=bound,
        )


def random_case(seed):
    draw = random.Random(seed)
    pairs, groups = range(draw.choice([6, 10, 10, 15])), draw.randint(4, 16)
    group = tuple(draw.randrange(groups) for _ in pairs)
    share = draw.choice([0.3, 0.6, 1.0])
    padding = tuple(
        frozenset(j for j in range(groups) if j != i and draw.random() < share)
        for i in range(groups)
    )
    edges = frozenset(draw.sample(pairs, draw.randint(1, 6)))
    appeal = [draw.choice([0.0, 0.1, 0.5] if p not in edges else [0.1, 0.7, 1.0]) for p in pairs]
    votes = tuple(
        frozenset(
            p
            for p in pairs
            if (group[p] in padding[i] or (group[p] == i and p in edges))
            and draw.random() < appeal[p]
        )
        for i in range(groups)
    )
    return Case(group, padding, edges, votes, draw.randint(1, 4))


CASES = [random_case(seed) for seed in range(400)]


@functools.cache
def true_radii(case, attacker):
    """Try every set of flips. A touched hybrid votes for all rivals that it holds, and no other."""
    explanation = set(case.ranked(case.edges, case.votes)[: case.k])
    allowed = [pair for pair in case.pairs if attacker == "any" or pair not in explanation]
    radii = [DEPTH] * len(explanation)
    for size in range(DEPTH, 0, -1):
        for flips in itertools.combinations(allowed, size):
            edges, votes = case.edges ^ set(flips), list(case.votes)
            for hybrid in {case.group[pair] for pair in flips}:
                votes[hybrid] = {p for p in edges - explanation if case.could_hold(hybrid, p)}
            kept = len(explanation.intersection(case.ranked(edges, votes)[: case.k]))
            radii[kept:] = [min(radius, size - 1) for radius in radii[kept:]]
    return radii


def gaps(attacker, bound, truth=None):
    return np.concatenate(
        [np.subtract(true_radii(c, truth or attacker), c.radii(attacker, bound)) for c in CASES]
    )


@pytest.mark.parametrize("attacker", ATTACKERS)
@pytest.mark.parametrize("bound", BOUNDS)
def test_no_set_of_flips_beats_a_radius_and_most_radii_are_exact(attacker, bound):
    slack = gaps(attacker, bound)
    assert slack.min() == 0
    assert np.mean(slack == 0) > 0.5


@pytest.mark.parametrize("bound", BOUNDS)
def test_the_papers_attacker_does_not_cover_deletions(bound):
    assert gaps("keeps-explanation", bound, truth="any").min() < 0


@pytest.mark.parametrize("attacker", ATTACKERS)
def test_the_pairwise_bound_is_never_below_the_papers_and_sometimes_above(attacker):
    gain = [
        np.subtract(c.radii(attacker, "pairwise", 9), c.radii(attacker, "paper", 9)) for c in CASES
    ]
    assert np.concatenate(gain).min() == 0 < np.concatenate(gain).max()


def lead(case, edge, rival):
    return sum((edge in cast) - (rival in cast) for cast in case.votes) + (edge < rival)


def passes_the_papers_test(case, kept, flips, deleted):
    """The λ-th edge leads the (k - λ + 1)-th rival, with the M best non-edges, by more than 2M."""
    ranked = case.ranked(case.edges, case.votes)
    if kept + deleted > min(case.k, len(ranked)):
        return False
    added = case.ranked(set(case.pairs) - case.edges, case.votes)[: flips - deleted]
    rivals = case.ranked(ranked[case.k :] + added, case.votes)[case.k - kept :]
    return not rivals or lead(case, ranked[kept + deleted - 1], rivals[0]) > 2 * flips


def passes_the_pairwise_test(case, kept, flips, deleted):
    explanation = case.ranked(case.edges, case.votes)[: case.k]

    def can_pass(rival, edge):
        swings = [
            (edge in case.votes[i]) + (rival not in case.votes[i] and case.could_hold(i, rival))
            for i in set(case.group)
        ]
        return sum(sorted(swings, reverse=True)[:flips]) >= lead(case, edge, rival)

    def evictable(edge):
        rivals = {p for p in case.pairs if p not in explanation and can_pass(p, edge)}
        added = min(len(rivals - case.edges), flips - deleted)
        return len(rivals & case.edges) + added > case.k - kept

    return deleted + sum(map(evictable, explanation)) <= len(explanation) - kept


@pytest.mark.parametrize("attacker", ATTACKERS)
@pytest.mark.parametrize(
    ("bound", "passes"), [("paper", passes_the_papers_test), ("pairwise", passes_the_pairwise_test)]
)
def test_a_radius_is_the_most_flips_that_pass_the_bounds_test(attacker, bound, passes):
    for case in CASES[:150]:
        for kept, radius in enumerate(case.radii(attacker, bound, limit=5), 1):
            certified = [
                flips
                for flips in range(6)
                if all(
                    passes(case, kept, flips, deleted)
                    for deleted in range(flips + 1 if attacker == "any" else 1)
                )
            ]
            assert certified == list(range(radius + 1))


def test_radii_fall_with_lambda_and_any_attacker_can_delete_the_explanation():
    for case in CASES:
        radii = case.radii("any", "pairwise", limit=9)
        assert list(radii) == sorted(radii, reverse=True)
        assert all(radius <= len(radii) - kept for kept, radius in enumerate(radii, 1))


def test_rivals_taken_in_blocks_give_the_same_radii(monkeypatch):
    expected = [case.radii("any", "pairwise") for case in CASES[:40]]
    monkeypatch.setattr(bounds, "_BLOCK", 16)
    assert [case.radii("any", "pairwise") for case in CASES[:40]] == expected


@pytest.mark.parametrize("bound", BOUNDS)
def test_a_path_whose_first_two_edges_have_all_votes(bound):
    everyone = tuple(frozenset(range(7)) - {i} for i in range(7))
    group, votes = (3, 3, 6, 0, 2, 3, 3, 2, 1, 5), (frozenset({0, 4}),) * 7
    path = Case(group, everyone, frozenset({0, 4, 7, 9}), votes, k=2)
    assert path.radii("keeps-explanation", bound, limit=9) == (3, 3)
    assert path.radii("any", bound, limit=9) == (1, 0)
    assert path.radii("keeps-explanation", bound, limit=2) == (2, 2)


@pytest.mark.parametrize(
    ("votes", "radius"),
    [((40, 30), 5), ((30, 40), 4), ((3, 0), 1), ((0, 3), 1), ((0, 0, 4), 1), ((35, 35), 0)],
)
def test_known_label_radii(votes, radius):
    forms = (votes, np.array(votes), torch.tensor(votes), torch.tensor(votes).float())
    assert [label_radius(form) for form in forms] == [radius] * 4


@given(st.lists(st.integers(0, 9), min_size=2, max_size=4).filter(any))
def test_the_label_radius_is_one_short_of_the_votes_that_must_move(votes):
    label, moved, reachable = np.argmax(votes), 0, {tuple(votes)}
    while all(np.argmax(counts) == label for counts in reachable):
        moved += 1
        reachable = {
            tuple(n - (c == source) + (c == sink) for c, n in enumerate(counts))
            for counts in reachable
            for source, sink in itertools.permutations(range(len(votes)), 2)
            if counts[source]
        }
    assert label_radius(votes) == moved - 1


@pytest.mark.parametrize(
    "votes", [[], [70], [0.4, 0.6], [[40, 30]], [-1, 3], [np.nan, 1], [np.inf, 1], ["a", "b"], 7]
)
def test_what_is_no_row_of_counts_is_refused(votes):
    with pytest.raises(ValueError, match=r"`class_votes` is .* whole counts"):
        label_radius(votes)
