"""The formula against SciPy and worked values, and the chunked loss against the formula."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from torch.utils._python_dispatch import TorchDispatchMode

from offprints.mixcpt import mixcpt_loss
from offprints.mixcpt._math import chunked
from offprints.mixcpt._math.chunked import LazyLogits, chunked_loss
from offprints.mixcpt._math.gradient import TERMS
from offprints.mixcpt._math.loss import Objective, swap_logits
from offprints.shared.lm.scoring import LogitSoftcap

TEACHER = torch.tensor([[2.0, 1, 0, -1]], dtype=torch.float64)
OBJECTIVES = st.builds(
    Objective,
    alpha=st.sampled_from([0, 0.3, 0.5, 1]),
    kl_direction=st.sampled_from(["reverse", "forward"]),
    temperature=st.sampled_from([1, 0.5, 3]),
    swap=st.booleans(),
)


def draw(*shape, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator, dtype=torch.float64).to(**options) * 2


def labels_for(tokens, vocabulary, seed=0):
    return torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(seed))


def by_hand(student, teacher, label, objective):
    """One token's `TERMS`, with lists and SciPy."""
    told, guess = list(teacher), int(np.argmax(teacher))
    if objective.swap:
        told[guess], told[label] = told[label], told[guess]
    p, q = (special.softmax(np.array(row) / objective.temperature) for row in (student, told))
    divergence = special.rel_entr(*((p, q) if objective.kl_direction == "reverse" else (q, p)))
    plain = special.softmax(student)
    return {
        "ntp_loss": -math.log(plain[label]),
        "entropy": special.entr(plain).sum(),
        "mean_token_accuracy": float(np.argmax(student) == label),
        "lssd_loss": objective.temperature**2 * divergence.sum(),
        "teacher_kl": special.rel_entr(plain, special.softmax(teacher)).sum(),
        "swapped": float(objective.swap and guess != label),
    }


@pytest.mark.parametrize(
    ("student", "label", "parts", "gradient"),
    [
        (
            [2, 1, 0, -1],
            2,
            (2.440190, 1.113540, 1.776865),
            (0.607359, -0.013448, -0.592091, -0.001820),
        ),
        (
            [0, 1, 0.5, 0],
            1,
            (0.851129, 0.291602, 0.571365),
            (0.023359, -0.436503, 0.232724, 0.180419),
        ),
    ],
)
def test_worked_values(student, label, parts, gradient):
    student = torch.tensor([student], dtype=torch.float64, requires_grad=True)
    losses = [mixcpt_loss(student, TEACHER, torch.tensor([label]), alpha=a) for a in (1, 0, 0.5)]
    assert [loss.item() for loss in losses] == pytest.approx(parts, abs=1e-6)
    assert torch.autograd.grad(losses[2], student)[0][0].tolist() == pytest.approx(
        gradient, abs=1e-6
    )


def test_the_forward_direction_is_another_number():
    student, label = torch.tensor([[0, 1, 0.5, 0]]), torch.tensor([1])
    loss = mixcpt_loss(student, TEACHER, label, alpha=0, kl_direction="forward")
    assert loss.item() == pytest.approx(0.216106, abs=1e-6)


@settings(max_examples=40)
@given(OBJECTIVES, st.integers(0, 99))
def test_both_losses_and_the_logged_terms_match_scipy(objective, seed):
    student, teacher, labels = (
        draw(5, 4, seed=seed),
        draw(5, 4, seed=seed + 100),
        labels_for(5, 4, seed),
    )
    rows = zip(student.tolist(), teacher.tolist(), labels.tolist(), strict=True)
    expected = [by_hand(*row, objective) for row in rows]
    alpha = objective.alpha
    mean = np.mean([alpha * t["ntp_loss"] + (1 - alpha) * t["lssd_loss"] for t in expected])
    assert mixcpt_loss(student, teacher, labels, **vars(objective)).item() == pytest.approx(mean)

    total, terms = chunked_loss(LazyLogits(student), LazyLogits(teacher), labels, objective)
    assert total.item() / 5 == pytest.approx(mean)
    assert terms.numpy() == pytest.approx(np.array([[t[name] for name in TERMS] for t in expected]))


def test_the_swap_is_a_permutation_that_puts_the_label_first():
    teacher, labels = draw(50, 7), labels_for(50, 7)
    before, after = teacher.clone(), swap_logits(teacher, labels)
    assert teacher.equal(before)
    assert after.sort().values.equal(teacher.sort().values)
    assert after.argmax(dim=-1).equal(labels)
    assert (after != teacher).sum(dim=-1).equal(2 * (teacher.argmax(dim=-1) != labels))


def test_a_label_that_ties_with_the_best_guess_changes_nothing():
    teacher = torch.tensor([[3.0, 1, 3]])
    assert swap_logits(teacher, torch.tensor([2])).equal(teacher)


def test_the_loss_does_not_start_at_zero():
    logits, labels = draw(20, 6), labels_for(20, 6)
    p, rows = logits.softmax(dim=-1), torch.arange(20)
    gaps = (p.amax(dim=-1) - p[rows, labels]) * (logits.amax(dim=-1) - logits[rows, labels])
    assert mixcpt_loss(logits, logits, labels, alpha=0).item() == pytest.approx(gaps.mean().item())
    assert mixcpt_loss(logits, logits, labels, alpha=0, swap=False) == 0


def test_free_logits_converge_to_the_swapped_teacher():
    student = torch.zeros(1, 4, dtype=torch.float64, requires_grad=True)
    for _ in range(250):
        loss = mixcpt_loss(student, TEACHER, torch.tensor([2]), alpha=0)
        student.data -= 3 * torch.autograd.grad(loss, student)[0]
    assert student.softmax(dim=-1)[0].tolist() == pytest.approx(special.softmax([0, 1, 2, -1]))


def test_ignored_labels_are_left_out_of_the_mean():
    student, teacher = draw(4, 5).requires_grad_(), draw(4, 5, seed=1).requires_grad_()
    labels = torch.tensor([3, -100, 0, -100])
    loss = mixcpt_loss(student, teacher, labels)
    assert loss == mixcpt_loss(student[::2], teacher[::2], labels[::2])
    nothing = mixcpt_loss(student, teacher, torch.full((4,), -100))
    (loss + nothing).backward()
    assert (nothing.item(), teacher.grad, student.grad[1::2].any().item()) == (0, None, False)


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_tokens_that_are_ruled_out_change_nothing(direction):
    objective, labels = Objective(0.4, direction), labels_for(6, 4)
    student, teacher = draw(6, 4).requires_grad_(), draw(6, 4, seed=1)
    expected = mixcpt_loss(student, teacher, labels, **vars(objective))
    gradient = torch.nn.functional.pad(torch.autograd.grad(expected, student)[0], (0, 2))
    wide = [torch.nn.functional.pad(part, (0, 2), value=-math.inf) for part in (student, teacher)]
    for found in (
        mixcpt_loss(*wide, labels, **vars(objective)),
        chunked_loss(*map(LazyLogits, wide), labels, objective)[0] / 6,
    ):
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, wide[0])[0], gradient)


def test_half_precision_is_widened(device):
    student, teacher = (draw(8, 300, seed=s, device=device, dtype=torch.bfloat16) for s in (0, 1))
    labels = labels_for(8, 300).to(device)
    loss = mixcpt_loss(student, teacher, labels)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(mixcpt_loss(student.double(), teacher, labels).item())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"alpha": 1.5}, "alpha"),
        ({"alpha": math.nan}, "alpha"),
        ({"temperature": 0}, "temperature"),
        ({"kl_direction": "backward"}, "kl_direction"),
        ({"student_logits": draw(1, 3, 4)}, "flatten"),
        ({"teacher_logits": draw(3, 5)}, "same vocabulary"),
        ({"labels": torch.tensor([0, -1, 2])}, "holds -1"),
        ({"labels": torch.tensor([0, 4, 2])}, "holds 4"),
        ({"labels": torch.zeros(3)}, "integers"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    sound = {"student_logits": draw(3, 4), "teacher_logits": draw(3, 4), "labels": labels_for(3, 4)}
    with pytest.raises(ValueError, match=words):
        mixcpt_loss(**sound | changes)


@settings(max_examples=60)
@given(
    OBJECTIVES, st.integers(1, 10), st.integers(1, 4), st.sampled_from([None, 1.5]), st.booleans()
)
def test_any_chunks_give_the_dense_loss_and_gradients(device, objective, chunk, block, cap, biased):
    shapes = [(9, 3), (11, 3), (11,), (9, 5), (11, 5)]
    parts = [draw(*s, seed=i, device=device).requires_grad_() for i, s in enumerate(shapes)]
    states, weight, bias, teacher_states, teacher_weight = parts
    labels, trained = labels_for(9, 11).to(device), parts[: 2 + biased]
    logits = 0.7 * (states @ weight.T + (bias if biased else 0))
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    dense = mixcpt_loss(logits, 2 * teacher_states @ teacher_weight.T, labels, **vars(objective))

    student = LazyLogits(states, weight, bias if biased else None, LogitSoftcap(0.7, cap))
    teacher = (
        LazyLogits(teacher_states, teacher_weight, None, LogitSoftcap(2))
        if objective.alpha < 1
        else None
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CPU_BUDGET", "ACCELERATOR_BUDGET"):
            patch.setattr(chunked, name, (11 * chunk, 11 * block))
        loss = chunked_loss(student, teacher, labels, objective)[0] / 9
    torch.testing.assert_close(loss, dense)
    torch.testing.assert_close(
        torch.autograd.grad(loss, trained), torch.autograd.grad(dense, trained)
    )


def test_a_float16_sum_over_many_tokens_does_not_overflow():
    states = torch.full((400, 2), 300.0, dtype=torch.float16)
    weight = torch.zeros(4, 2, requires_grad=True)
    chunked_loss(LazyLogits(states, weight), None, torch.zeros(400).long(), Objective(1))[
        0
    ].backward()
    assert weight.grad[:, 0].tolist() == pytest.approx([-90_000, 30_000, 30_000, 30_000], rel=1e-3)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_tensor_grows_with_tokens_times_vocabulary(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_BUDGET", (10_000, 10_000))
    sizes = []
    for tokens in (20, 200):
        logits = LazyLogits(draw(tokens, 2).requires_grad_(), draw(1000, 2).requires_grad_())
        with LargestTensor() as largest:
            chunked_loss(logits, logits, labels_for(tokens, 1000), Objective())[0].backward()
        sizes.append(largest.size)
    assert sizes == [10_000, 10_000]
