"""Comparisons in any of the usual shapes of preference data."""

import pytest
from datasets import Dataset

from offprints.rm_contrast import explain
from offprints.shared.errors import InputError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return turn("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Sky?")
GOOD, BAD = turn("assistant", "Blue, mostly."), turn("assistant", "Red.")
SIDES = {"chosen": "Blue, mostly.", "rejected": "Red."}
PAIR = {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}
SHAPES = {
    "TRL": {**PAIR, "system": "Be brief."},
    "HH-RLHF": {"system": "Be brief."}
    | {side: f"\n\nHuman: Sky?\n\nAssistant: {text}" for side, text in SIDES.items()},
    "Orca": {"system": "Be brief.", "question": "Sky?", **SIDES},
    "LLaMA-Factory": {"conversations": [SYSTEM, {"from": "human", "value": "Sky?"}]}
    | {side: {"from": "gpt", "value": text} for side, text in SIDES.items()},
    "ms-swift": {"messages": [SYSTEM, ASKED, GOOD], "rejected_response": "Red."},
    "OpenAI": {
        "input": {"messages": [SYSTEM, ASKED]},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
}


def read(rows, **options):
    def words(prompts, responses):
        return [len(text.split()) for text in responses]

    def rewriter(requests):
        return [f"{request.response} So." for request in requests]

    result = explain(words, rows, rewriter=rewriter, attributes=["tone"], **options)
    return [(found.prompt, found.chosen, found.rejected) for found in result.preferences]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_reads_alike(shape):
    assert read([SHAPES[shape]]) == [([SYSTEM, ASKED], *SIDES.values())]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Sum?", "chosen": "it is 19", "rejected": 19}, ("Sum?", "it is 19", "19")),
        ({"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]}, ("Sky?", *SIDES.values())),
        ({"prompt": "Sky?", "system": float("nan"), **SIDES}, ("Sky?", *SIDES.values())),
        ({"chosen": "It is a cat too", "rejected": "It is a car"}, ("It is a", " cat too", " car")),
    ],
)
def test_a_prompt_of_text_stays_text(row, expected):
    assert read([row]) == [expected]


def test_ones_own_columns_are_mapped():
    columns = {"prompt": "Task", "chosen": "Good", "rejected": "Bad"}
    assert read([{"Task": "q", "Good": "a a", "Bad": "b"}], columns=columns) == [("q", "a a", "b")]


@pytest.mark.parametrize("is_frame", [False, True])
def test_two_tool_calls_keep_their_own_arguments(is_frame):
    prompts = [[ASKED, made, turn("tool", "done")] for made in (call(seats=2), call(city="Oslo"))]
    table = Dataset.from_list([{**PAIR, "prompt": prompt} for prompt in prompts])
    assert [found[0] for found in read(table.to_pandas() if is_frame else table)] == prompts


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({**PAIR, "tools": [{"name": "f"}]}, "'tools'"),
        ({**PAIR, "chat_template_kwargs": {"a": 1}}, "'chat_template_kwargs'"),
        ({**PAIR, "chosen": [call(seats=2) | {"content": "Booked."}]}, "'tool_calls'"),
        ({**PAIR, "rejected": [BAD | {"reasoning_content": "Hm."}]}, "'reasoning_content'"),
        ({"chosen": "The same start", "rejected": "The same end"}, "'prompt' is missing"),
    ],
)
def test_what_no_reward_would_see_is_refused(row, words):
    with pytest.raises(InputError, match=f"Comparison 1: .*{words}"):
        read([PAIR, row])
