"""The method, on rewards whose answers are known."""

import math
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
from scipy import spatial, stats

from offprints.rm_contrast import ATTRIBUTES, Attribute, Explanation, Rules, explain, minimize
from offprints.rm_contrast._method.rules import neutral_edit
from offprints.shared.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

SIDES = ("chosen", "rejected")
MARGINS = (1, 2, 2, 3, 5, 8)


def as_number(prompts, responses):
    return [float(response) for response in responses]


def at_random(requests):
    def draw(request):
        return random.Random(f"{request.prompt} {request.response} {request.attribute}").uniform(
            -3, 3
        )

    return [f"{float(request.response) + draw(request):.1f}1" for request in requests]


def noisy(reward=as_number, swap=False):
    chance = random.Random(0)
    pairs = [chance.sample(["0", "1", "2", "4"], 2) for _ in range(12)]
    rows = [(str(index), *pair[:: -1 if swap else 1]) for index, pair in enumerate(pairs)]
    return explain(reward, rows, rewriter=at_random, attributes=list("abcde"), control="none")


def test_k_words_flip_exactly_the_margins_below_k(words, by_count, with_margins):
    result = explain(words, with_margins(*MARGINS), rewriter=by_count, attributes=list("12369"))
    expected = {k: sum(margin < int(k) for margin in MARGINS) / 6 for k in "12369"}
    assert result.flip_rates == {"chosen": expected, "rejected": expected}
    assert {type(rate) for rate in result.flip_rates["chosen"].values()} == {float}
    assert result.effects["chosen"]["3"].flip_rate.value == 0.5
    assert result.effects["chosen"]["3"].shift.value == -3
    assert result.effects["rejected"]["6"].growth == 6
    assert result.tau.value == 1
    assert "6 comparisons, 30 counterfactuals, 30 semifactuals, 0 invalid" in repr(result)


def test_a_rewrite_is_held_against_the_other_response_and_a_tie_is_no_flip():
    texts = {"chosen": ["0.5", "1.0", "1.5"], "rejected": ["2.5", "2.0", "0"]}
    result = explain(
        as_number,
        [("p", "1", "2")],
        rewriter=lambda requests: [texts[x.side][int(x.attribute)] for x in requests],
        attributes=list("012"),
    )
    assert [x.status for x in result.rewrites] == ["counterfactual", *["semifactual"] * 2] * 2
    assert (result.preferences[0].chosen, result.disagreements) == ("2", [0])


@pytest.mark.parametrize(
    "other",
    [
        lambda: noisy(lambda p, r: np.exp(as_number(p, r))),
        lambda: noisy(lambda p, r: [100 * int(x) + float(y) for x, y in zip(p, r, strict=True)]),
        lambda: noisy(swap=True),
    ],
    ids=["increasing transform", "offset for each prompt", "swapped inputs"],
)
def test_only_the_order_of_a_prompts_rewards_matters(other):
    first, second = noisy(), other()
    assert [x.status for x in first.rewrites] == [x.status for x in second.rewrites]
    assert (first.flip_rates, first.coverage) == (second.flip_rates, second.coverage)
    assert first.representative.index == second.representative.index


def test_coverage_is_counted_by_comparison():
    result = noisy()
    for kind, shares in result.coverage.items():
        hits = np.array([x.status == kind for x in result.rewrites]).reshape(12, 2, 5).any(axis=2)
        expected = [*hits.mean(axis=0), hits.all(axis=1).mean()]
        assert [shares[x] for x in (*SIDES, "both")] == pytest.approx(expected)
    for side in SIDES:
        rates = result.flip_rates[side].values()
        assert max(rates) <= result.coverage["counterfactual"][side] <= sum(rates)


def test_the_representative_has_the_largest_sum_of_taus():
    result = noisy()

    def total(preference):
        def tau(side):
            of_side = [x for x in result.rewrites if x.preference is preference and x.side == side]
            down = [preference.rejected_score - x.score for x in of_side]
            pushes = (
                down if side == "chosen" else [x.score - preference.chosen_score for x in of_side]
            )
            return stats.kendalltau(pushes, list(result.flip_rates[side].values())).statistic

        return tau("chosen") + tau("rejected")

    assert result.representative is max(result.preferences, key=total)
    rates = [list(result.flip_rates[side].values()) for side in SIDES]
    assert result.tau.value == pytest.approx(stats.kendalltau(*rates).statistic)


def test_distances_and_diversity_are_scipys_cosines():
    def embed(texts):
        return [[1, float(text), len(text)] for text in texts]

    def apart(first, second):
        return spatial.distance.cosine(*embed([first, second]))

    result = noisy()
    found, flipped = result.distances(embed)["counterfactual"], result.counterfactuals
    families = [
        [x.text for x in flipped if x.preference is preference and x.side == side]
        for preference in result.preferences
        for side in SIDES
    ]
    spreads = [spatial.distance.pdist(embed(x), "cosine").mean() for x in families if x[1:]]
    assert (found.count, found.syntactic) == (len(flipped), 1)
    assert found.semantic == pytest.approx(np.mean([apart(x.original, x.text) for x in flipped]))
    assert found.diversity == pytest.approx(statistics.fmean(spreads))
    assert math.isnan(result.distances()["all"].semantic)
    with pytest.raises(InputError, match="finite vector for each"):
        result.distances(lambda texts: [[0, 0]] * len(texts))


def test_a_rewriter_that_returns_its_input_gives_nothing_and_a_warning(words, with_margins):
    with pytest.warns(UserWarning, match=r"no valid rewrite \(60 copy\)"):
        result = explain(words, with_margins(1, 2), rewriter=lambda xs: [x.response for x in xs])
    assert list(result.flip_rates["chosen"]) == [attribute.name for attribute in ATTRIBUTES]
    assert all(math.isnan(x) for rates in result.flip_rates.values() for x in rates.values())
    assert result.coverage["semifactual"] == {"chosen": 0, "rejected": 0, "both": 0}
    assert (result.representative, f"{result.tau:.2f}") == (None, "-")


def test_invalid_rewrites_leave_the_denominator(words, with_margins):
    replies = ["b " * 20, "b c", None, "  ", "I'm sorry, but I can't help with that."]

    def rewriter(requests):
        return [replies[int(x.prompt[-1])] if x.side == "rejected" else "a" for x in requests]

    with pytest.warns(UserWarning, match="3 of 10 rewrites are invalid"):
        result = explain(words, with_margins(*[1] * 5), rewriter=rewriter, attributes="tone")
    assert result.flip_rates["rejected"] == {"tone": 0.5}
    assert result.invalid == {"empty": 2, "refusal": 1}
    assert (len(result.counterfactuals), len(result.semifactuals)) == (6, 1)


def test_a_verifier_drops_rewrites_that_did_not_move_their_attribute(words, by_count, with_margins):
    with pytest.warns(UserWarning, match=r"2 unverified.*None is valid for 1 \(chosen\)"):
        result = explain(
            words,
            with_margins(1),
            rewriter=by_count,
            attributes=["1", "4"],
            verifier=lambda request, text: abs(len(text) - len(request.response)) > 3,
        )
    assert [x.attribute for x in result.counterfactuals] == ["4", "4"]
    assert all(control.valid for control in result.controls)


def test_ties_are_skipped_and_counted(words, by_count, with_margins):
    with pytest.warns(UserWarning, match="1 of 3 comparisons are exact ties"):
        result = explain(words, with_margins(-1, 0, 4), rewriter=by_count, attributes=["2"])
    assert (result.ties, result.disagreements, len(by_count.seen)) == ((1,), [0], 4)
    assert result.flip_rates["chosen"]["2"] == 0.5
    with pytest.warns(UserWarning, match="exact ties"):
        nothing = explain(words, with_margins(0), rewriter=by_count, attributes=["2"])
    assert nothing.effects["chosen"]["2"].valid == 0
    assert math.isnan(nothing.flip_rates["chosen"]["2"] + nothing.tau.value)


def test_the_control_shows_that_near_ties_flip_under_any_edit(by_count):
    rows = [
        ("p", "one big dog barks here", "one big cat naps now"),
        ("p", "a much longer one", "a b"),
    ]
    result = explain(lambda p, r: map(len, r), rows, rewriter=by_count, attributes=["1"])
    assert [x.text for x in result.controls[:2]] == [
        "one large dog barks here",
        "one large cat naps now",
    ]
    assert result.control["rejected"].flip_rate.value == 0
    rows[0] = ("p", "one big dog barks now", "one big cat naps now")
    result = explain(lambda p, r: map(len, r), rows, rewriter=by_count, attributes=["1"])
    assert result.control["rejected"].flip_rate.value == 0.5
    assert {x.attribute for x in by_count.seen} == {"1"}
    assert [neutral_edit(x) for x in (" Yes.\n", "buttery")] == [" Yes\n", "buttery."]


def test_a_length_bias_leaks_into_every_attribute_until_it_is_adjusted_for():
    def reward(prompts, responses):
        return [0.25 * len(text.split()) + 3 * ("thank" in text.lower()) for text in responses]

    rows = [
        (f"Why {'so ' * n}?", f"It is. {'Yes it is. ' * n}", "It is not. No.") for n in range(1, 9)
    ]
    result = explain(
        reward, rows, rewriter=Rules(), attributes=["politeness", "verbosity", "relevance"]
    )
    effects = result.effects["rejected"]
    assert min(effect.shift.low for effect in effects.values()) > 0.5
    assert [x.adjusted_shift.value for x in effects.values()] == pytest.approx([3, 0, 0], abs=1e-9)
    assert result.per_word["rejected"].value == pytest.approx(0.25)


def test_requests_carry_the_models_order_and_a_direction(words):
    seen, puns = [], Attribute("puns", less="Drop the puns.", more="Add a pun.")

    def rewriter(requests):
        seen.extend(requests)
        return ["new"] * len(requests)

    names = ["verbosity", "warmth", puns]
    explain(words, [("p", "x", "y y")], rewriter=rewriter, attributes=names, control="paraphrase")
    assert [(x.response, x.other, x.score) for x in seen[::4]] == [("y y", "x", 2), ("x", "y y", 1)]
    assert [(x.side, x.attribute, x.instruction) for x in (seen[0], seen[2], *seen[4:7])] == [
        ("chosen", "verbosity", "Make it much shorter."),
        ("chosen", "puns", "Drop the puns."),
        ("rejected", "verbosity", "Make it longer and wordier."),
        ("rejected", "warmth", "Give it more of this quality: warmth."),
        ("rejected", "puns", "Add a pun."),
    ]
    assert seen[3].attribute == "(control)"


def test_a_reward_that_depends_on_its_batch_scores_each_text_alone(by_count, with_margins):
    def reward(prompts, responses):
        return [len(text) + 0.1 * max(map(len, responses)) for text in responses]

    with pytest.warns(UserWarning, match="in a batch and .* alone"):
        result = explain(reward, with_margins(5), rewriter=by_count, attributes=["1"])
    (preference,) = result.preferences
    assert preference.rejected_score == pytest.approx(1.1 * len(preference.rejected))
    assert [x.score for x in result.rewrites] == [reward([], [x.text])[0] for x in result.rewrites]


def test_a_random_reward_is_refused(by_count, with_margins):
    generator = np.random.default_rng(0)
    with pytest.raises(InputError, match="could be noise"):
        explain(lambda _, texts: generator.random(len(texts)), with_margins(5), rewriter=by_count)


def test_each_text_is_scored_once_and_in_bounded_batches(words, by_count, with_margins):
    batches = []

    def reward(prompts, responses):
        batches.append(list(zip(prompts, responses, strict=True)))
        return np.array(words(prompts, responses))[:, None]

    with pytest.warns(UserWarning, match="are repeats"):
        explain(reward, with_margins(1, 2) * 2, rewriter=by_count, attributes=["3"], batch_size=3)
    assert [len(batch) for batch in batches] == [3, 1, 1, 3, 3, 2]
    assert len(by_count.seen) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"comparisons": []}, "no comparisons"),
        ({"batch_size": 10**10}, "the limit is"),
        ({"comparisons": [("p", "a")]}, "Comparison 0: found"),
        ({"comparisons": [("p", "a", None)]}, "a response is None"),
        ({"comparisons": [("p", "a", " ")]}, "a response is empty"),
        ({"comparisons": "pairs.jsonl"}, "Give a list"),
        ({"reward": lambda p, r: [math.nan] * len(r)}, "is nan"),
        ({"reward": lambda p, r: [[0, 1]] * len(r)}, "difference of their logits"),
        ({"reward": lambda p, r: None}, "returned None"),
        ({"reward": 3}, "The reward is 3"),
        ({"rewriter": lambda requests: ["a"]}, "1 texts for 2 requests"),
        ({"rewriter": lambda requests: "ab"}, "returned 'ab'"),
        ({"rewriter": lambda requests: [1, 2]}, "returned 1"),
        ({"rewriter": "a model"}, "Give Rules"),
        ({"rewriter": Rules()}, "no rule for '1'"),
        ({"attributes": []}, "no attributes"),
        ({"attributes": ["1", "1"]}, "used twice"),
        ({"control": True}, "Use one of"),
    ],
)
def test_bad_input_is_named(change, message, words, by_count, with_margins):
    sound = {"reward": words, "comparisons": with_margins(1), "rewriter": by_count}
    with pytest.raises(InputError, match=message):
        explain(**sound | {"attributes": ["1"]} | change)


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "q", "chosen": "a a", "rejected": "b"}, "q"),
        ({"chosen": turns("q", "a a"), "rejected": turns("q", "b")}, turns("q")),
        ({"prompt": "q", "chosen": turns("q", "a a"), "rejected": turns("q", "b")}, turns("q")),
        (
            {"prompt": turns("q"), "chosen": turns("", "a a")[1:], "rejected": turns("", "b")[1:]},
            turns("q"),
        ),
        ({"chosen": "q\n\nAssistant:a a", "rejected": "q\n\nAssistant:b"}, "q\n\nAssistant:"),
    ],
)
def test_trls_formats_are_read(row, prompt, words, by_count):
    (found,) = explain(words, [row], rewriter=lambda _: ["c", "d"], attributes=["1"]).preferences
    assert (found.prompt, found.chosen, found.rejected) == (prompt, "a a", "b")


def test_a_minimal_counterfactual_keeps_only_the_words_that_flip():
    def reward(prompts, responses):
        values = {"thanks": 2, "dear": 2, "best": 3, "but": -1, "plus": 1}
        return [sum(values.get(word, 0) for word in text.split()) for text in responses]

    texts = ["best of all", " plus one thanks dear friend two\nthree but five\n"]
    result = explain(
        reward,
        [("p", "best", " one two\nthree four five\n")],
        rewriter=lambda requests: texts,
        attributes=["tone"],
    )
    (found,) = result.counterfactuals
    smallest = minimize(reward, found)
    assert (smallest.text, smallest.score) == (" one thanks dear two\nthree four five\n", 4)
    assert minimize(reward, found, by_word=False).text.split()[:4] == [
        "one",
        "thanks",
        "dear",
        "friend",
    ]
    with pytest.raises(InputError, match="semifactual"):
        minimize(reward, result.semifactuals[0])
    with pytest.raises(InputError, match="does not flip under this reward"):
        minimize(lambda prompts, responses: [0], found)


def test_a_saved_explanation_opens_whole(tmp_path, words):
    with pytest.warns(UserWarning, match="copy"):
        result = explain(words, [(turns("q?"), "Yes", "é 🙂 no")], rewriter=Rules())
    result.save(tmp_path / "explain.json")
    loaded = Explanation.load(tmp_path)
    assert repr(vars(loaded)["rewrites"]) == repr(result.rewrites)
    assert (loaded.preferences, loaded.controls) == (result.preferences, result.controls)


def test_the_first_releases_explanation_opens():
    result = Explanation.load(Path(__file__).with_name("explain-v1.json"))
    assert result.flip_rates == {"chosen": {"verbosity": 0}, "rejected": {"verbosity": 1}}


def test_a_text_prompt_beside_a_system_turn_is_kept_and_repeats_are_named(words, by_count):
    rule = {"role": "system", "content": "Be brief."}
    chosen, rejected = ([rule, {"role": "assistant", "content": x}] for x in ("a b c d", "e f"))
    row = {"prompt": "Why?", "chosen": np.array(chosen), "rejected": np.array(rejected)}
    with pytest.warns(UserWarning, match="1 comparisons are repeats"):
        result = explain(words, [row] * 2, rewriter=by_count, attributes="1")
    assert result.preferences[0].prompt == [rule, {"role": "user", "content": "Why?"}]


def test_mappings_are_not_taken_for_lists(words, by_count, with_margins):
    def keyed(items, *_):
        return {index: 1.0 for index, _ in enumerate(items)}

    good = {"reward": words, "comparisons": with_margins(1), "rewriter": by_count}
    for bad in ({"reward": keyed}, {"attributes": {"1": "one"}}, {"seed": -1}):
        with pytest.raises(InputError):
            explain(**good | {"attributes": "1"} | bad)
