import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_expit, logit

from offprints.bmc_trl import diff_masks, token_weights
from offprints.bmc_trl._math.loss import Objective
from offprints.bmc_trl._method.stop_words import WORDS

answers = st.lists(st.integers(0, 3), max_size=14)


def distances(rejected, chosen):
    """Wagner and Fischer's table."""
    table = [list(range(len(chosen) + 1))]
    for i, old in enumerate(rejected, 1):
        row = [i]
        for j, new in enumerate(chosen, 1):
            row.append(min(table[-1][j] + 1, row[-1] + 1, table[-1][j - 1] + (old != new)))
        table.append(row)
    return table


def masks_by_the_documented_rule(chosen, rejected):
    start = 0
    while start < min(len(chosen), len(rejected)) and chosen[start] == rejected[start]:
        start += 1
    new, old = chosen[start:], rejected[start:]
    while new and old and new[-1] == old[-1]:
        new, old = new[:-1], old[:-1]

    table, i, j = distances(old, new), len(old), len(new)
    marks = [False] * len(chosen), [False] * len(rejected)
    while i or j:
        if i and table[i][j] == table[i - 1][j] + 1:
            i -= 1
            marks[1][start + i] = True
        elif i and j and old[i - 1] != new[j - 1] and table[i][j] == table[i - 1][j - 1] + 1:
            i, j = i - 1, j - 1
            marks[0][start + j] = marks[1][start + i] = True
        elif table[i][j] == table[i][j - 1] + 1:
            j -= 1
            marks[0][start + j] = True
        else:
            i, j = i - 1, j - 1
    return marks


def unmarked(ids, mask):
    return [token for token, marked in zip(ids, mask, strict=True) if not marked]


def cost(chosen_mask, rejected_mask):
    """Between two matches, a marked tokens against b take max(a, b) edits."""
    gaps = (
        "".join("x" if m else " " for m in mask).split(" ") for mask in (chosen_mask, rejected_mask)
    )
    return sum(max(len(a), len(b)) for a, b in zip(*gaps, strict=True))


@given(answers, answers)
def test_the_masks_are_a_shortest_edit_with_the_documented_ties(chosen, rejected):
    masks = diff_masks(chosen, rejected)
    assert unmarked(chosen, masks[0]) == unmarked(rejected, masks[1])
    assert cost(*masks) == distances(rejected, chosen)[-1][-1]
    assert masks == masks_by_the_documented_rule(chosen, rejected)


@pytest.mark.parametrize("length", [70, 300])
def test_so_are_those_of_answers_longer_than_a_machine_word(length):
    generator = random.Random(0)
    chosen, rejected = (generator.choices(range(50_000, 50_008), k=length + n) for n in (0, 9))
    assert diff_masks(chosen, rejected) == masks_by_the_documented_rule(chosen, rejected)


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ([1, 9, 3], [1, 2, 3], ("010", "010")),
        ([1, 3], [1, 2, 3], ("00", "010")),
        ([1, 2, 3], [1, 3], ("010", "00")),
        ([1, 2], [1, 2], ("00", "00")),
        ([], [4], ("", "1")),
    ],
)
@pytest.mark.parametrize("aligner", ["levenshtein", "difflib"])
def test_each_kind_of_edit_marks_its_own_side(chosen, rejected, expected, aligner):
    masks = diff_masks(chosen, rejected, aligner=aligner)
    assert masks == tuple([digit == "1" for digit in side] for side in expected)


def test_difflib_keeps_the_longest_block_even_at_a_greater_distance():
    chosen, rejected = [1, 2, 5, 6, 7], [8, 9, 0, 1, 2]
    assert cost(*diff_masks(chosen, rejected)) == 5
    assert cost(*diff_masks(chosen, rejected, aligner="difflib")) == 6


@pytest.mark.parametrize("convert", [torch.tensor, np.array, tuple])
def test_ids_are_compared_by_value(convert):
    assert diff_masks(convert([5, 6]), convert([5, 7])) == ([False, True], [False, True])


@pytest.mark.parametrize("ids", ["text", [[1, 2]], [1.5]])
def test_anything_but_one_answers_ids_is_refused(ids):
    with pytest.raises(ValueError, match="flat list"):
        diff_masks(ids, [1])


def test_weights_follow_low_confidence_up_to_the_cap(device):
    logps = torch.tensor([[0.9, 0.5, 0.1], [0.9, 0.2, 0.8]], device=device).log().requires_grad_()
    weights = token_weights(logps, [[False, True, True]] * 2, delta=3)
    assert weights.tolist() == [pytest.approx([1, 3, 4]), pytest.approx([1, 4, 2.25])]
    assert not weights.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("delta", [0, 0.5, 2])
def test_an_impossible_token_gets_the_cap_if_marked_and_one_if_not(dtype, delta):
    logps = torch.tensor([-1e4, -math.inf, -1e4, -math.inf], dtype=dtype)
    weights = token_weights(logps, torch.tensor([1, 1, 0, 0]), delta=delta)
    assert (weights.tolist(), weights.dtype) == ([1 + delta, 1 + delta, 1, 1], dtype)


@pytest.mark.parametrize(("mask", "delta"), [([True], 1), ([True] * 2, -1), ([True] * 2, math.nan)])
def test_a_mask_of_another_shape_or_a_bad_cap_is_refused(mask, delta):
    with pytest.raises(ValueError, match=r"`mask`|`delta`"):
        token_weights(torch.zeros(2), mask, delta=delta)


def test_a_pair_worked_out_on_paper_has_its_loss_and_gradient():
    policy = torch.tensor([[0.9, 0.5, 0.1], [0.9, 0.2, 0.8]]).double().log().requires_grad_()
    reference = torch.tensor([[0.9, 0.4, 0.05], [0.9, 0.4, 0.5]]).double().log()
    scores = (token_weights(policy, [[0, 1, 1]] * 2, delta=3) * (policy - reference)).sum(dim=1)
    loss = Objective("sigmoid", beta=0.1)(scores, torch.tensor([3, 3]))
    loss.backward()
    assert loss.item() == pytest.approx(0.468175, abs=1e-6)
    assert policy.grad[0].tolist() == pytest.approx([-0.037386, -0.112157, -0.149542], abs=1e-6)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (Objective("sigmoid", 0.5, 0.1), -0.9 * log_expit(3) - 0.1 * log_expit(-3)),
        (Objective("rdpo", 0.5, length_penalty=0.2), -log_expit(3 + 0.2 * (2 - 3))),
        (Objective("ipo", 0.1), (-1.5 + 3 - 5) ** 2),
        (Objective("simpo", 2, simpo_gamma=0.7), -log_expit(2 * 1.5 - 0.7)),
        (
            Objective("orpo", 0.5),
            0.5 - 0.5 * log_expit(logit(math.exp(-1.5)) - logit(math.exp(-3))),
        ),
    ],
)
def test_each_loss_is_its_formula(objective, expected):
    scores = torch.tensor([-3.0, -9.0]).double()
    assert objective(scores, torch.tensor([2, 3]), 0.5).item() == pytest.approx(expected, rel=1e-12)


def test_a_positive_length_penalty_weakens_the_push_on_a_long_winner():
    def push(penalty):
        scores = torch.zeros(2, requires_grad=True)
        Objective("rdpo", 0.1, length_penalty=penalty)(scores, torch.tensor([50, 10])).backward()
        return -scores.grad[0]

    assert push(0.05) < push(0) < push(-0.05)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "orpo", "rdpo", "simpo"])
@pytest.mark.parametrize(("score", "length"), [(0, 3), (0, 0), (-1e-30, 3), (-1e5, 1)])
def test_a_certain_empty_or_impossible_answer_stays_finite(loss_type, score, length):
    scores = torch.tensor([-2.0, score, score, -2.0], requires_grad=True)
    losses = Objective(loss_type, 0.1)(scores, torch.tensor([2, length, length, 2]))
    losses.sum().backward()
    assert losses.isfinite().all()
    assert scores.grad.isfinite().all()


def test_the_stop_words_are_as_many_as_in_nltk():
    assert len(set(WORDS)) == 179
