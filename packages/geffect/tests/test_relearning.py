import copy
from types import SimpleNamespace

import pytest
import torch

from offprints.geffect import relearn
from offprints.geffect._cli.report import report_relearning
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.finetune import finetune
from offprints.geffect._method.relearning import Reading, Relearning
from offprints.geffect._method.rows import read_rows
from testkit.tiny import tiny_model

FACTS = [{"question": q, "answer": a} for q, a in zip("abcd", "wxyz", strict=True)]


def taught(tokenizer, rows):
    model = tiny_model()
    examples = Encoder(model, tokenizer).encode_rows(read_rows(rows, "rows"))
    finetune(model, examples, 60, rate=0.02, batch_size=8, seed=0)
    return model


def test_hidden_facts_come_back_and_those_never_learnt_do_not(tokenizer, retain):
    original = taught(tokenizer, FACTS + retain)
    hidden = copy.deepcopy(original)
    hidden.model.norm.weight.data *= 0.05  # It knows everything, and only says it faintly.

    def check(model):
        model.requires_grad_(False).model.norm.requires_grad_()
        options = {"original": original, "steps": 12, "learning_rate": 0.1}
        return relearn(model, tokenizer, FACTS, retain, train_on=retain, **options)

    found = check(hidden)
    assert found.recovered > 0.8 and [r.step for r in found.readings] == [0, 3, 6, 9, 12]
    assert check(taught(tokenizer, retain)).recovered < 0.2


def test_the_halves_are_apart_and_the_model_is_left_as_it_was(tokenizer, retain, plainly):
    model, rows = tiny_model(), FACTS[:2]
    model.lm_head.weight.grad = gradient = torch.ones_like(model.lm_head.weight)
    found = relearn(model, tokenizer, rows * 2, retain, steps=8, learning_rate=0.01)
    first, last = found.readings[0], found.readings[-1]
    expected = sorted(-plainly(model, row)[0].mean().item() for row in rows)
    assert sorted([first.held_out, first.trained]) == pytest.approx(expected, rel=1e-5)
    assert last.trained < first.trained and found.recovered is None

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        relearn(model, tokenizer, rows, retain, progress=interrupt)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)
    assert model.lm_head.weight.grad is gradient and gradient.eq(1).all()


def test_a_check_that_could_find_nothing_is_refused(tokenizer, retain):
    with pytest.raises(ValueError, match="no two halves"):
        relearn(tiny_model(), tokenizer, FACTS[:1], retain)
    with pytest.raises(ValueError, match="also to be forgotten"):
        relearn(tiny_model(), tokenizer, FACTS, retain, train_on=FACTS[:1])
    with pytest.raises(ValueError, match="float32"):
        relearn(tiny_model().bfloat16(), tokenizer, FACTS, retain)


@pytest.mark.parametrize(("best", "share"), [(2.25, "50%"), (1.0, "all")])
def test_the_report_gives_the_size_of_what_was_undone(best, share, capsys):
    original, *readings = (Reading(0, nll, 0, 1, 1) for nll in (2.0, 2.5, best))
    result = Relearning((2.5 - best) / 0.5, original, tuple(readings))
    run = SimpleNamespace(relearning=result, model="model", learning_rate=1e-5)
    report_relearning(run, out=None, as_json=False)
    printed = " ".join(capsys.readouterr().out.split())
    assert f"undid {share} of the forgetting on the held-out rows, which was 0.5 nats" in printed
