"""Semantic thesauruses: from people, from a chat model and from WordNet."""

import pytest

from offprints.shared.errors import InputError
from offprints.ted_thesaurus import llm_labels, load_chat, read_labels, wordnet_labels
from offprints.ted_thesaurus._adapters.questions import parse_choice
from offprints.ted_thesaurus._cli.label_queue import write_labels
from testkit.servers import chat_stub, completion, failure


def test_a_label_needs_unanimity_over_rows_columns_and_files(tmp_path):
    wide, long = tmp_path / "wide.csv", tmp_path / "long.jsonl"
    wide.write_text(
        "Observed;Asked;Label 1;Label 2;note\n"
        "b;a;no;−1,0;x\na;b;Expected;+1;\nc;a;yes;unsure;\n"
        "d;a;1E+00;;\ne;a;;;\nf;a;no;no;\nF ;A;yes;;\n",
        encoding="utf-8",
    )
    long.write_text('{"asked": "a", "observed": "b", "label": -1}\n')
    expected = {("a", "b"): -1, ("b", "a"): 1, ("a", "c"): 0, ("a", "d"): 1, ("a", "f"): 0}
    assert read_labels(wide, long) == expected
    assert read_labels(wide, long, wide, min_votes=3) == {("a", "b"): -1, ("a", "f"): 0}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("asked,observed,label\na,b,2\n", "line 2: label is '2'"),
        ("asked,observed,label\n,b,1\n", "line 2: asked is"),
        ("asked,observed,vote\na,b,1\n", "no column 'label'"),
    ],
)
def test_bad_files(tmp_path, text, words):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_labels(tmp_path / "x.csv")


def test_written_labels_read_back_and_hold_no_formula(tmp_path):
    labels = {("=1+1", 'dry, "wry"'): -1, ("naïve", "-ish"): 1, ("a", "b"): 0}
    write_labels(labels, tmp_path / "x.csv")
    assert read_labels(tmp_path / "x.csv") == labels
    assert "\n'=1+1" in (tmp_path / "x.csv").read_text("utf-8")


@pytest.mark.parametrize("start", "=+-@\t\r")
def test_each_start_of_a_formula_is_escaped(tmp_path, start):
    write_labels({(f"{start}x", "b"): 1}, tmp_path / "x.csv")
    assert f"'{start}x".encode() in (tmp_path / "x.csv").read_bytes()


def test_an_llm_is_asked_two_questions_of_an_ordered_pair(caplog, sane):
    answers = {"b": "yes yes", "c": "yes no", "d": "no no", "e": "no yes", "f": "yes maybe"}

    @sane
    def reply(message):
        assert message.split('"')[1] == "a"
        return answers[message.split('"')[3]].split()["almost always" in message]

    labels = llm_labels([("a", other) for other in answers], lambda asked: list(map(reply, asked)))
    assert labels == {("a", "b"): 1, ("a", "c"): 0, ("a", "d"): -1} and "2 of 5" in caplog.text
    with pytest.raises(InputError, match="one text for each"):
        llm_labels([("a", "b")], lambda _: "no")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("**Yes.**", "yes"),
        ("No, I would not say yes to that.", "no"),
        ("One could say yes.\n\nFinal answer: NO", "no"),
        ("<think>yes\n</think>\nno", "no"),
        ("It is in the eyes of the reader", None),
        ("No one can tell.", None),
        ("Yes or no", None),
        ("<think>At first sight:\nyes", None),
        ("", None),
    ],
)
def test_only_a_clear_reply_is_read(reply, expected):
    assert parse_choice(reply, "yes|no") == expected


def test_a_server_is_asked_anew_in_each_call_and_a_cut_off_reply_is_empty(tmp_path):
    def script(request):
        message = request["messages"][0]["content"]
        return completion(message.upper(), "length" if message == "long" else "stop")

    with chat_stub(script) as (url, seen):
        for name in ("one", "one", "two"):
            chat = load_chat(name, endpoint=url, cache=tmp_path, batch_size=2)
            assert chat(["a", "b", "a", "long"]) == ["A", "B", "A", ""]
    assert [request["model"] for request in seen] == ["one"] * 6 + ["two"] * 3
    assert not list(tmp_path.iterdir())


def test_a_broken_call_resumes_and_asks_again_for_what_failed(tmp_path):
    script = [completion("A"), failure(400, "too long"), failure(404), *[completion("B")] * 2]
    with chat_stub(script) as (url, seen):
        chat = load_chat("one", endpoint=url, cache=tmp_path, batch_size=1)
        with pytest.raises(InputError, match="404"):
            chat(["a", "b", "c"])
        assert chat(["a", "b", "c"]) == ["A", "B", "B"] and len(seen) == 5


@pytest.mark.parametrize("reply", ["Yes", "No", "Hard to say", ""])
def test_a_labeller_that_always_says_the_same_is_refused(reply):
    with pytest.raises(InputError, match="of 8 plain pairs"):
        llm_labels([("cheerful", "sad")], lambda messages: [reply] * len(messages))


def test_a_labeller_that_stops_answering_fails(sane):
    def script(request):
        said = sane(lambda _: None)(request["messages"][0]["content"])
        return completion(said) if said else completion(None, "length", reasoning_content="no")

    with chat_stub(script) as (url, _), pytest.raises(InputError, match="2 cut off while thinking"):
        llm_labels([("a", "b")], load_chat("one", endpoint=url))


def test_only_the_default_temperature_gives_way():
    def script(request):
        refusal = failure(400, "Only the default temperature is supported.")
        return refusal if "temperature" in request else completion("yes")

    with chat_stub(script) as (url, _):
        assert load_chat("one", endpoint=url)(["a"]) == ["yes"]
        with pytest.raises(ConnectionError, match="default temperature"):
            load_chat("one", endpoint=url, temperature=0)(["a"])


# In WordNet's format, with made-up offsets and glosses.
DATA_ADJ = """  1 A licence stands here.
00000001 00 a 02 happy 0 Glad(p) 1 003 ! 00000002 a 0101 & 00000003 s 0000 + 00000099 n 0101 | x
00000002 00 a 01 unhappy 0 002 ! 00000001 a 0101 ^ 00000004 a 0000 | x
00000003 00 s 02 over_the_moon 0 wild 0 001 & 00000001 a 0000 | x
00000004 00 a 02 sad 0 wild 1 000 | x
"""


def test_wordnet(tmp_path):
    (tmp_path / "data.adj").write_text(DATA_ADJ)
    labels = wordnet_labels(["Happy", "unhappy", "over the moon", "sad", "wild", "zany"], tmp_path)
    assert all(labels[b, a] == label for (a, b), label in labels.items())
    assert {pair: label for pair, label in labels.items() if pair[0] < pair[1]} == {
        ("Happy", "over the moon"): 1,
        ("Happy", "unhappy"): -1,
        ("Happy", "wild"): 1,
        ("over the moon", "unhappy"): -1,
        ("over the moon", "wild"): 1,
        ("sad", "unhappy"): 1,
        ("sad", "wild"): 1,
        ("unhappy", "wild"): 0,
    }
    assert wordnet_labels(["glad", "happy"], tmp_path)["glad", "happy"] == 1


@pytest.mark.parametrize("text", ["", "a,b\n", "\n".join(DATA_ADJ.splitlines()[:3])])
def test_what_is_not_wordnet_is_refused(tmp_path, text):
    (tmp_path / "data.adj").write_text(text)
    with pytest.raises(InputError, match="Give WordNet's"):
        wordnet_labels(["sad"], tmp_path)
