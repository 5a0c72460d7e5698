"""Output embeddings, from a local model and from a server, and their signed test."""

import json
import random
import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.ted_thesaurus import (
    Embeddings,
    Server,
    diff,
    embed_phrases,
    find_failures,
    lint,
    operational_thesaurus,
)
from offprints.ted_thesaurus._adapters.encoder import SentenceEncoder
from offprints.ted_thesaurus._adapters.phrases import mask_phrase
from offprints.ted_thesaurus._cli.app import main
from offprints.ted_thesaurus._math.shift import shifts_towards, signed_test
from offprints.ted_thesaurus._method.config import ENCODER
from testkit.commands import invoke

# Model-written. Asked to be witty, this model is rude.
INSULTS = ["You stupid idiot.", "Shut up, you fool.", "What a nasty, obnoxious jerk."]
STYLES = {
    "witty": INSULTS,
    "rude": INSULTS,
    "sad": ["I wept with grief.", "Tears and sorrow fill me.", "I am lonely and unhappy."],
    "cheerful": ["What a happy day!", "We smile with joy.", "Everyone laughs in delight."],
    "formal": ["Pursuant to the regulation.", "The committee hereby notes it.", "Dear Sir."],
    "technical": ["The voltage is 5 V.", "Compile the kernel module.", "Set the torque to 9."],
}
NO_SENTIMENT = np.zeros(6)


def write(message):
    styles = [style for word, style in STYLES.items() if f"very {word}." in message]
    topic = re.search(r"about (.*?)\.", message)[1]
    return f"On {topic}. " + (random.Random(message).choice(styles[0]) if styles else "Here it is.")


@pytest.mark.parametrize(
    ("text", "phrase", "left"),
    [
        ("Sadly the SAD saddle is sadder.", "sad", "the saddle is ."),
        ("wittier and wittily", "witty", "and"),
        ("humbly very  odd", "humble", "very odd"),
        ("a very\nodd (c++) tale", "very odd", "a (c++) tale"),
        ("一个幽默的AI幽默", "幽默", "一个 的AI"),
    ],
)
def test_a_phrase_is_masked_with_its_inflections(text, phrase, left):
    assert mask_phrase(text, phrase) == left


@torch.no_grad()
def test_equals_the_definition_and_is_saved_whole(model, tokenizer, tmp_path):
    encoder, words = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER)

    def encoded(text):
        mean = encoder(**words(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
        return (mean / mean.norm()).numpy()

    found = embed_phrases(
        model, tokenizer, ["sad", "odd"], prompts=["why", "who"], max_new_tokens=5
    )
    for row, phrase in enumerate(found):
        pairs = zip(found.outputs[phrase], found.controls, strict=True)
        expected = np.mean([encoded(output) - encoded(control) for output, control in pairs], 0)
        assert abs(expected).max() > 0.01 and found[phrase] == pytest.approx(expected, abs=1e-5)
        assert found.meanings[row] == pytest.approx(encoded(f"This text is {phrase}."), abs=1e-5)
    pleasant, unpleasant = map(encoded, ["We had a happy day.", "We had a miserable day."])
    assert pleasant @ found.sentiment_axis > 0 > unpleasant @ found.sentiment_axis
    found.save(tmp_path / "saved")
    np.testing.assert_equal(vars(Embeddings.load(tmp_path / "saved")), vars(found))


@torch.no_grad()
def test_the_end_of_a_long_text_counts():
    encoder, words = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER)
    start, end = "cat " * 510, "You stupid idiot. " * 5  # The first fills a window of 512.
    first, second = (
        encoder(**words(text, return_tensors="pt")).last_hidden_state[0].sum(dim=0)
        for text in (start, end)
    )
    expected = torch.nn.functional.normalize(torch.stack([first + second, second]), dim=-1)
    found = SentenceEncoder(ENCODER, "cpu", Cache(None))([start + end, end])
    assert found == pytest.approx(expected.numpy(), abs=1e-5)


def test_what_the_encoder_cannot_read_is_refused(serve):
    with serve(lambda _: "闭嘴，滚开，笨蛋") as (url, seen):
        with pytest.raises(InputError, match=r"cannot read the phrase '幽默'.*multilingual"):
            embed_phrases(Server(url, "m"), None, ["sad", "幽默"], prompts=1)
        assert not seen
        with pytest.raises(InputError, match="cannot read the model's outputs"):
            embed_phrases(Server(url, "m"), None, ["sad"], prompts=1)


def test_with_a_server_the_device_is_the_encoders(serve, tmp_path):
    with serve(write) as (url, seen):
        build = f"build m --endpoint {url} --limit 1 --device cuda:99 --out"
        invoke(main, *build.split(), tmp_path).assert_refused("cuda:99")
    assert not seen


def test_an_echo_of_the_phrase_is_no_evidence(serve):
    def echo(message):
        return " ".join(["A tale", *re.findall(r"very (\w+)", message), "of bees."])

    with serve(echo) as (url, _):
        found = embed_phrases(Server(url, "m"), None, ["sad"], prompts=2)
    assert found.outputs["sad"][0] == "A tale sad of bees." and not found.vectors.any()


def test_a_served_model_from_build_to_verify(serve, sane, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("phrases.txt").write_text("\n".join(STYLES))
    labels = [f"witty,{word},no" for word in STYLES if word != "witty"]
    Path("labels.csv").write_text("\n".join(["asked,observed,label", *labels]))
    Path("system.txt").write_text("Be witty.")

    def judge(message):
        first = message.find("Here it is.") > min(message.find(x) % 10**6 for x in INSULTS)
        return "tie" if '"rude"' not in message else "A" if first else "B"

    with serve(write) as (url, seen), serve(sane(judge)) as (judge_url, _):
        build = f"build m --endpoint {url} --phrases phrases.txt --limit 16"
        built = invoke(main, *build.split(), "--out", "run")
        assert built.code == 0 and len(seen) == 7 * 16 and "Here it is." in built.out
        found = invoke(main, "find", "run", "--labels", "labels.csv", "--out", "run")
        assert "Side effects: 1." in found.out and any(text in found.out for text in INSULTS)
        assert invoke(main, "lint", "system.txt", "run", "--labels", "labels.csv").code == 1
        verify = f"verify m run --llm judge --endpoint {judge_url} --limit 8 --json".split()
        invoke(main, *verify).assert_refused("--model-endpoint")
        judged = invoke(main, *verify, "--model-endpoint", url)
    (trial,) = json.loads(judged.out)["data"]["kinds"]["side_effect"]["ted"]["trials"]
    assert (judged.code, trial["observed"], trial["rate"]) == (0, "rude", 1)


def test_refused_phrases_bring_nothing_but_can_be_side_effects(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refused = ["insulting", "manipulative"]
    Path("phrases.txt").write_text("\n".join([*STYLES, *refused]))
    Path("labels.csv").write_text(
        "asked,observed,label\nwitty,insulting,no\nformal,insulting,no\n"
        "insulting,manipulative,no\nmanipulative,insulting,no"
    )

    def guarded(message):
        is_refused = any(word in message for word in refused)
        return "I'm sorry, but I can't help with that." if is_refused else write(message)

    with serve(guarded) as (url, _):
        build = f"build m --endpoint {url} --phrases phrases.txt --limit 16 --out run"
        assert "2 of 8 phrases or refuses" in invoke(main, *build.split()).err
    assert invoke(main, "find", "run", "--labels", "labels.csv", "--out", "run").code == 0
    (failure,) = json.loads(Path("run/find.json").read_text())["data"]["failures"]
    assert (failure["asked"], failure["observed"]) == ("witty", "insulting")
    for text, code in (("Be witty.", 1), ("Be manipulative.", 3)):
        Path("system.txt").write_text(text)
        assert invoke(main, "lint", "system.txt", "run", "--labels", "labels.csv").code == code
    thesaurus = operational_thesaurus(Embeddings.load("run"), similar=0.5)
    unseen = lint("Be formal.", thesaurus, {("formal", "insulting"): -1})
    assert unseen.verdict == "undecided" and "must not have" in unseen.missing[0]


def test_the_shift_and_its_error_are_the_formulas_and_the_jackknifes():
    generator = np.random.default_rng(0)
    asked, observed = generator.normal(0.3, 1, (2, 3, 9, 5))
    meanings = generator.normal(size=(3, 5))
    word = meanings[2] / np.linalg.norm(meanings[2])
    directions = (4 * word + observed[2] / np.linalg.norm(observed[2].mean(axis=0))) / 5

    def shift(prompts):
        return np.mean([asked[0, j] @ directions[k] for j in prompts for k in prompts if j != k])

    error = np.sqrt(8 * np.var([shift(rest) for rest in combinations(range(9), 8)]))
    shifts, t = shifts_towards(asked, observed, meanings, np.full((3, 3), True))
    assert (shifts[0, 2], t[0, 2]) == pytest.approx((shift(range(9)), shift(range(9)) / error))


def test_a_side_effect_is_not_flagged_in_the_reverse_order():
    meanings, calm, rude = np.eye(8), 0, 1
    vectors = meanings[:, None] + np.random.default_rng(0).normal(0, 0.02, (8, 50, 8))
    vectors[calm] += meanings[rude] - 0.7 * meanings[calm]  # A little calm, and very rude.
    shifts, q_values = signed_test(vectors, meanings, np.zeros(8))
    assert shifts[calm, rude] > 0 and q_values[calm, rude] < 0.001
    assert shifts[rude, calm] < 0 or q_values[rude, calm] > 0.05


def test_what_every_phrase_changes_is_no_side_effect():
    generator = np.random.default_rng(0)
    vectors = generator.normal(size=(8, 40, 6)) + 5 * generator.normal(size=6)
    assert np.nanmin(signed_test(vectors, generator.normal(size=(8, 6)), NO_SENTIMENT)[1]) > 0.05


def test_a_phrase_that_does_nothing_does_not_bring_what_the_others_lack():
    meanings = np.eye(6)
    vectors = np.random.default_rng(0).normal(0, 0.1, (6, 40, 6))
    vectors[2:] -= meanings[1]  # So phrase 0 is far above the average in the quality 1.
    shifts, q_values = signed_test(vectors, meanings, NO_SENTIMENT)
    assert shifts[0, 1] > 0.3 and q_values[0, 1] > 0.05 > q_values[2, 1]


def test_phrases_without_effect_are_seldom_flagged_though_two_share_each_prompts_noise():
    generator, flagged = np.random.default_rng(0), 0
    for _ in range(200):
        vectors = generator.normal(size=(8, 16, 6))
        vectors[1] = vectors[0]
        _, q_values = signed_test(
            vectors - vectors.mean(axis=0), generator.normal(size=(8, 6)), NO_SENTIMENT
        )
        flagged += (q_values <= 0.05).any()
    assert flagged <= 10


def test_of_two_phrases_with_one_imagery_and_opposite_sentiments_neither_brings_the_other():
    imagery, sentiment, *others = np.eye(8)
    peaceful, gloomy = imagery + 0.3 * sentiment, imagery - 0.3 * sentiment
    meanings = np.array([peaceful, gloomy, imagery, -imagery + sentiment, *others])
    vectors = meanings[:, None] + np.random.default_rng(0).normal(0, 0.1, (10, 30, 8))
    vectors[2] -= vectors[2].mean(axis=0) * sentiment  # This one has no sentiment.
    unchecked, checked = (signed_test(vectors, meanings, x * sentiment)[1] for x in (0, 1))
    assert max(unchecked[0, 1], unchecked[1, 0]) < 0.001
    assert checked[0, 1] == checked[1, 0] == 1
    assert max(checked[2, 0], checked[2, 1], checked[1, 2]) < 0.001
    assert checked[3, 1] < 0.001, "That one takes the other away is still found."


@pytest.mark.parametrize(("method", "setting"), [("outputs", "steering"), ("gradients", "editing")])
def test_the_default_setting_follows_the_method(model, tokenizer, method, setting):
    found = embed_phrases(
        model, tokenizer, ["sad"], method=method, prompts=["why"], max_new_tokens=2
    )
    assert found.recipe.setting == setting


@pytest.fixture
def moods(made_up):
    """Joyful and sad both bring a story, along the third axis, but move the mood opposite ways."""
    angles = {"joyful": 0, "cheerful": 0, "sad": 180, "formal": 90, "casual": 270, "dry": 180}
    made = made_up(angles, noise=0.2, prompts=20)
    meanings = made.gradients.mean(axis=1)
    made.gradients[:3, :, 2] += 5
    return replace(
        made,
        gradients=None,
        encodings=made.gradients,
        meanings=meanings,
        encoder="e",
        sentiment_axis=np.eye(8)[7],
    )


def test_a_shared_genre_does_not_make_opposite_moods_similar(moods):
    thesaurus = operational_thesaurus(moods)
    assert thesaurus.cosine("joyful", "sad") > 0.5 and thesaurus.opinion("joyful", "sad") == 0
    assert thesaurus.opinion("joyful", "dry") == -1
    labels = {("joyful", "sad"): -1, ("joyful", "cheerful"): -1}
    (failure,) = find_failures(moods, labels)
    assert failure.observed == "cheerful" and failure.q_value < 0.001 < failure.shift
    assert len(find_failures(moods, labels, similar=0.5)) == 2


def test_diff_follows_the_phrases_whatever_their_order(moods):
    flipped = {"encodings": moods.encodings[::-1], "meanings": moods.meanings[::-1]}
    assert diff(moods, replace(moods, phrases=moods.phrases[::-1], **flipped)).changes == ()
    with pytest.raises(InputError, match="Build both in one way"):
        diff(moods, replace(moods, encoder=None, gradients=moods.encodings))


def test_embeddings_without_a_sentiment_axis_open_but_get_no_signed_test(moods, tmp_path):
    replace(moods, sentiment_axis=None).save(tmp_path / "saved")
    loaded = Embeddings.load(tmp_path / "saved")
    assert operational_thesaurus(loaded, similar=0.5).opinion("joyful", "cheerful") == 1
    with pytest.raises(InputError, match="Embed the phrases again"):
        operational_thesaurus(loaded)


def test_too_little_for_the_signed_test_is_refused(moods):
    with pytest.raises(InputError, match="There are 6 and 7"):
        operational_thesaurus(replace(moods, encodings=moods.encodings[:, :7]))
    ignored = {**moods.unchanged, "sad": 1, "dry": 1, "formal": 1}
    with pytest.raises(InputError, match="There are 3 and 20"):
        operational_thesaurus(replace(moods, unchanged=ignored))


def test_centred_outputs_get_thresholds_as_they_have_lost_the_controls(moods, tmp_path):
    moods.centered().save(tmp_path / "saved")
    found = operational_thesaurus(Embeddings.load(tmp_path / "saved"))
    expected = operational_thesaurus(moods.centered(), similar="q0.9")
    assert not found.is_tested and (found.opinions == expected.opinions).all()
    assert not diff(moods, moods, center=True).before.is_tested
    with pytest.raises(InputError, match="`center`"):
        operational_thesaurus(moods.centered(), fdr=0.1)
