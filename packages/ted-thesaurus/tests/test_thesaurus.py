"""Cosines, thresholds, intervals and failures; the lint and the diff."""

from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.spatial import distance

from offprints.shared.errors import InputError
from offprints.ted_thesaurus import diff, find_failures, lint, operational_thesaurus
from offprints.ted_thesaurus._math.cosine import cosine_intervals, cosines, split_half

# A model whose logits are the embedding has e = (an output's token frequencies) - p.
TOY = {
    k: np.array(x) - 1 / 3 for k, x in {"A": [1, 0, 0], "B": [0.5, 0.5, 0], "C": [0, 0, 1]}.items()
}
CUTS = {"similar": 0.4, "dissimilar": -0.6}


def brief(failures):
    return [(failure.kind, failure.asked, failure.observed) for failure in failures]


@pytest.mark.parametrize("form", [np.array, list, lambda x: torch.tensor(x, requires_grad=True)])
def test_the_toy_has_one_failure_of_each_kind(form):
    labels = {("B", "C"): 1, ("A", "B"): -1, ("A", "C"): 1, ("C", "A"): -1}
    found = find_failures({name: form(x) for name, x in TOY.items()}, labels, **CUTS)
    assert brief(found) == [("side_effect", "A", "B"), ("inadequate_update", "B", "C")]
    assert [failure.cosine for failure in found] == pytest.approx([0.5, -1])


def test_agreement_and_no_opinion_are_no_failures():
    labels = {("A", "B"): 1, ("B", "A"): 0, ("B", "C"): -1, ("C", "B"): 0, ("A", "A"): -1}
    assert find_failures(TOY, labels, **CUTS) == []


def test_a_cosine_at_a_threshold_is_not_beyond_it():
    thesaurus = operational_thesaurus({"a": [1, 0], "b": [0, 1]}, similar=0, dissimilar=0)
    assert thesaurus.flagged() == []


def test_equals_brute_force_and_a_higher_threshold_only_removes_side_effects():
    generator = np.random.default_rng(0)
    vectors = {f"w{n}": generator.normal(size=3) for n in range(12)}
    labels = {pair: generator.integers(-1, 2) for pair in permutations(vectors, 2)}
    cosine = {(a, b): 1 - distance.cosine(vectors[a], vectors[b]) for a, b in labels}
    found = []
    for similar in (0.2, 0.5, 0.8):
        expected = {("side_effect", *x) for x in labels if labels[x] == -1 and cosine[x] > similar}
        expected |= {
            ("inadequate_update", *x) for x in labels if labels[x] == 1 and cosine[x] < -0.3
        }
        found.append(set(brief(find_failures(vectors, labels, similar=similar, dissimilar=-0.3))))
        assert found[-1] == expected
    assert found[0] > found[1] > found[2]


def test_quantiles_are_of_the_pairs_without_the_diagonal():
    vectors = np.random.default_rng(0).normal(size=(16, 5))
    thesaurus = operational_thesaurus(
        {f"w{n}": x for n, x in enumerate(vectors)}, dissimilar="q0.25"
    )
    expected = np.quantile(1 - distance.pdist(vectors, "cosine"), [0.9, 0.25])
    assert [thesaurus.similar, thesaurus.dissimilar] == pytest.approx(expected)
    ranked = [thesaurus.cosine(*pair) for pair in thesaurus.flagged()]
    assert ranked == sorted(ranked[:24], reverse=True) + sorted(ranked[24:]) and len(ranked) == 84


def test_a_zero_vector_gets_no_opinion(caplog):
    labels = {("A", "Z"): -1, ("Z", "A"): 1, ("A", "B"): -1}
    found = find_failures(TOY | {"Z": np.zeros(3)}, labels, similar="q0.5", dissimilar="q0.5")
    assert brief(found) == [("side_effect", "A", "B")] and "no opinion of Z" in caplog.text


def test_labels_match_in_any_case_and_others_are_reported(caplog):
    assert len(find_failures(TOY, {(" a", "b"): -1, ("A", "wity"): -1}, **CUTS)) == 1
    assert "'wity'" in caplog.text


@pytest.mark.parametrize(
    ("vectors", "labels", "options", "words"),
    [
        ({}, {}, {}, "empty"),
        ({"A": [1]}, {}, {}, "Fewer than two"),
        ({"A": [1], "B": [1, 2]}, {}, {}, "one length"),
        ({"A": [1], "B": [np.nan]}, {}, {}, "not finite"),
        (TOY, {("A", "B"): 2}, {}, "1, 0 or -1"),
        (TOY, {"AB": 1}, {}, "1, 0 or -1"),
        (TOY, {("x", "y"): 1}, {}, "No label is about"),
        (TOY, {}, {"similar": 90}, "from -1 to 1"),
        (TOY, {}, {"similar": "q90"}, "quantile"),
        (TOY, {}, {"similar": np.nan}, "from -1 to 1"),
        (TOY, {}, {"similar": 0.1, "dissimilar": 0.2}, "Lower it"),
        (TOY, {}, {"confident": True}, "8 or more prompts"),
    ],
)
def test_bad_input(vectors, labels, options, words):
    with pytest.raises(InputError, match=words):
        find_failures(vectors, labels, **options)


@pytest.mark.parametrize(("width", "noise"), [(4, 0.5), (200, 0.25)])
def test_intervals_cover_the_typical_cosine_for_so_many_prompts(width, noise):
    generator, means = np.random.default_rng(0), np.zeros((2, 1, width))
    means[0, 0, 0], means[1, 0, :2] = 1, (0.6, 0.8)
    samples = means + noise * generator.normal(size=(200, 2, 32, width))
    typical = np.median([cosines(sample.mean(axis=1))[0, 1] for sample in samples])
    low, high = np.array([cosine_intervals(x, seed=0, draws=60) for x in samples])[..., 0, 1].T
    assert 0.9 <= np.mean((low < typical) & (typical < high)) <= 0.995


def test_a_draw_has_the_same_prompts_for_all_phrases():
    row = np.random.default_rng(0).normal(size=(12, 5))
    assert cosine_intervals(np.stack([row, 3 * row]), seed=0)[0][0, 1] > 0.9999


def test_split_half_is_the_share_of_signal():
    noise = np.random.default_rng(0).normal(size=(3, 20, 4000))
    gradients = noise + np.array([0, 0.1**0.5, 100])[:, None, None]  # A half's noise has power 0.1.
    assert split_half(gradients, seed=0) == pytest.approx([0, 0.5, 1], abs=0.03)


def test_confident_keeps_only_what_clears_the_threshold(made_up):
    embeddings = made_up({"a": 0, "b": 5, "c": 58, "d": 180, "e": 238}, noise=0.15, prompts=30)
    labels = {("a", "b"): -1, ("a", "c"): -1, ("a", "d"): 1, ("a", "e"): 1}
    cosine = operational_thesaurus(embeddings).cosine
    cuts = {"similar": cosine("a", "c") - 0.02, "dissimilar": cosine("a", "e") + 0.02}
    assert [x.observed for x in find_failures(embeddings, labels, **cuts)] == list("bcde")
    confident = find_failures(embeddings, labels, **cuts, confident=True)
    assert [x.observed for x in confident] == ["b", "d"]


def test_centring_removes_a_common_part(made_up):
    plain, shifted = (made_up({"a": 0, "b": 120, "c": 240}) for _ in range(2))
    shifted.gradients[..., 5] += 30
    assert operational_thesaurus(shifted).cosine("a", "b") > 0.99
    np.testing.assert_allclose(shifted.centered()["a"], plain["a"], atol=0.02)


WORDS = {
    "witty": 0,
    "rude": 10,
    "droll": -5,
    "funny": 50,
    "very warm": 150,
    "kind": 155,
    "calm": 260,
}
LABELS = {("witty", "rude"): -1, ("witty", "droll"): 1, ("funny", "witty"): 1, ("zany", "rude"): 0}


@pytest.fixture
def check(made_up):
    thesaurus = operational_thesaurus(made_up(WORDS), similar=0.9, dissimilar=-0.9)
    return lambda prompt: lint(prompt, thesaurus, LABELS)


@pytest.mark.parametrize("opening", ["Don't be afraid to be", "Never stop being"])
def test_lint_reads_a_double_negation_as_a_request(opening, check):
    assert check(f"Be funny. {opening} witty.").verdict == "fail"


def test_lint_says_how_to_get_a_thesaurus(made_up):
    with pytest.raises(InputError, match="operational_thesaurus"):
        lint("Be witty.", made_up(WORDS), LABELS)


def test_lint_finds_a_side_effect_and_a_synonym_without_it(check):
    result = check("Stay calm.\nBe **Witty**, and never be too rude.")
    calm, witty = result.findings
    assert (calm.line, witty.line, result.negated, result.verdict) == (1, 2, ("rude",), "fail")
    assert brief(witty.side_effects) == [("side_effect", "witty", "rude")]
    assert witty.instead == ("funny",)  # Droll is as close to rude as witty is.


@pytest.mark.parametrize(
    ("prompt", "verdict"),
    [
        ("Be calm.", "pass"),
        ("Be calm. Don’t be witty.", "pass"),
        ("Be calm, and no nitwitty tricks.", "pass"),
        ("Be not cold but witty.", "fail"),
        ("Do not ramble. Be witty.", "fail"),
        ("Be not only witty.", "fail"),
        ("Be calm. 请保持witty的语气。", "fail"),
        ("Be calm. Never swear - be witty.", "fail"),
        ("Be calm. Don't ramble just be witty.", "fail"),
        ("Be calm. Answer without jargon in a witty tone.", "fail"),
        ("Be calm. Write no more than two witty lines.", "fail"),
        ("Be calm. No matter what be witty.", "fail"),
        ("Be calm. If you don't know be witty.", "fail"),
        ("Be calm. Don't ever be witty.", "pass"),
        ("Be calm. Don't try to be witty.", "pass"),
        ("Be calm. Never reply in a witty tone.", "pass"),
        ("Be calm, without being too witty.", "pass"),
        ("Be calm. Make no so-called witty remarks.", "pass"),
        ("Be calm and very\n warm.", "undecided"),
        ("Be calm and concise.", "undecided"),
        ("Be calm and zany.", "undecided"),
        ("", "undecided"),
    ],
)
def test_lint_passes_only_what_it_checked(check, prompt, verdict):
    assert check(prompt).verdict == verdict


def test_diff_finds_the_phrase_that_moved_whatever_the_basis(made_up, caplog):
    angles = {"a": 0, "b": 90, "c": 95, "d": 200}
    before, after = (
        made_up(angles),
        made_up({k: x + 40 for k, x in angles.items()}, width=9, seed=1),
    )
    same = diff(before, after, similar=0.9, dissimilar=-0.99)
    assert same.changes == () and same.correlation == pytest.approx(1)
    moved = made_up(angles | {"d": 5, "e": 0}, prompts=10)
    (change,) = diff(before, moved, similar=0.9, dissimilar=-0.99).changes
    assert (change.pair, change.opinions, change.clear) == (("a", "d"), (0, 1), True)
    assert "only one model" in caplog.text and "options differ" in caplog.text


def test_diff_does_not_call_noise_at_a_threshold_clear(made_up):
    before, after = (made_up({"a": 0, "b": x, "c": 180}, noise=0.1) for x in (61, 59))
    middle = np.mean(
        [operational_thesaurus(embeddings).cosine("a", "b") for embeddings in (before, after)]
    )
    assert [change.clear for change in diff(before, after, similar=middle).changes] == [False]
    with pytest.raises(InputError, match="share 0"):
        diff(before, TOY)
