"""Pairs in any of the usual shapes are bridged, and nothing else of them changes."""

import json
from functools import partial
from pathlib import Path

import pytest
from datasets import Dataset

from offprints.bmc_trl import bridge, from_corrections
from offprints.shared.io.pair_reader import PairReader
from offprints.shared.trainer.tables import exact_rows

GOLD, WRONG, EDIT = "Blue, by day.", "The sky is red.", "The sky is blue."


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return turn("assistant", "", tool_calls=calls)


SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Sky?")


def shapes(better):
    """One conversation in each shape, with this as its better answer."""
    good, bad, texts = turn("assistant", better), turn("assistant", WRONG), {"system": "Be brief."}
    sides = {"chosen": better, "rejected": WRONG}
    said = {side: {"from": "gpt", "value": text} for side, text in sides.items()}
    return {
        "TRL": {"prompt": [ASKED], "chosen": [good], "rejected": [bad], **texts},
        "repeated": {"prompt": [ASKED], "chosen": [ASKED, good], "rejected": [ASKED, bad], **texts},
        "HH-RLHF": texts | {s: f"\n\nHuman: Sky?\n\nAssistant: {t}" for s, t in sides.items()},
        "Orca": {"question": "Sky?", **texts, **sides},
        "Axolotl": {"instruction": "Sky?", "chosen_response": better, "rejected_response": WRONG}
        | texts,
        "LLaMA-Factory": {"conversations": [{"from": "human", "value": "Sky?"}], **texts, **said},
        "ms-swift": {"messages": [SYSTEM, ASKED, good], "rejected_response": WRONG},
        "OpenAI": {
            "input": {"messages": [SYSTEM, ASKED]},
            "preferred_output": [good],
            "non_preferred_output": [bad],
        },
    }


def editor(prompt, chosen, rejected):
    assert "Be brief." in prompt and "Sky?" in prompt and (chosen, rejected) == (GOLD, WRONG)
    return EDIT


def conversations(rows):
    """Both sides of the first row, as a trainer reads them."""
    pair = PairReader().rows(rows, "rows")[0]
    return [pair.get("prompt", []) + pair[side] for side in ("chosen", "rejected")]


def load():
    return [json.loads(line) for line in Path("out/pairs.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("shape", shapes(GOLD))
def test_each_shape_is_bridged_to_the_same_conversations(shape):
    (row,) = exact_rows(bridge([{**shapes(GOLD)[shape], "id": 7}], editor))
    assert (row["id"], row["bridge_status"]) == (7, "edited")
    assert conversations([row]) == [[SYSTEM, ASKED, turn("assistant", t)] for t in (EDIT, WRONG)]


def test_ones_own_columns_are_mapped(command):
    Path("mine.csv").write_text(f'Task,Good,Bad,Rules\nSky?,"{GOLD}",{WRONG},Be brief.\n')
    Path("edit.py").write_text(f"def edit(instruction): return {EDIT!r}")
    columns = {"prompt": "Task", "chosen": "Good", "rejected": "Bad", "system": "Rules"}
    flags = {"data": "mine.csv", "columns": json.dumps(columns)}
    assert command("bridge", function="edit.py:edit", **flags).code == 0
    assert conversations(load())[0] == [SYSTEM, ASKED, turn("assistant", EDIT)]
    row = {"task": "Sky?", "good": GOLD, "bad": WRONG, "rules": "Be brief."}
    assert bridge([row], editor, columns=columns).to_list() == load()

    outcome = command("inspect", "--json", model="model", out="view", **flags)
    assert json.loads(outcome.out)["data"]["pairs"] == 1
    command("bridge", corrected="Good", out="other", **flags).assert_refused("--columns")
    flags["columns"] = '{"prompt": "Task"}'
    assert command("bridge", corrected="Good", original="Bad", out="other", **flags).code == 0


CALLS = [call("book", seats=2), call("rain", city="Oslo", over=0.3)]
TOOLS = [[{"name": "book", "most": 9}], [{"name": "rain", "unit": "mm"}]]
WITH_CALLS = [
    {
        "prompt": [ASKED, made, turn("tool", "done")],
        "chosen": [turn("assistant", GOLD)],
        "rejected": [turn("assistant", WRONG)],
        "tools": tools,
    }
    for made, tools in zip(CALLS, TOOLS, strict=True)
]


@pytest.mark.parametrize("source", [list, Dataset.from_list])
def test_two_tool_calls_keep_their_own_arguments(source):
    prompts = []
    bridged = bridge(source(WITH_CALLS), lambda prompt, _, __: prompts.append(prompt) or EDIT)
    corrected = from_corrections(source(WITH_CALLS), original="rejected", corrected="chosen")
    written = partial(json.dumps, sort_keys=source is not list)  # PyArrow 21 sorts a table's keys.
    for rows in (list(exact_rows(bridged)), list(exact_rows(corrected))):
        assert written([row["prompt"][1]["tool_calls"] for row in rows]) == written(
            [made["tool_calls"] for made in CALLS]
        )
        assert [row["tools"] for row in rows] == TOOLS
    assert all(word in prompts[0] for word in ("seats", "most")) and "city" not in prompts[0]


def test_the_command_adds_no_nulls_from_parquet(command):
    Dataset.from_list(WITH_CALLS).to_parquet("calls.parquet")
    Path("edit.py").write_text(f"def edit(instruction): return {EDIT!r}")
    assert command("bridge", data="calls.parquet", function="edit.py:edit").code == 0
    assert [(row["prompt"][1], row["tools"]) for row in load()] == list(
        zip(CALLS, TOOLS, strict=True)
    )


def test_reasoning_in_its_own_field_is_edited_with_the_answer():
    row = {
        "prompt": [ASKED],
        "chosen": [turn("assistant", GOLD, reasoning_content="Short waves scatter.")],
        "rejected": [turn("assistant", WRONG, reasoning_content="I recall that it is red.")],
    }
    (found,) = bridge([row], lambda _, __, rejected: rejected.replace("red", "blue"))
    assert found["chosen"] == [
        turn("assistant", EDIT, reasoning_content="I recall that it is blue.")
    ]
