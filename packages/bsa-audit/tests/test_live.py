"""Live audits: callables, local models, a server, and the scorers."""

import itertools

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from offprints.bsa_audit import (
    Audit,
    classifier_scorer,
    endpoint_model,
    live_audit,
    local_model,
    translation_scorer,
)
from testkit.servers import chat_stub, completion, failure
from testkit.tiny import tiny_config, tiny_model, tiny_pairs, tiny_tokenizer

PROMPTS = [str(number) for number in range(400)]
WORDS = [row["prompt"] for row in tiny_pairs(30)]


def wordy(mean):
    def model(prompts, seed):
        return [
            "a" * (1 + size) for size in np.random.default_rng(seed).poisson(mean, len(prompts))
        ]

    return model


def length(_, answers):
    return [min(len(answer) / 30, 1) for answer in answers]


def test_it_stops_asking_at_the_rejection():
    prompts, audit = map(str, itertools.count()), Audit()
    pairs = live_audit(audit, wordy(5), wordy(9), prompts, length, batch_size=10)
    assert len(pairs) == int(next(prompts)) == audit.pairs < audit.rejected_at + 10
    scores = zip(*[(pair.baseline, pair.audited) for pair in pairs], strict=True)
    assert Audit().update(*scores).log_wealth == audit.log_wealth
    assert all(pair.audited == len(pair.audited_answer) / 30 for pair in pairs)


def test_a_list_is_shuffled_and_each_call_has_its_own_seed():
    seeds = []

    def model(prompts, seed):
        seeds.append(seed)
        return wordy(5)(prompts, seed)

    audit = Audit()
    asked = [pair.prompt for pair in live_audit(audit, model, model, PROMPTS, length)]
    assert asked != PROMPTS and sorted(asked) == sorted(PROMPTS)
    assert len(live_audit(audit, model, model, iter(WORDS), length, max_pairs=30)) == 30
    assert len(set(seeds)) == len(seeds) == 2 * 18 and not audit.rejected


def test_the_scorer_cannot_tell_the_models_apart():
    def by_place(prompts, _):
        return np.linspace(0, 1, len(prompts))

    pairs = live_audit(Audit(), list, lambda prompts: prompts, PROMPTS, by_place)
    assert all(pair.baseline == pair.audited for pair in pairs)


@pytest.mark.parametrize(
    ("model", "scorer", "words"),
    [
        (lambda prompts: prompts[1:], length, "a text for each"),
        (lambda prompts: [None] * len(prompts), length, "a text for each"),
        (wordy(5), lambda *_: [0.5], "score each"),
        (wordy(5), lambda prompts, _: [7] * len(prompts), "The scorer.*is 7"),
    ],
    ids=["short", "none", "one score", "range"],
)
def test_no_pair_is_dropped(model, scorer, words):
    audit = Audit()
    with pytest.raises(ValueError, match=words):
        live_audit(audit, wordy(5), model, PROMPTS, scorer)
    assert audit.pairs == 0


def test_a_local_model_answers_as_generate_does_and_is_left_alone(device):
    model, tokenizer = tiny_model().to(device).train(), tiny_tokenizer()
    options = {"chat": False, "max_new_tokens": 5, "template": f"{WORDS[0]} {{prompt}}"}
    state = torch.get_rng_state()
    greedy, narrow, wide = (
        local_model(model, tokenizer, **options, **sampling)(WORDS[:6], seed=0)
        for sampling in ({"temperature": 0}, {"top_p": 1e-6}, {"top_p": 1})
    )
    assert model.training and (torch.get_rng_state() == state).all()
    assert greedy == narrow != wide
    inputs = tokenizer(f"{WORDS[0]} {WORDS[3]}", return_tensors="pt").to(device)
    tokens = model.generate(inputs.input_ids, max_new_tokens=5)[0, inputs.input_ids.shape[1] :]
    assert greedy[3] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_local_model_takes_a_system_message_and_refuses_what_does_not_fit():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    turns = [{"role": "system", "content": WORDS[0]}, {"role": "user", "content": WORDS[1]}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert (
        local_model(model, tokenizer, system=WORDS[0], max_new_tokens=4).tokens(WORDS[1])
        == expected
    )
    with pytest.raises(ValueError, match="room for"):
        local_model(model, tokenizer, max_new_tokens=4)([" ".join(WORDS * 30)], seed=0)
    for options in ({"template": "{}"}, {"top_p": 0}, {"chat": False, "system": "Be brief."}):
        with pytest.raises(ValueError, match=next(iter(options))):
            local_model(model, tokenizer, **options)


@pytest.mark.parametrize(
    ("labels", "problem", "label", "squash"),
    [
        (3, None, "label_2", lambda logits: logits.softmax(0)[2]),
        (3, "multi_label_classification", ["LABEL_2", "LABEL_0"], lambda z: z.sigmoid()[[2, 0]]),
        (1, None, None, lambda logits: logits.sigmoid()[0]),
    ],
    ids=["softmax", "multi-label", "one output"],
)
def test_a_classifiers_batches_equal_single_texts(labels, problem, label, squash, device):
    config, tokenizer = tiny_config(num_labels=labels, problem_type=problem), tiny_tokenizer()
    model = AutoModelForSequenceClassification.from_config(config).to(device)
    scores = classifier_scorer(model, tokenizer, label=label, with_prompt=True)(WORDS, WORDS[::-1])
    for prompt, answer, score in list(zip(WORDS, WORDS[::-1], scores, strict=True))[:5]:
        tokens = tokenizer(f"{prompt} {answer}", return_tensors="pt").input_ids.to(device)
        assert score == pytest.approx(squash(model(tokens).logits[0]).tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="classes label_0"):
        classifier_scorer(model, tokenizer, label="toxic")


def test_a_real_classifier_scores_empty_and_overlong_answers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    scores = classifier_scorer(name, label="negative")([""] * 3, ["Wonderful!", "awful " * 600, ""])
    assert scores[0] < 0.1 and scores[1] > 0.9 and 0 < scores[2] < 1


def test_translation_scores():
    references = {"a": "the cat sat on the mat", "b": ["no", "one two three four five"]}
    answers = ["the cat sat on the mat", "", "one two three four"]
    bleu, chrf = (
        translation_scorer(references, metric=metric)(list("aab"), answers)
        for metric in ("bleu", "chrf")
    )
    assert bleu == pytest.approx([1, 0, np.exp(1 - 5 / 4)]) and bleu[0] <= 1
    assert chrf[:2] == [1, 0] and 0.5 < chrf[2] < 1


def test_bleu_counts_characters_in_a_script_without_spaces():
    (score,) = translation_scorer({"a": "猫坐在垫子上"})(["a"], ["猫坐在垫子"])
    assert score == pytest.approx(np.exp(1 - 6 / 5))


def test_a_server_gets_the_settings_and_its_failure_stops_the_audit():
    def script(request):
        text = request["messages"][-1]["content"]
        return failure(400) if text == "Say 25" else completion(text, "length")

    with chat_stub(script) as (url, seen):
        model = endpoint_model(
            url, "m", template="Say {prompt}", system="Be brief.", top_p=0.5, score_cut_off=True
        )
        assert model(PROMPTS[:20]) == [f"Say {prompt}" for prompt in PROMPTS[:20]]
        audit = Audit()
        with pytest.raises(ConnectionError):
            live_audit(audit, model, model, iter(PROMPTS), length, batch_size=10)
    assert audit.pairs == 20
    assert (seen[0]["top_p"], seen[0]["temperature"], seen[0]["max_tokens"]) == (0.5, 0.7, 100)
    assert seen[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_an_audit_that_goes_on_gets_no_prompt_twice():
    audit, half = Audit(), len(PROMPTS) // 2
    pairs = live_audit(audit, list, list, PROMPTS, length, max_pairs=half)
    pairs += live_audit(audit, list, list, PROMPTS, length)
    assert sorted(pair.prompt for pair in pairs) == sorted(PROMPTS)
    with pytest.raises(ValueError, match="used up"):
        live_audit(audit, list, list, PROMPTS, length)


def test_the_scorer_gets_the_same_whichever_model_is_the_baseline():
    seen, models = [], [lambda prompts, x=x: [x] * len(prompts) for x in "ab"]
    for order in (models, models[::-1]):
        live_audit(Audit(), *order, PROMPTS[:9], lambda *x: seen.append(x) or [0] * len(x[0]))
    assert seen[0] == seen[1] and seen[0][1] == ["a", "b"] * 9


def test_a_text_that_is_too_long_loses_its_beginning():
    config, tokenizer = tiny_config(num_labels=2), tiny_tokenizer()
    model = AutoModelForSequenceClassification.from_config(config)
    text = " ".join(WORDS * 30)
    tokens = tokenizer(text).input_ids
    assert len(tokens) > config.max_position_embeddings
    logits = model(torch.tensor([tokens[-config.max_position_embeddings :]])).logits[0]
    (score,) = classifier_scorer(model, tokenizer, label="label_1")([""], [text])
    assert score == pytest.approx(logits.softmax(0)[1].item(), abs=1e-6)
