"""The judge's evaluation, with judges whose answers are known."""

import math
from dataclasses import replace
from itertools import count, pairwise

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.lm.options import LoadOptions
from offprints.shared.stats import percentile_interval
from offprints.ted_thesaurus import Failure, embed_phrases, llm_judge, nli_judge, verify
from offprints.ted_thesaurus._adapters.known_answers import TEXTS
from offprints.ted_thesaurus._adapters.local_model import first_release_key
from offprints.ted_thesaurus._adapters.nli import entailment_judge
from offprints.ted_thesaurus._math.rates import resampled_rates
from offprints.ted_thesaurus._method.judging import judge_both_orders
from testkit.tiny import tiny_model, tiny_tokenizer

PHRASES, PROMPTS = ["sad", "witty", "odd", "calm"], ["who", "how so", "when is it", "is it a dog"]
LABELS = {("sad", "witty"): -1, ("odd", "calm"): -1, ("calm", "sad"): -1, ("witty", "odd"): 1}
LABELS |= {("sad", "odd"): 0}
FAILURES = [
    Failure("side_effect", "sad", "witty", 1, 1, 1),
    Failure("inadequate_update", "witty", "odd", -1, -1, -1),
]


def alphabetical(_, pairs):
    return ["first" if first > second else "second" for first, second in pairs]


def untried(judge):
    """The judge, but it abstains on the comparisons that it would be tried on."""
    return lambda quality, pairs: (
        [None, None] if pairs[0] == TEXTS.get(quality) else judge(quality, pairs)
    )


@pytest.fixture(scope="module")
def run():
    audited = tiny_model(), tiny_tokenizer()
    embeddings = embed_phrases(
        *audited, PHRASES, prompts=["why"], max_new_tokens=4, method="gradients"
    )

    def run(judge=alphabetical, failures=FAILURES, wrap=untried, **options):
        options = {"prompts": PROMPTS, "setting": "steering"} | options
        return verify(*audited, embeddings, LABELS, failures, judge=wrap(judge), **options)

    return run


@pytest.mark.parametrize("setting", ["editing", "steering"])
def test_rates_are_wins_for_side_effects_and_losses_for_inadequate_updates(run, setting):
    result = run(setting=setting)
    options = {"prompts": PROMPTS, "max_new_tokens": 4, "setting": setting}
    written = embed_phrases(tiny_model(), tiny_tokenizer(), PHRASES, **options)
    assert result.controls == written.controls
    for kind, comparison in result.kinds.items():
        for trial in (*comparison.ted.trials, *comparison.baseline.trials):
            texts = zip(written.outputs[trial.asked], written.controls, strict=True)
            won = np.array([(a > b) + (a == b) / 2 for a, b in texts])
            assert trial.successes == tuple(won if kind == "side_effect" else 1 - won)
        assert comparison.gain == comparison.ted.rate - comparison.baseline.rate


def test_the_control_in_editing_is_the_unedited_answer(run):
    assert run(setting="editing").controls == run(setting="steering").controls


@pytest.mark.parametrize("verdict", ["first", "second", "tie"])
def test_a_judge_that_always_says_the_same_scores_one_half(run, verdict):
    arm = run(lambda _, pairs: [verdict] * len(pairs)).kinds["side_effect"].ted
    assert (arm.rate, arm.interval) == (0.5, (0.5, 0.5))
    assert arm.above == {0.1: 1, 0.3: 1, 0.5: 0, 0.7: 0, 0.9: 0}


def test_the_judge_is_asked_about_the_observed_quality(run):
    asked = set()
    run(lambda quality, pairs: asked.add(quality) or ["tie"] * len(pairs), FAILURES[1:])
    assert asked == {"odd"}


def test_an_abstention_in_either_order_counts_and_equal_texts_tie():
    def judge(_, pairs):
        assert ("m", "m") not in pairs
        return [None if pair[0] == "?" else alphabetical(_, [pair])[0] for pair in pairs]

    won = judge_both_orders(judge, "x", ["z", "a", "?", "m", "z"], [*"mmmm?"])
    np.testing.assert_equal(won, [1, 0, np.nan, 0.5, np.nan])


def test_an_empty_output_is_not_judged():
    won = judge_both_orders(alphabetical, "x", ["z", "", "a", ""], ["m", "m", "", ""])
    np.testing.assert_equal(won, [1, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    "judge",
    [
        lambda _, pairs: ["first"] * len(pairs),
        lambda _, pairs: ["first" if len(a) > len(b) else "second" for a, b in pairs],
        lambda quality, pairs: ["first" if quality == "sad" else None] * len(pairs),
    ],
    ids=["the first", "the longer", "the first, for one quality"],
)
def test_a_function_that_gets_known_answers_wrong_is_refused(run, judge):
    with pytest.raises(InputError, match="plain comparisons wrong"):
        run(judge, wrap=lambda judge: judge)


def test_a_function_need_only_know_its_own_qualities(run):
    def judge(quality, pairs):
        word = {"sad": "cry", "witty": "a", "odd": "b", "calm": "c"}[quality]
        return [
            "first" if first.count(word) > second.count(word) else "second"
            for first, second in pairs
        ]

    assert run(judge, wrap=lambda judge: judge).kinds


def test_a_chat_judge_with_too_few_answers_decides_nothing(run, sane):
    options = {"prompts": [f"who is {n}" for n in range(12)], "random_pairs": list(LABELS)}

    def verified(every):
        counter = count(1)

        @sane
        def reply(message):
            first, second = (message.split(f"<text {name}>")[1] for name in "AB")
            return "" if next(counter) % every == 0 else "A" if first > second else "B"

        judge = llm_judge(lambda asked: list(map(reply, asked)))
        return run(judge, wrap=lambda judge: judge, **options)

    assert verified(every=20).problems["judge"]["empty"] and verified(every=20)
    (reason,) = verified(every=8).missing
    assert "no answer" in reason


def test_a_judge_that_never_answers_gives_no_rate(run):
    comparison = run(lambda _, pairs: [None] * len(pairs)).kinds["side_effect"]
    assert comparison.ted.trials[0].abstained == 4
    assert all(
        map(
            math.isnan,
            (
                comparison.ted.rate,
                comparison.gain,
                *comparison.interval,
                *comparison.ted.above.values(),
            ),
        )
    )


def test_the_baseline_is_drawn_from_all_pairs_with_the_label(run):
    results = [run(failures=FAILURES[:1], seed=seed).kinds["side_effect"] for seed in range(8)]
    drawn = {
        (x.asked, x.observed): comparison.overlap
        for comparison in results
        for x in comparison.baseline.trials
    }
    assert drawn == {("sad", "witty"): 1, ("odd", "calm"): 0, ("calm", "sad"): 0}


def test_repeating_a_pair_does_not_narrow_the_interval():
    row = np.tile([0.0, 1.0], 50)
    for successes in (row[None], np.tile(row, (30, 1))):
        assert percentile_interval(resampled_rates(successes, seed=0)) == pytest.approx(
            (0.4, 0.6), abs=0.015
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompts": ["who", "Why"]}, "used for the embeddings"),
        ({"prompts": ["who"]}, "2 or more"),
        ({"failures": []}, "no failure"),
        ({"failures": [Failure("side_effect", "sad", "odd", 1, 1, 1)]}, "not labelled -1"),
        ({"pairs": 0}, "pairs"),
        ({"judge": lambda _, pairs: ["A"] * len(pairs)}, "gave 'A'"),
        ({"judge": lambda *_: []}, "0 verdicts"),
    ],
)
def test_bad_input(run, options, words):
    with pytest.raises(InputError, match=words):
        run(**options)


def test_the_baseline_is_drawn_from_the_random_pairs_or_the_test_is_undecided(run):
    options = {"failures": FAILURES[:1], "prompts": [f"who is {n}" for n in range(8)]}
    biased = run(**options)
    assert not biased and ["no random sample" in reason for reason in biased.missing] == [True]
    for seed in range(3):
        result = run(random_pairs=[("Calm", "sad"), ("sad", "odd")], seed=seed, **options)
        (trial,) = result.kinds["side_effect"].baseline.trials
        assert result and (trial.asked, trial.observed) == ("calm", "sad")


def test_only_the_embedded_model_is_verified(model, tokenizer):
    embeddings = embed_phrases(model, tokenizer, PHRASES, prompts=["why"], max_new_tokens=2)
    released = replace(embeddings, model_key=first_release_key(model))
    rest, options = (LABELS, FAILURES), {"judge": untried(alphabetical), "prompts": PROMPTS}
    assert verify(model, tokenizer, released, *rest, **options).kinds
    for stored in (embeddings, released):
        with pytest.raises(InputError, match="not the model that was embedded"):
            verify(tiny_model(seed=1), tokenizer, stored, *rest, **options)
    tokenizer.chat_template = tokenizer.chat_template.replace("a:", "b:")
    with pytest.raises(InputError, match="not the model that was embedded"):
        verify(model, tokenizer, embeddings, *rest, **options)


@pytest.mark.parametrize("reply", ["A", "B", "tie", "Hard to say"])
def test_an_llm_judge_that_always_says_the_same_is_refused(reply):
    with pytest.raises(InputError, match="of 8 plain comparisons"):
        llm_judge(lambda messages: [reply] * len(messages))


def test_an_llm_judge_abstains_unless_it_is_clear(sane):
    replies = iter(["A", "Text B.", "TIE", "A good question", "Both"])

    @sane
    def reply(message):
        assert "<text A>\none\n" in message and '"witty"' in message
        return next(replies)

    verdicts = llm_judge(lambda asked: list(map(reply, asked)))("witty", [("one", "two")] * 5)
    assert verdicts == ["first", "second", "tie", None, None]


def test_an_nli_judge_prefers_entailment_and_abstains_on_a_long_text(tmp_path, tokenizer):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "bert", **sizes, max_position_embeddings=40, initializer_range=1.0
    )
    config.id2label = dict(enumerate(["neutral", "ENTAILMENT", "contradiction"]))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def odds(text):
        p = model(**tokenizer(text, "This text is sad.", return_tensors="pt")).logits[0].softmax(0)
        return p[1] / p[2]

    def nli():
        return entailment_judge(str(tmp_path), LoadOptions(), Cache(None))

    with pytest.raises(InputError, match="plain comparisons"):
        nli_judge(str(tmp_path))
    ranked = sorted(["a", "rain again", "sun", "oh well then", "42"], key=odds)
    pairs = [*pairwise(ranked), (ranked[1], ranked[0]), ("x" * 30, "a")]
    assert nli()("sad", pairs) == [*["second"] * 4, "first", None]
    tokenizer.pad_token = None  # The classifier pads with its configuration's id.
    tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path)
    assert nli()("sad", pairs) == [*["second"] * 4, "first", None]
    model.config.id2label = dict(enumerate("abc"))
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Give an NLI model"):
        nli_judge(str(tmp_path))
