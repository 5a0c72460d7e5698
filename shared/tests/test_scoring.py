import pytest
import torch

from offprints.shared.lm.scoring import AnswerBatch, head_at, logits_at
from testkit.tiny import ARCHITECTURES, tiny_model

PROMPTS, ANSWERS = [[3], [4, 5, 6, 7], [8, 9], [9]], [[10, 11, 12], [13], [], [5, 5]]


def plain_log_probs(model, prompt, answer):
    ids = torch.tensor([prompt + answer], device=model.device)
    table = model(ids, use_cache=False).logits[0].log_softmax(dim=-1)
    return table[range(len(prompt) - 1, ids.shape[1] - 1), answer]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_answers_score_as_they_do_alone_with_the_same_gradients(name, device):
    model = tiny_model(name).to(device)
    found = AnswerBatch.of(PROMPTS, ANSWERS, device).log_probs(model)
    expected = tuple(plain_log_probs(model, *pair) for pair in zip(PROMPTS, ANSWERS, strict=True))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    gradients = [
        torch.autograd.grad(torch.cat(values).sum(), list(model.parameters()))
        for values in (found, expected)
    ]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


def test_the_head_runs_only_at_the_positions():
    model, ids, rows = tiny_model(), torch.arange(12).view(2, 6), []
    expected = model(ids).logits.flatten(0, 1)[[7, 0]]
    model.lm_head.register_forward_hook(lambda _, __, out: rows.append(out.shape[:2]))
    torch.testing.assert_close(logits_at(model, [7, 0], input_ids=ids), expected)
    assert rows == [(1, 2)]
    assert not model.lm_head._forward_pre_hooks


@pytest.mark.parametrize("head", [None, torch.nn.Linear(1, 1)])
def test_a_head_that_is_never_called_leaves_the_choice_to_the_logits(head):
    model, ids = tiny_model(), torch.arange(12).view(2, 6)
    with head_at(head, torch.tensor([7, 0])) as selection:
        output = model(ids)
    assert selection.hidden is None
    assert selection.logits(output).equal(output.logits.flatten(0, 1)[[7, 0]])


def test_half_precision_is_scored_in_float32():
    (scores, *_) = AnswerBatch.of(PROMPTS, ANSWERS, "cpu").log_probs(tiny_model().bfloat16())
    assert scores.dtype == torch.float32
