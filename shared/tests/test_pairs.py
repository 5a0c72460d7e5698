"""Preference data in each usual shape, from a file or a data set to its tokens."""

import json
from pathlib import Path

import pytest
from datasets import Dataset

from offprints.shared.cli.training import TrainFlags
from offprints.shared.errors import InputError
from offprints.shared.io.pair_reader import PairReader
from offprints.shared.io.pairs import renamed
from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.setup import set_up
from offprints.shared.trainer.tables import exact_rows, to_dataset
from offprints.shared.trainer.tokenization import tokenize_pairs
from testkit.families import family_tokenizer
from testkit.tiny import tiny_model, tiny_pairs

TOKENIZER = family_tokenizer("Qwen3")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(who, text):
    return {"from": who, "value": text}


def call(name, **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return turn("assistant", "", tool_calls=calls)


SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Sky?")
GOOD, BAD = turn("assistant", "Blue."), turn("assistant", "Red.")
TEXTS = {"system": "Be brief.", "chosen": "Blue.", "rejected": "Red."}
SHARE_GPT = [said("system", "Be brief."), said("human", "Sky?")]
SHAPES = {
    "TRL": {"prompt": [SYSTEM, ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, implicit": {"chosen": [SYSTEM, ASKED, GOOD], "rejected": [SYSTEM, ASKED, BAD]},
    "TRL, with a system column": {"prompt": "Sky?", **TEXTS},
    "UltraFeedback": {
        "prompt": "Sky?",
        "chosen": [SYSTEM, ASKED, GOOD],
        "rejected": [SYSTEM, ASKED, BAD],
        "messages": [SYSTEM, ASKED, GOOD],
    },
    "HH-RLHF": {
        "system": "Be brief.",
        "chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.",
        "rejected": "\n\nHuman: Sky?\n\nAssistant: Red.",
    },
    "Orca": {"question": "Sky?", **TEXTS},
    "ShareGPT": {
        "chosen": [*SHARE_GPT, said("gpt", "Blue.")],
        "rejected": [*SHARE_GPT, said("gpt", "Red.")],
    },
    "LLaMA-Factory": {
        "conversations": SHARE_GPT,
        "chosen": said("gpt", "Blue."),
        "rejected": said("gpt", "Red."),
    },
    "LLaMA-Factory, Alpaca": {"instruction": "Sky?", "input": "", "history": [], **TEXTS},
    "Axolotl": {"messages": [SYSTEM, ASKED], "chosen": GOOD, "rejected": BAD},
    "Axolotl, Argilla": {
        "system": "Be brief.",
        "instruction": "Sky?",
        "chosen_response": "Blue.",
        "rejected_response": "Red.",
    },
    "ms-swift": {"messages": [SYSTEM, ASKED, GOOD], "rejected_response": "Red."},
    "ms-swift, messages": {
        "messages": [SYSTEM, ASKED, GOOD],
        "rejected_messages": [SYSTEM, ASKED, BAD],
    },
    "ms-swift, query": {
        "system": "Be brief.",
        "query": "Sky?",
        "response": "Blue.",
        "rejected_response": "Red.",
    },
    "OpenAI": {
        "input": {"messages": [SYSTEM, ASKED]},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
}
FUNCTION = {"name": "rain", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
WITH_TOOLS = {
    "TRL": {"prompt": [ASKED], "chosen": [call("rain", at=0.3)], "rejected": [BAD], "tools": TOOLS},
    "LLaMA-Factory": {
        "conversations": [said("human", "Sky?")],
        "chosen": said("function_call", '{"name": "rain", "arguments": {"at": 0.3}}'),
        "rejected": said("gpt", "Red."),
        "tools": json.dumps([FUNCTION]),
    },
    "ms-swift": {
        "messages": [ASKED, turn("tool_call", '{"name": "rain", "arguments": {"at": 0.3}}')],
        "rejected_response": "Red.",
        "tools": json.dumps(TOOLS),
    },
    "OpenAI": {
        "input": {"messages": [ASKED], "tools": TOOLS},
        "preferred_output": [
            turn(
                "assistant",
                None,
                tool_calls=[{"id": "1", "function": {"name": "rain", "arguments": '{"at": 0.3}'}}],
            )
        ],
        "non_preferred_output": [BAD],
    },
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(vocab_size=len(TOKENIZER)).config.save_pretrained("model")
    TOKENIZER.save_pretrained("model")


def write(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def setup_of(**flags):
    return set_up(TrainFlags(model="model", out="out", **flags).recipe(PairConfig), package="test")


def texts(dataset):
    """Each row's two sequences, as the trainer reads them."""
    rows = tokenize_pairs(dataset, TOKENIZER, PairConfig("out", use_cpu=True, bf16=False), "data")
    return [
        [
            TOKENIZER.decode(row["prompt_ids"] + row[f"{side}_ids"])
            for side in ("chosen", "rejected")
        ]
        for row in rows
    ]


def from_file(rows, **flags):
    return texts(setup_of(data=write("pairs.jsonl", rows), **flags).train)


def rendered(prompt, *answers, **options):
    return [TOKENIZER.apply_chat_template([*prompt, a], tokenize=False, **options) for a in answers]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_conversation_has_the_same_tokens_in_each_shape(shape):
    expected = [rendered([SYSTEM, ASKED], GOOD, BAD)]
    assert from_file([SHAPES[shape]]) == from_file([SHAPES[shape]], chat=True) == expected
    assert texts(Dataset.from_list([SHAPES[shape]])) == expected


@pytest.mark.parametrize("shape", WITH_TOOLS)
def test_so_have_tools_and_their_calls(shape):
    assert from_file([WITH_TOOLS[shape]]) == [
        rendered([ASKED], call("rain", at=0.3), BAD, tools=TOOLS)
    ]


def test_dialogues_in_text_go_into_the_template_unless_the_user_says_no():
    row = {name: value for name, value in SHAPES["HH-RLHF"].items() if name != "system"}
    assert from_file([row]) == [rendered([ASKED], GOOD, BAD)]
    assert from_file([row], chat=False)[0][0] == row["chosen"] + TOKENIZER.eos_token


def test_a_mapping_names_the_columns_of_a_table():
    Path("a.csv").write_text("Export\nTask,Good one,Bad,Rules\nSky?,Blue.,Red.,Be brief.\n")
    columns = {"prompt": "Task", "chosen": "Good one", "rejected": "Bad", "system": "Rules"}
    assert texts(setup_of(data="a.csv", columns=columns).train) == [
        rendered([SYSTEM, ASKED], GOOD, BAD)
    ]
    with pytest.raises(InputError, match="no column 'Job'"):
        setup_of(data="a.csv", columns=columns | {"prompt": "Job"})


CALLS = [call("book", seats=2, note=None), call("rain", at=59.9139, seats=2.5, tiny=0.1 + 0.2)]
ROWS = [{"prompt": [ASKED], "chosen": [made], "rejected": [BAD]} for made in CALLS]


def test_each_call_keeps_its_own_arguments_exactly():
    expected = [rendered([ASKED], made, BAD) for made in CALLS]
    assert from_file(ROWS) == texts(to_dataset(ROWS).to_iterable_dataset()) == expected
    assert list(exact_rows(to_dataset(ROWS))) == ROWS


def test_the_nulls_that_arrow_adds_are_not_trained_on():
    calls = [call("book", seats=2), call("rain", city="Oslo")]
    padded = Dataset.from_list([{**ROWS[0], "chosen": [made]} for made in calls])
    padded.to_parquet("pairs.parquet")
    expected = [rendered([ASKED], made, BAD) for made in calls]
    assert texts(padded) == texts(setup_of(data="pairs.parquet").train) == expected


def test_reasoning_and_a_rows_own_template_variables_are_kept():
    thought = turn("assistant", "Blue.", reasoning_content="Look up.")
    rows = [
        {**SHAPES["TRL"], "chosen": [thought]},
        {**SHAPES["TRL"], "chat_template_kwargs": {"a": 1}},
    ]
    first, second = exact_rows(setup_of(data=write("a.jsonl", rows)).train)
    assert (first["chat_template_kwargs"], second["chat_template_kwargs"]) == (None, {"a": 1})
    assert "Look up." in from_file(rows)[0][0]


def test_trls_mixture_takes_its_fractions_and_a_test_split():
    write("first/train.jsonl", tiny_pairs(6, chat=True))
    write("second.jsonl", [SHAPES["Orca"]] * 20)
    Path("a.yaml").write_text(
        "test_split_size: 0.25\ndatasets:\n  - {path: first, fraction: 1}\n"
        "  - {path: json, data_files: second.jsonl, fraction: 3}\n"
    )
    setup = setup_of(config=Path("a.yaml"))
    origins = [origin[:5] for part in (setup.train, setup.held_out) for origin in part["_origin"]]
    assert (len(setup.held_out), origins.count("first"), origins.count("secon")) == (6, 6, 18)


def test_a_mapped_column_is_not_kept_under_its_old_name():
    assert renamed({"Good": "Blue.", "id": 1}, {"chosen": "Good"}) == {"chosen": "Blue.", "id": 1}


def test_the_better_conversation_beside_a_prompt_is_no_part_of_it():
    leftover = {"messages": [ASKED, GOOD]}
    assert from_file([{"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD], **leftover}]) == [
        rendered([ASKED], GOOD, BAD)
    ]
    assert from_file([{"chosen": [GOOD], "rejected": [BAD], **leftover}]) == [
        rendered([ASKED], GOOD, BAD)
    ]
    flat = {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red.", **leftover}
    assert texts(Dataset.from_list([flat]))[0][1] == f"Sky?Red.{TOKENIZER.eos_token}"


def test_openais_developer_is_the_system_where_a_template_has_no_such_role():
    row = {**SHAPES["TRL"], "prompt": [turn("developer", "Be brief."), ASKED]}
    assert from_file([row]) == [rendered([SYSTEM, ASKED], GOOD, BAD)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (WITH_TOOLS["TRL"], "leaves out its tools"),
        (
            {**SHAPES["TRL"], "prompt": [ASKED, GOOD, turn("tool", "Sunny"), ASKED]},
            "'tool' message",
        ),
        ({**SHAPES["TRL"], "images": ["a.png"]}, "only text"),
        ({**SHAPES["TRL"], "rejected": [GOOD]}, "no pair's answers differ"),
    ],
    ids=["tools", "result", "images", "identical"],
)
def test_what_would_not_be_trained_on_is_refused(row, words):
    config = PairConfig("out", use_cpu=True, bf16=False)
    with pytest.raises(InputError, match=words):
        tokenize_pairs(to_dataset([row]), family_tokenizer("Phi-3"), config, "data")


def test_dropping_is_advised_only_if_a_row_would_be_left():
    bad, good = {"prompt": "a", "chosen": "b"}, {"prompt": "a", "chosen": "b", "rejected": "c"}
    reader = PairReader(chat=False)
    with pytest.raises(InputError, match="drop_bad_rows"):
        reader.rows([good, bad], "data")
    with pytest.raises(InputError, match=r"Correct that\.$"):
        reader.rows([bad], "data")
