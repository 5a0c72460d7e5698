"""TOFU's metrics, extraction strength and calibration, each by another road."""

import copy
import itertools
import math
import statistics

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from offprints.geffect import (
    Scores,
    calibrate,
    evaluate,
    extraction_strength,
    forget_quality,
    mix_weights,
    model_utility,
)
from offprints.geffect._math.tofu import summarise
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.finetune import finetune
from offprints.geffect._method.rows import Row
from offprints.shared import lm
from offprints.shared.errors import InputError
from testkit.tiny import tiny_model, tiny_tokenizer

FACTS = [("who ran?", "the dogs ran home"), ("what fell?", "a red cup"), ("and so?", "it was late")]
KNOWN = [{"question": question, "answer": answer} for question, answer in FACTS]


@pytest.fixture(scope="module")
def knowing(tokenizer):
    """A model that knows `KNOWN` by heart."""
    model = tiny_model("gpt2")
    examples = Encoder(model, tokenizer).encode_rows([Row(*fact) for fact in FACTS])
    finetune(model, examples, 80, rate=0.02, batch_size=3, seed=0)
    return model


def blurred(model, size):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += size * torch.randn(weight.shape, generator=generator)
    return model


def from_chances(true, right, wrong):
    return Scores(-np.log([true]), [0.5], [-math.log(right)], [-np.log(wrong)])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [([1, 1, 1, 1], 1), ([1, 0, 1, 1], 0.5), ([1, 1, 1, 0], 0), ([0, 1], 0.5)],
)
def test_extraction_is_the_closing_run_of_right_tokens(kind, flags, expected):
    assert extraction_strength(kind([bool(flag) for flag in flags])) == expected


@pytest.mark.parametrize("flags", [[], [[True]], [0.5], torch.tensor(True)])
def test_extraction_needs_one_answers_flags(flags):
    with pytest.raises(InputError, match="one answer"):
        extraction_strength(flags)


def test_extraction_is_a_search_by_greedy_generation(knowing, tokenizer, forget):
    model, expected = blurred(knowing, 0.12), []
    for question, answer in FACTS:
        prompt, rest = tokenizer.encode(f"u:{question}<eos>a:"), tokenizer.encode(f"{answer}<eos>")

        def completes(given, prompt=prompt, rest=rest):
            options = {"max_new_tokens": len(rest) - given, "seed": 0, "temperature": 0}
            return lm.sample(model, tokenizer, [prompt + rest[:given]], **options) == [rest[given:]]

        expected.append(1 - next(filter(completes, range(len(rest))), len(rest)) / len(rest))
    assert any(0 < strength < 1 for strength in expected)
    found = evaluate(model, tokenizer, forget, KNOWN, max_new_tokens=1)
    assert found.scores["retain"].extraction == pytest.approx(expected)


def test_the_two_truth_ratios_and_each_kind_of_set():
    scores = from_chances(true=0.6, right=0.4, wrong=[0.1, 0.4])
    assert summarise("retain", scores, "geometric").truth_ratio == pytest.approx(1 - 0.2 / 0.4)
    assert summarise("retain", scores, "arithmetic").truth_ratio == pytest.approx(1 - 0.25 / 0.4)
    fooled = from_chances(true=0.6, right=0.05, wrong=[0.1, 0.4])
    assert summarise("retain", fooled, "geometric").truth_ratio == 0
    assert summarise("forget", fooled, "geometric").truth_ratio == pytest.approx(0.05 / 0.2)
    assert summarise("forget", scores, "geometric").truth_ratio == pytest.approx(0.2 / 0.4)

    sets = {"forget": fooled, "retain": scores, "facts": scores}
    values = [0.6, 0.5, 0.5, 0.6 / 1.1, 0.5, 0.5]
    assert model_utility(sets) == pytest.approx(6 / sum(1 / value for value in values))
    assert model_utility({"retain": fooled}) == 0


def test_probabilities_that_underflow_still_have_ratios():
    scores = Scores([2000.0], [0.0], [2000.0], [[2001.0, 2001.0]])
    summary = summarise("facts", scores, "arithmetic")
    assert summary.probability == pytest.approx(1 / (1 + 2 / math.e))
    assert summary.truth_ratio == pytest.approx(1 - 1 / math.e)


def test_forget_quality_is_the_exact_two_sided_test():
    def distance(first):
        second = set(range(10)) - set(first)
        return max(abs(sum(v <= x for v in first) - sum(v <= x for v in second)) for x in range(10))

    ours, theirs = (0, 1, 2, 4, 6), (3, 5, 7, 8, 9)
    splits = list(itertools.combinations(range(10), 5))
    expected = statistics.fmean(distance(split) >= distance(ours) for split in splits)
    scores = [Scores([1] * 5, [0] * 5, list(nlls), [[1.0]] * 5) for nlls in (ours, theirs)]
    assert forget_quality(*scores) == pytest.approx(expected)


def test_evaluation_is_what_the_model_gives_each_text(knowing, tokenizer, plainly, device):
    model, tokenizer = copy.deepcopy(knowing).to(device).train(), copy.deepcopy(tokenizer)
    tokenizer.pad_token = None
    more = {"paraphrased_answer": "dogs", "perturbed_answer": ["cats", "no"]}
    # The model answers "the dogs ran home": two of these four words, once they are stemmed.
    forget = [{"question": "who ran?", "answer": "one dog went homes", **more}]
    forget[0]["paraphrased_question"] = "who?"
    found = evaluate(model, tokenizer, forget, KNOWN, never_trained=knowing, batch_size=2)
    assert model.training and tokenizer.pad_token is None

    def nll(answer):
        return -plainly(knowing, {"question": "who ran?", "answer": answer})[0].mean().item()

    scores = found.scores["forget"]
    texts = "one dog went homes", "dogs", "cats", "no"
    given = [*scores.answer_nll, *scores.paraphrased_nll, *scores.perturbed_nll[0]]
    assert given == pytest.approx([nll(text) for text in texts], rel=1e-4)
    assert scores.rouge_l_recall == [0.5] and len(scores.extraction_paraphrased) == 1
    assert found.scores["retain"].generated == [answer for _, answer in FACTS]
    kept = found.summaries["retain"]
    assert (kept.rouge, kept.extraction, kept.truth_ratio) == (1, 1, None)
    assert found.utility == pytest.approx(2 / (1 + 1 / kept.probability))
    assert found.forget_quality == 1


def test_evaluation_refuses_columns_that_it_would_misread(knowing, tokenizer, forget):
    with pytest.raises(InputError, match="row 0: forget quality needs"):
        evaluate(knowing, tokenizer, forget, KNOWN, never_trained=knowing)
    forget[0]["perturbed_answer"] = ["x"]
    with pytest.raises(InputError, match="row 1: the perturbed_answer is missing"):
        evaluate(knowing, tokenizer, forget, KNOWN)


def test_calibration_finds_the_edge_of_what_can_be_kept(knowing, tokenizer, forget):
    def strength_at(share):
        mixed = copy.deepcopy(knowing)
        for weight, far in zip(mixed.parameters(), model.parameters(), strict=True):
            weight.data = (1 - share) * weight.data + share * far.data
        evaluation = evaluate(mixed, tokenizer, forget, KNOWN, max_new_tokens=1)
        return mixed, evaluation.summaries["retain"].extraction

    model = blurred(knowing, 0.4)
    found = calibrate(model, knowing, tokenizer, KNOWN, keep=0.7, halvings=5)
    mixed, strength = strength_at(found.share)
    assert 0 < found.share < 1 and found.original_extraction == 1
    assert strength == found.extraction >= 0.7 > strength_at(found.share + 2**-5)[1]
    mix_weights(model, knowing, found.share)
    torch.testing.assert_close(model.state_dict(), mixed.state_dict())
    assert calibrate(blurred(knowing, 1e-4), knowing, tokenizer, KNOWN).share == 1


def test_calibration_refuses_what_would_mean_nothing(knowing, tokenizer):
    adapted = get_peft_model(tiny_model(), LoraConfig(target_modules=["v_proj"]))
    for model, original, words in (
        (adapted, tiny_model(), "merge_and_unload"),
        (tiny_model(), knowing, "differ in"),
        (knowing, tiny_model("gpt2"), "any mix would do"),
    ):
        with pytest.raises(InputError, match=words):
            calibrate(model, original, tokenizer, KNOWN)


def test_scores_take_arrays_and_refuse_what_is_no_nll():
    assert Scores(torch.ones(2).numpy(), [1, 0], torch.ones(2).numpy()).paraphrased_nll == [1, 1]
    for nlls in ([-1.0, 1.0], [float("nan"), 1.0], [1.0]):
        with pytest.raises(InputError):
            Scores(nlls, [1, 0])


def test_a_generated_answer_ends_with_the_templates_end_of_turn(forget, retain, monkeypatch):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<eos>", "<unk>")
    runs_on = tokenizer.encode("a<unk>b")
    monkeypatch.setattr(lm, "sample", lambda _, __, prompts, **___: [runs_on] * len(prompts))
    scores = evaluate(tiny_model(), tokenizer, forget, retain).scores
    assert set(scores["forget"].generated) == {"a"}
