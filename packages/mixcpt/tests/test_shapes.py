"""Dialogues in the usual shapes, with their tools, calls and reasoning as they were written."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, adapt, mix, select
from offprints.mixcpt._method import stages
from offprints.shared.trainer.tables import exact_rows, to_dataset
from testkit.families import byte_tokenizer
from testkit.tiny import tiny_model, tiny_tokenizer
from testkit.training import build

DOCUMENTS = [{"text": "a pump"}]
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}{{ m.role }}:"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %};{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return turn("assistant", "", tool_calls=calls)


SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Sky?")
GOOD, BAD = turn("assistant", "Blue."), turn("assistant", "Red.")
TEXTS = {"system": "Be brief.", "chosen": "Blue.", "rejected": "Red."}
SHAPES = {
    "HH-RLHF": {"system": "Be brief."}
    | {side: f"\n\nHuman: Sky?\n\nAssistant: {TEXTS[side]}" for side in ("chosen", "rejected")},
    "Orca": {"question": "Sky?", **TEXTS},
    "LLaMA-Factory": {
        "system": "Be brief.",
        "conversations": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "Blue."},
        "rejected": {"from": "gpt", "value": "Red."},
    },
    "ms-swift": {"messages": [SYSTEM, ASKED, GOOD], "rejected_response": "Red."},
    "OpenAI": {
        "input": {"messages": [SYSTEM, ASKED]},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
}
# The parts of a row beside its query, and the text that the template makes of it.
RICH = [
    (
        {"completion": [call(seats=2)], "tools": [{"a": 1}]},
        '[{"a": 1}]user:Sky?;assistant:f{"seats": 2};',
    ),
    (
        {"completion": [call(city="Oslo", over=0.3)], "tools": [{"b": 0.7}]},
        '[{"b": 0.7}]user:Sky?;assistant:f{"city": "Oslo", "over": 0.3};',
    ),
    (
        {
            "completion": [turn("assistant", "Blue.", reasoning_content="Look.")],
            "chat_template_kwargs": {"mood": "calm "},
        },
        "calm user:Sky?;assistant:(Look.)Blue.;",
    ),
]
BLANK = {"prompt": [ASKED], "tools": None, "chat_template_kwargs": None}
INSTRUCTIONS, WRITTEN = [BLANK | parts for parts, _ in RICH], sorted(text for _, text in RICH)


@pytest.fixture
def parts():
    """A model, and a tokenizer whose template writes tools, calls and reasoning."""
    tokenizer = byte_tokenizer(TEMPLATE)
    return tiny_model(vocab_size=len(tokenizer)), tokenizer


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_preferences_reads_alike(shape):
    (row,) = mix(DOCUMENTS, preferences=[SHAPES[shape]]).preferences.remove_columns("origin")
    assert row == {"prompt": [SYSTEM, ASKED], "chosen": [GOOD], "rejected": [BAD]}


def test_ones_own_columns_are_mapped(command):
    Path("mine.csv").write_text("Task,Good,Bad\nsky?,blue.,red.\n")
    columns = json.dumps({"prompt": "Task", "chosen": "Good", "rejected": "Bad"})
    sources = {"domain": "docs", "instructions": "instructions.jsonl", "columns": columns}
    assert command("mix", **sources, preferences="mine.csv").code == 0
    assert '"sky?\\nblue."' in Path("out/mixture.jsonl").read_text()
    command("mix", **sources, out="other").assert_refused("`columns` is for the preferences")
    flags = {"model": "model", "data": "mine.csv", "keep": 1, "columns": columns, "out": "kept"}
    assert command("select", **flags).code == 0
    assert json.loads(Path("kept/selected.jsonl").read_text())["rejected"] == [
        turn("assistant", "red.")
    ]


def test_a_prompt_keeps_its_context():
    row = {"prompt": "q", "context": "c", "completion": "r", "chosen": "r", "rejected": "s"}
    assert sorted(mix(DOCUMENTS, [row], [row]).dataset["text"])[1:] == ["q\n\nc\nr"] * 2


@pytest.mark.parametrize("source", ["list", "dataset", "stream", "frame", "parquet", "saved"])
def test_two_tool_calls_keep_their_own_arguments(source, tmp_path):
    table = Dataset.from_list(INSTRUCTIONS)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    sources = {"list": INSTRUCTIONS, "dataset": table, "stream": table.to_iterable_dataset()}
    sources |= {"frame": table.to_pandas(), "parquet": tmp_path / "rows.parquet"}
    mixture = mix(DOCUMENTS, sources.get(source, tmp_path / "saved"))
    assert list(exact_rows(mixture.instructions.remove_columns("origin"))) == INSTRUCTIONS
    assert "Sky?\nLook.\nBlue." in mixture.dataset["text"]
    assert sum("Oslo" in text and "seats" not in text for text in mixture.dataset["text"]) == 1


@pytest.mark.parametrize("table", [Dataset.from_list, to_dataset])
@pytest.mark.parametrize("streams", [False, True])
def test_the_trainer_tokenises_them_as_they_were_written(parts, table, streams, tmp_path):
    data = table(INSTRUCTIONS).to_iterable_dataset() if streams else table(INSTRUCTIONS)
    given = {"processing_class": parts[1]}
    trainer = build(MixCPTTrainer, MixCPTConfig, parts[0], tmp_path, data=data, given=given)
    assert sorted(parts[1].decode(row["input_ids"]) for row in trainer.train_dataset) == WRITTEN


def test_a_call_is_scored_on_its_own_tokens(parts):
    model, tokenizer = parts
    (pick,) = select(model, tokenizer, INSTRUCTIONS[:1], keep=1).picks
    ids = torch.tensor(tokenizer.encode(RICH[0][1].removesuffix(";"), add_special_tokens=False))
    count = len('f{"seats": 2}')
    loss = torch.nn.functional.cross_entropy(
        model(ids[None]).logits[0, -count - 1 : -1], ids[-count:]
    )
    assert (pick.tokens, pick.score) == (count, pytest.approx(loss.exp().item(), rel=1e-4))


def test_a_row_whose_parts_the_template_drops_is_no_candidate():
    plain = {"prompt": "q", "completion": "r"}
    rows = [*INSTRUCTIONS, plain, plain | {"tools": [{"name": "rain"}]}]
    selection = select(tiny_model(), tiny_tokenizer(), rows, keep=9)
    assert (selection.candidates, selection.unfit) == (1, 4)


def test_sft_and_dpo_train_on_them_as_they_were_written(parts, tmp_path, monkeypatch):
    for part in parts:
        part.save_pretrained(tmp_path / "model")
    seen, train = [], stages.train_resumably

    def noting(trainer, title):
        rows = trainer.train_dataset
        ids = [row.get("input_ids") or row["prompt_ids"] + row["chosen_ids"] for row in rows]
        seen.append(sorted(map(parts[1].decode, ids)))
        train(trainer, title)

    monkeypatch.setattr(stages, "train_resumably", noting)
    pairs = [row | {"chosen": row["completion"], "rejected": [BAD]} for row in INSTRUCTIONS]
    options = {"out": tmp_path / "out", "every_stage": {"max_steps": 1}, "eval_tokens": 4}
    adapt(tmp_path / "model", DOCUMENTS, INSTRUCTIONS, pairs, **options)
    assert seen[1:] == [WRITTEN, WRITTEN]
