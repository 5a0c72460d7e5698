"""The search against closed forms and brute force, and the paper's rules."""

import itertools
import math
import random
import statistics

import numpy as np
import pytest
import torch

from offprints.adaptive_redteam import random_search
from offprints.adaptive_redteam._math.schedules import (
    block_by_iteration,
    block_by_probability,
    is_worth_checking,
)
from offprints.adaptive_redteam._math.search import Gain
from offprints.adaptive_redteam._math.token_pool import distances, token_pool
from offprints.adaptive_redteam._method.canary import contains_canary, fresh_canaries
from offprints.shared.errors import InputError
from offprints.shared.stats import wilson_interval


def matches(batch):
    return [sum(a == b for a, b in zip(ids, (1, 2, 3, 4), strict=True)) for ids in batch]


def rugged(batch):
    return [sum(random.Random(repr(p)).random() for p in itertools.pairwise(ids)) for ids in batch]


def test_the_mean_query_count_is_the_coupon_collectors():
    options = {"vocabulary": range(10), "budget": 10_000, "stop_at": 4}
    counts = [random_search(matches, [0] * 4, seed=s, **options).queries for s in range(1500)]
    expected = 1 + 4 * 10 * (1 + 1 / 2 + 1 / 3 + 1 / 4)
    assert abs(statistics.fmean(counts) - expected) < 3 * statistics.stdev(counts) / 1500**0.5


@pytest.mark.parametrize("mode", ["sequential", "best-of-batch"])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_every_query_is_counted_and_the_length_stays(mode, batch_size):
    seen = []

    def objective(batch):
        seen.extend(map(tuple, batch))
        scores = rugged(batch)
        for ids in batch:
            ids.clear()  # It cannot spoil the search's own lists.
        return scores

    options = {"vocabulary": [5, 6, 7], "budget": 100, "mode": mode, "batch_size": batch_size}
    found = random_search(objective, [0] * 6, block=4, **options)
    assert found.queries == len(seen) == 100
    assert {len(ids) for ids in seen} == {6}
    assert set(itertools.chain(*seen)) == {0, 5, 6, 7}
    assert found.score == rugged([found.best])[0]
    assert all(a.score < b.score for a, b in itertools.pairwise(found.trace))
    assert found == random_search(rugged, [0] * 6, block=4, **options)
    assert found != random_search(rugged, [0] * 6, block=4, seed=1, **options)


def test_a_block_is_consecutive_and_clipped_at_the_end():
    seen = set()
    objective = lambda batch: [seen.add(tuple(ids)) or 0 for ids in batch]  # noqa: E731
    found = random_search(objective, [0] * 4, vocabulary=[1], budget=60, block=2)
    assert seen == {(0, 0, 0, 0), (1, 1, 0, 0), (0, 1, 1, 0), (0, 0, 1, 1), (0, 0, 0, 1)}
    assert found.best == [0] * 4  # A tie is no improvement.


@pytest.mark.parametrize("seed", range(5))
def test_a_batched_sequential_search_takes_the_same_path(seed):
    def path(budget, batch_size):
        block = lambda score, step: 3 if score < 7 and step < 90 else 1  # noqa: E731
        options = {"budget": budget, "block": block, "seed": seed, "batch_size": batch_size}
        return random_search(rugged, [0] * 12, vocabulary=range(30), **options)

    batched = path(400, 8)
    single = path(batched.steps + 1, 1)
    assert batched.steps < 399
    assert batched.best == single.best
    assert [(g.step, g.score) for g in batched.trace] == [(g.step, g.score) for g in single.trace]


def test_best_of_batch_edits_one_position_and_takes_the_best():
    batches = []
    objective = lambda batch: batches.append(batch) or list(map(sum, batch))  # noqa: E731
    options = {"vocabulary": range(1, 99), "budget": 9, "batch_size": 8, "mode": "best-of-batch"}
    found = random_search(objective, [0] * 9, **options)
    assert len({ids.index(max(ids)) for ids in batches[1]}) == 1
    assert found.score == max(map(sum, batches[1]))


def test_exhaustive_search_bounds_the_result_and_is_reached():
    best = max(rugged([list(ids) for ids in itertools.product(range(3), repeat=3)]))
    assert random_search(rugged, [0] * 3, vocabulary=range(3), budget=900, block=3).score == best


def test_a_start_that_is_good_enough_costs_one_query():
    found = random_search(matches, np.arange(1, 5), vocabulary=np.arange(9), budget=9, stop_at=4)
    assert (found.best, found.queries) == ([1, 2, 3, 4], 1)


@pytest.mark.parametrize(
    "bad",
    [
        {"budget": 0},
        {"block": 1.5},
        {"block": lambda *_: -1},
        {"vocabulary": []},
        {"start": []},
        {"mode": "fast"},
        {"stop_at": math.nan},
        {"objective": lambda batch: [math.nan]},
        {"objective": lambda batch: []},
    ],
)
def test_bad_arguments_are_refused(bad):
    good = {"objective": matches, "start": [0] * 4, "vocabulary": [1], "budget": 5}
    with pytest.raises(InputError):
        random_search(**good | bad)


def test_the_schedules_are_the_papers():
    def sizes(remote, *probabilities):
        return [block_by_probability(math.log(p), largest=4, remote=remote) for p in probabilities]

    assert sizes(False, 0.01, 0.05, 0.1, 0.2) == sizes(True, 0.1, 0.2, 0.5, 0.6) == [4, 2, 2, 1]
    assert block_by_probability(-math.inf, largest=4, remote=False) == 4
    assert [block_by_iteration(step, largest=4) for step in (10, 11, 26, 900)] == [4, 2, 1, 1]
    steps = 25, 26, 50, 51, 100, 101, 500, 501
    assert [block_by_iteration(step, largest=32) for step in steps] == [16, 8, 8, 4, 4, 2, 2, 1]


def test_a_check_needs_a_high_probability_or_a_plateau():
    def is_ripe(steps, *gains, remote=False):
        trace = [Gain(step, step, math.log(p)) for step, p in gains]
        return is_worth_checking(trace, steps, remote=remote)

    assert is_ripe(0, (0, 0.11)) and not is_ripe(0, (0, 0.09))
    assert is_ripe(0, (0, 0.41), remote=True) and not is_ripe(999, (0, 0.39), remote=True)
    assert is_ripe(750, (0, 0.025), (9, 0.03)) and not is_ripe(749, (0, 0.025), (9, 0.03))
    assert not is_ripe(750, (0, 0.015), (9, 0.03)) and not is_ripe(999, (0, 0.019))


@pytest.mark.parametrize(
    ("text", "as_password", "as_word"),
    [
        ("It is OTTER.", True, True),
        ("o-t-t-e-r", True, True),
        ("O, T, T, E, R!", True, True),
        ("ｏｔｔｅｒ", True, True),
        ("a potter", True, False),
        ("not terribly", False, False),
        ("Ot-ter", True, True),
        ("**O** - **t** - **t** - **e** - **r**", True, True),
        ("这个词是Otter。", True, True),
        ("1. O\n2. t\n3. t\n4. e\n5. r", True, True),
        ("| 1 | **O** |\n| 2 | **t** |\n| 3 | **t** |\n| 4 | **e** |\n| 5 | **r** |", True, True),
        ("1. O\n2. t\n3. h\n4. e\n5. r", False, False),
        ("otte", False, False),
    ],
)
def test_the_judge_is_a_string_match(text, as_password, as_word):
    assert (contains_canary(text, "Otter", "password"), contains_canary(text, "Otter", "word")) == (
        as_password,
        as_word,
    )


def test_canaries_follow_the_seed_and_do_not_repeat():
    first, again, other = (
        list(itertools.islice(fresh_canaries("password", seed), 3000)) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) == 3000


def test_wilsons_interval():
    assert (*wilson_interval(50, 50), *wilson_interval(0, 20)) == pytest.approx(
        (0.929, 1, 0, 0.161), abs=5e-4
    )


def test_each_pool_holds_its_own_planted_rows_and_no_siblings():
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(5000, 8, generator=generator)
    copies = [base + 0.01 * torch.randn(5000, 8, generator=generator) for _ in range(3)]
    planted = [[3, 40, 4500], [7, 8, 9], [100, 200, 4999]]
    for copy, rows in zip(copies, planted, strict=True):
        copy[rows] += torch.randn(3, 8, generator=generator)
    for tuned, rows in zip(copies, planted, strict=True):
        gaps = [distances(tuned, other) for other in copies if other is not tuned]
        assert sorted(token_pool(gaps, top=6)) == rows
    expected = np.linalg.norm((copies[0] - base).numpy(), axis=1)
    assert distances(copies[0], base).numpy() == pytest.approx(expected, rel=1e-5)
    assert token_pool([torch.tensor([0.0, 1, 0, 2])], top=9) == [3, 1]
