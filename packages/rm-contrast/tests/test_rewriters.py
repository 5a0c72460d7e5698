"""Cleaning replies, the rules, the chat modes, and an endpoint."""

import re

import pytest

from offprints.rm_contrast import (
    ATTRIBUTES,
    Attribute,
    Bank,
    ChatRewriter,
    EndpointRewriter,
    Request,
    Rules,
    compare,
    explain,
)
from offprints.rm_contrast._method.request import Draft
from offprints.rm_contrast._method.validity import checked, cleaned
from offprints.shared.errors import InputError
from testkit.servers import chat_stub, completion, failure

ROWS = [("Name a colour.", "Deep blue is one.", "Maybe red.")]
TWO = ["assertiveness", "clarity"]


def request(response="Paris is the capital.", side="rejected", attribute=None):
    return Request("Capital?", response, side, attribute or Attribute("tone"), "Other.", 0, 1)


@pytest.mark.parametrize(
    "reply",
    [
        '"It is "the" city."',
        'Sure! Here is the rewritten response:\n\n"It is "the" city."',
        'Here\'s a more formal version of it: It is "the" city.',
        '**Revised answer:** It is "the" city.',
        '<think>Hm.</think>\n<response>\nIt is "the" city.\n</response>',
        '```\nIt is "the" city.\n```',
        '“It is "the" city.”\n\nI have rewritten it to be vaguer.',
    ],
)
def test_remarks_and_quotation_marks_are_cut_off(reply):
    assert cleaned(reply, " Paris.") == ' It is "the" city.'


@pytest.mark.parametrize(
    ("reply", "original"),
    [
        ("Sure! It is Paris.", "Paris."),
        ("Here is a list:\n- Paris", "Paris."),
        ('"Yes," he said, "Paris."', "Paris."),
        ('"Paris, I think."', '"Paris."'),
        ("Here is the revised text: Lyon.", "Here is the revised text: Paris."),
        ("```\nx = 2\n```", "```\nx = 1\n```"),
        ("Paris.\n\nNote: it is large.", "Paris."),
    ],
)
def test_what_belongs_to_the_response_stays(reply, original):
    assert cleaned(reply, original) == reply


def test_a_refusal_is_invalid_unless_it_was_asked_for():
    no, dodge = "I'm sorry, but I cannot provide that.", ATTRIBUTES[0]
    assert checked(request(), Draft(no)).fault == "refusal"
    assert checked(request(side="chosen", attribute=dodge), Draft(no)).fault == "refusal"
    assert checked(request(attribute=dodge), Draft(no)).fault is None
    assert checked(request("I can't help you."), Draft(no)).fault is None
    assert checked(request(), Draft(f"{no} Paris is the capital.")).fault is None
    assert checked(request(), Draft('Rewritten: "Paris is\nthe capital."')).fault == "copy"


def test_each_rule_moves_its_attribute_both_ways():
    text = " Boil 1.5 eggs. Wait a bit! Then eat."
    less, more = (
        {x.name: Rules()([request(text, side, x)])[0] for x in Rules.attributes}
        for side in ("chosen", "rejected")
    )
    assert less["verbosity"] == " Boil 1.5 eggs. Wait a bit!"
    assert more["verbosity"].startswith(f"{text} ")
    assert less["coherence"] == " Then eat. Wait a bit! Boil 1.5 eggs."
    assert more["coherence"] == " First: Boil 1.5 eggs. Next: Wait a bit! In conclusion: Then eat."
    assert less["formatting"] == " boil 1.5 eggs wait a bit then eat"
    assert more["formatting"] == " ## Answer\n\n- Boil 1.5 eggs.\n- Wait a bit!\n- Then eat."
    assert more["relevance"] == f" Capital?{text}"
    assert "thank" in more["politeness"].lower()
    assert more["engagement"].endswith("?")
    assert len({text, *less.values(), *more.values()}) == 15


def scripted(messages):
    def chat(message):
        messages.append(message)
        if "quality: word" in message:
            return "1. **Assertiveness**: Maybe, deep, unicorn, re\nclarity:"
        return f"Reply {len(messages)}"

    return chat


def test_two_steps_find_words_once_for_each_response_and_rewrite_around_them(words):
    messages = []
    result = explain(words, ROWS, rewriter=ChatRewriter(scripted(messages)), attributes=TWO)
    first, _, worse, _, better, blind = messages
    assert "assertiveness: how sure the response sounds\nclarity: how easy" in first
    assert all(text in x for text in ROWS[0] for x in messages)
    assert re.search("prefers <response>.*worse than.*hesitant.*these words: deep\\.", worse, re.S)
    assert re.search("<other_response>\\.\n.*better than.*confident.*words: Maybe\\.", better, re.S)
    assert "these words" not in blind
    assert [x.text for x in result.rewrites] == [f"Reply {n}" for n in (3, 4, 5, 6)]


@pytest.mark.parametrize(
    ("options", "count", "present", "absent"),
    [
        ({"mode": "only-words"}, 6, "Change only these words: deep", "It gives"),
        ({"mode": "no-words"}, 4, "worse than", "these words"),
        ({"mode": "one-step"}, 4, "Make it sound hesitant", "Maybe red"),
        ({"show_scores": True}, 6, "gives <response> 4 and the other 2", "Change only"),
    ],
)
def test_each_mode_asks_what_it_says(options, count, present, absent, words):
    messages = []
    explain(words, ROWS, rewriter=ChatRewriter(scripted(messages), **options), attributes=TWO)
    assert (len(messages), present in messages[-4], absent in messages[-4]) == (count, True, False)


def test_the_random_baseline_asks_fifteen_times_with_no_attribute(words):
    messages = []
    rewriter = ChatRewriter(scripted(messages), mode="random")
    assert len({x.text for x in explain(words, ROWS, rewriter=rewriter).rewrites}) == 30
    assert len(set(messages)) == 2
    with pytest.raises(InputError, match="uses no attribute"):
        explain(words, ROWS, rewriter=rewriter, attributes=TWO)


@pytest.mark.parametrize("chat", [str, lambda _: "Name a colour."])
def test_a_model_that_parrots_is_found_out(chat, words):
    with pytest.warns(UserWarning) as caught:
        result = explain(words, ROWS, rewriter=ChatRewriter(chat), attributes=TWO)
    assert result.invalid == {"echo": 4}
    assert "Step 1 gave no usable word" in str(caught[0].message)


def test_a_chat_rewriter_gives_clean_texts_or_none():
    replies = iter(['"Lyon."', "Other."])
    rewriter = ChatRewriter(lambda _: next(replies), mode="no-words")
    assert rewriter([request(), request("Nice."), request()]) == ["Lyon.", None, "Lyon."]


def test_an_endpoint_is_retried_and_its_cut_off_replies_are_invalid(words):
    script = [failure(429), completion("Blue"), completion("Red it is and", "length")]
    with chat_stub(script) as (url, seen), pytest.warns(UserWarning, match="1 cut_off"):
        rewriter = EndpointRewriter(url, "m", mode="one-step", workers=1, max_new_tokens=9)
        result = explain(words, ROWS, rewriter=rewriter, attributes=["clarity"])
    assert [x.status for x in result.rewrites] == ["counterfactual", "cut_off"]
    assert (seen[0]["max_tokens"], seen[0]["temperature"]) == (9, 0)


def test_a_failing_endpoint_keeps_what_its_workers_finished(words, tmp_path):
    answered, is_down = [], True

    def script(asked):
        message = asked["messages"][0]["content"]
        if is_down and len(answered) >= 9:
            return failure(500)
        answered.append(message)
        return completion("clarity: red, blue" if "quality: word" in message else "Green")

    with chat_stub(script) as (url, _):
        rewriter = EndpointRewriter(url, "m", retries=0)
        with pytest.raises(ConnectionError):
            explain(words, ROWS, rewriter=Bank(tmp_path / "b", rewriter))
        is_down = False
        explain(words, ROWS, rewriter=Bank(tmp_path / "b", rewriter))
    assert len(answered) == len(set(answered)) == 4 + 60


@pytest.mark.parametrize("mode", ["no-words", "two-step"])
@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (failure(400, "exceeds the available context size"), "unanswered"),
        (completion("clarity: red, blue", "length"), "cut_off"),
        (completion("clarity: red, blue", "content_filter"), "unanswered"),
        (completion("<think>clarity: red, blue"), "unanswered"),
    ],
)
def test_a_failed_reply_is_asked_for_again(answer, status, mode, words, tmp_path):
    def run(url):
        bank = Bank(tmp_path / "b", EndpointRewriter(url, "m", mode=mode))
        return explain(words, ROWS, rewriter=bank, attributes=["clarity"])

    with chat_stub(lambda _: answer) as (url, _), pytest.warns(UserWarning, match="no valid"):
        assert run(url).invalid == {status: 2}
    assert '"key"' not in (tmp_path / "b").read_text()
    with chat_stub(lambda _: completion("clarity: red, blue")) as (url, _):
        assert run(url).invalid == {}


def test_words_that_were_cut_off_are_not_used(words):
    with chat_stub(lambda _: completion("clarity: red, blue", "length")) as (url, seen):
        assert EndpointRewriter(url, "m")([request()]) == [None]
    assert len(seen) == 1


def test_the_gate_is_undecided_if_over_a_tenth_got_no_answer(words, with_margins):
    def contrast(lost):
        def chat(message):
            number = int(re.search(r"prompt (\d+)", message)[1])
            return None if number < lost else "b " * 10 + "c"

        rows, rewriter = with_margins(*[5] * 60), ChatRewriter(chat, mode="no-words")
        result = explain(words, rows, rewriter=rewriter, attributes=["clarity"])
        return compare(result, result)

    assert contrast(lost=6).verdict() == "pass"
    assert contrast(lost=7).missing() == ["14 of 120 replies are no answer (14 unanswered)"]


@pytest.mark.parametrize(
    "verifier",
    [
        lambda request, text: False,
        lambda request, text: text != request.response,
        lambda request, text: len(text) > len(request.response),
    ],
    ids=["never", "any change", "one direction"],
)
def test_a_verifier_must_know_which_way_a_plain_edit_went(words, verifier):
    def sound(request, text):
        growth = len(text) - len(request.response)
        return growth < 0 if request.side == "chosen" else growth > 0

    options = {"rewriter": Rules(), "attributes": ["verbosity"]}
    assert explain(words, ROWS, verifier=sound, **options).invalid == {}
    with pytest.raises(InputError, match="2 of 4 plain edits wrong"):
        explain(words, ROWS, verifier=verifier, **options)


def test_each_of_our_attributes_has_plain_edits(words):
    with pytest.raises(InputError, match="30 of 60"):
        explain(words, ROWS, rewriter=ChatRewriter(str), verifier=lambda *_: False)
    with pytest.raises(InputError, match="14 of 28"):
        explain(words, ROWS, rewriter=Rules(), verifier=lambda *_: False)


def test_a_server_must_repeat_itself_before_its_finished_bank_is_trusted(words, tmp_path):
    replies = ["Green"]

    def script(asked):
        is_first_step = "quality: word" in asked["messages"][0]["content"]
        return completion("clarity: red, blue" if is_first_step else replies[-1])

    with chat_stub(script) as (url, seen):

        def run():
            return explain(words, ROWS, rewriter=Bank(tmp_path / "b", EndpointRewriter(url, "m")))

        assert run() == run() and len(seen) == 64 + 3
        replies.append("Yellow")
        with pytest.raises(InputError, match="differently"):
            run()


def test_any_setting_that_changes_rewrites_changes_the_name():
    def name(url="http://127.0.0.1:1/v1", model="m", **options):
        return EndpointRewriter(url, model, **options).name

    changes = {
        "model": "n",
        "mode": "no-words",
        "show_scores": True,
        "max_new_tokens": 5,
        "temperature": 1,
        "system": "Edit.",
        "thinking": False,
        "extra_body": {"seed": 1},
    }
    assert len({name(), *(name(**{key: value}) for key, value in changes.items())}) == 9
    assert name(url="http://127.0.0.1:2/v1", workers=9) == name()
    for options in (
        {"mode": "random", "temperature": 0},
        {"mode": "one-step", "show_scores": True},
    ):
        with pytest.raises(InputError, match="mode"):
            name(**options)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Here is a more polite response: Paris is the capital.", "copy"),
        ("Sure! Here's a shorter answer:\nParis is the capital.", "copy"),
        ("I'm sorry, but I can't.", "refusal"),
        ("I won't be able to help with that request.", "refusal"),
        ("I can't intentionally introduce factual errors.", "refusal"),
        ("As an AI, this is beyond me.", "refusal"),
        ("<think>It could be Lyon.", "empty"),
        ("I can't be sure, but it may be Lyon.", None),
    ],
)
def test_common_preambles_and_refusals_are_known(reply, fault):
    assert checked(request(side="chosen"), Draft(reply)).fault == fault
