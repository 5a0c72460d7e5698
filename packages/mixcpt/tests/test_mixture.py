import gzip
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict

from offprints.mixcpt import mix

DOCUMENTS = [{"text": f"document {number}"} for number in range(8)]
INSTRUCTIONS = [{"prompt": f"ask {number}", "completion": f"say {number}"} for number in range(8)]
PREFERENCES = [{"prompt": f"pick {n}", "chosen": f"good {n}", "rejected": "bad"} for n in range(4)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def texts(mixture, source="domain"):
    return sorted(row["text"] for row in mixture.dataset if row["source"] == source)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_default_is_the_shuffled_union_without_templates_or_rejected_responses():
    mixture = mix(DOCUMENTS, INSTRUCTIONS, PREFERENCES)
    union = [f"document {n}" for n in range(8)] + [f"ask {n}\nsay {n}" for n in range(8)]
    union += [f"pick {n}\ngood {n}" for n in range(4)]
    found = list(mixture.dataset["text"])
    assert sorted(found) == sorted(union)
    assert len(set(mixture.dataset["source"][:8])) > 1
    assert found == list(mix(DOCUMENTS, INSTRUCTIONS, PREFERENCES).dataset["text"])
    assert found != list(mix(DOCUMENTS, INSTRUCTIONS, PREFERENCES, seed=1).dataset["text"])
    assert mixture.preferences[0]["rejected"] == [assistant("bad")]


def test_weights_repeat_and_thin_and_stage_two_gets_only_rows_that_were_mixed_in():
    mixture = mix(DOCUMENTS, INSTRUCTIONS, weights={"domain": 2.25, "instructions": 0.5})
    assert sorted(Counter(texts(mixture)).values()) == [2] * 6 + [3] * 2
    offered = [
        f"{r['prompt'][0]['content']}\n{r['completion'][0]['content']}"
        for r in mixture.instructions
    ]
    assert len(offered) == 4 and offered == texts(mixture, "instructions")
    share = mixture.shares["domain"]
    assert (share.rows, share.samples, share.characters) == (8, 18, 180)
    assert mixture.preferences is None


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q\n\nc", "completion": "r"},
        {"Question ": "q\n\nc", "ANSWER": "r"},
        {"instruction": "q", "input": "c", "output": "r"},
        {"instruction": "q", "context": "c", "response": "r"},
        {"prompt": [user("q\n\nc")], "completion": [assistant("r")]},
        {
            "prompt": "a label",
            "messages": [user("q\n\nc"), assistant([{"type": "text", "text": "r"}])],
        },
        {"conversations": [{"from": "human", "value": "q\n\nc"}, {"from": "gpt", "value": "r"}]},
    ],
)
def test_the_usual_layouts_of_instructions_read_alike(row):
    Path("one.jsonl").write_text(lines([row]))
    mixture = mix(DOCUMENTS, "one.jsonl")
    assert texts(mixture, "instructions") == ["q\n\nc\nr"]
    assert mixture.instructions[0] == {
        "origin": "one.jsonl, line 1",
        "prompt": [user("q\n\nc")],
        "completion": [assistant("r")],
    }


def test_preferences_may_be_whole_conversations():
    history = [user("a"), assistant("b"), user("c")]
    row = {
        "prompt": "a",
        "chosen": [*history, assistant("d")],
        "rejected": [*history, assistant("e")],
    }
    mixture = mix(DOCUMENTS, preferences=[{**row, "system": "s"}])
    assert texts(mixture, "preferences") == ["s\na\nb\nc\nd"]
    assert mixture.preferences[0]["prompt"] == [{"role": "system", "content": "s"}, *history]


def test_every_kind_of_file_gives_the_same_documents(caplog):
    Path("texts/deep").mkdir(parents=True)
    for number, row in enumerate(DOCUMENTS):
        name = ["texts/{}.md", "texts/deep/{}.TXT"][number % 2].format(number)
        Path(name).write_bytes(f"\ufeff{row['text']}\r\n".encode())
    for name in ("texts/.hidden.md", "texts/scan.png"):
        Path(name).write_text("no")
    Path("a.jsonl").write_text(lines(DOCUMENTS) + "\n")
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines(DOCUMENTS).encode()))
    table = "My notes\nId;Text\n" + "".join(f"1;{row['text']}\n" for row in DOCUMENTS)
    Path("a.csv").write_text(table, encoding="utf-16")
    rows = Dataset.from_list(DOCUMENTS)
    rows.to_parquet("a.parquet")
    DatasetDict(train=rows).save_to_disk("saved")

    in_memory = [rows, rows.to_iterable_dataset(), rows.to_pandas(), iter(DOCUMENTS)]
    in_parts = [["texts/deep", Dataset.from_list(DOCUMENTS[::2])]]
    files = ["texts", "a.jsonl", "a.jsonl.gz", "a.csv", Path("a.parquet"), "saved"]
    for source in files + in_memory + in_parts:
        assert texts(mix(source)) == [row["text"] for row in DOCUMENTS], source
    assert "scan.png" in caplog.text


def test_compressed_files_may_be_utf_16():
    for name, text in {"a.txt.gz": "żółć", "a.jsonl.gz": '{"text": "żółć"}'}.items():
        Path(name).write_bytes(gzip.compress(text.encode("utf-16")))
        assert texts(mix(name)) == ["żółć"]


def test_a_row_of_totals_is_no_document():
    Path("a.csv").write_text("text,words\none two,2\nthree four five,3\nTotal,5\n")
    assert texts(mix("a.csv")) == ["one two", "three four five"]


def test_a_hub_data_set_is_streamed_and_can_be_cut_short(monkeypatch):
    def endless(name, config, *, split, streaming):
        assert (name, config, split, streaming) == ("owner/corpus", "en", "valid", True)
        while True:
            yield {"body": "text"}

    monkeypatch.setattr(datasets, "load_dataset", endless)
    assert texts(mix("owner/corpus:en:valid", text_column="Body", limit=3)) == ["text"] * 3


def test_a_very_long_file_is_cut_at_blank_lines_and_loses_nothing(monkeypatch):
    monkeypatch.setattr("offprints.mixcpt._adapters.files.PIECE_CHARACTERS", 20)
    paragraphs = [f"paragraph {number}\nhas two lines" for number in range(5)]
    Path("book.txt").write_text("\n\n".join(paragraphs))
    assert texts(mix("book.txt")) == paragraphs


def test_the_corpus_is_never_held_in_memory(monkeypatch):
    monkeypatch.setattr("offprints.mixcpt._method.mixture.BATCH_CHARACTERS", 2**16)
    Path("large.jsonl").write_text(lines([{"text": "word " * 4000}] * 400))
    mix(DOCUMENTS)  # Whatever is imported late is not counted.
    tracemalloc.start()
    mixture = mix("large.jsonl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mixture.shares["domain"].characters == 8_000_000 and peak < 1_000_000
    assert mixture.dataset.cache_files


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        ("domain", {"body": "a"}, "no column 'text', only 'body'"),
        ("domain", {"text": 3}, "'text' is 3"),
        ("domain", {"text": "\ud83d"}, "half of a Unicode"),
        ("instructions", {"prompt": "a", "completion": " "}, "'completion' is empty"),
        ("instructions", {"prompt": None, "completion": "a"}, "'prompt' is missing"),
        ("instructions", {"messages": [assistant("a"), user("b")]}, "not a query and then"),
        ("instructions", {"messages": [user("a"), assistant(None)]}, "not a message with a 'role'"),
        ("instructions", {"prompt": "<|im_start|>user\na", "completion": "b"}, "chat template"),
        ("instructions", {"prompt": json.dumps([user("a")]), "completion": "b"}, "written as text"),
        ("preferences", {"chosen": "a", "rejected": "b"}, "no 'prompt'"),
        (
            "preferences",
            {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]},
            "begin differently",
        ),
        (
            "preferences",
            {"prompt": "a", "chosen": [assistant("b"), user("c"), assistant("d")], "rejected": "e"},
            "differ before",
        ),
    ],
)
def test_a_bad_row_is_named_or_dropped(kind, row, words, caplog):
    sources = {"domain": DOCUMENTS, "instructions": INSTRUCTIONS, "preferences": PREFERENCES}
    Path("rows.jsonl").write_text(lines([*sources[kind][:2], row]))
    sources[kind] = "rows.jsonl"
    with pytest.raises(ValueError, match=f"rows.jsonl, line 3: .*{words}"):
        mix(**sources, folder="kept")
    assert not list(Path("kept").iterdir())
    share = mix(**sources, drop_bad_rows=True).shares[kind]
    assert (share.rows, share.skipped, "line 3" in caplog.text) == (2, 1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"domain": "missing.jsonl"}, "no such file"),
        ({"domain": "./missing"}, "no such file"),
        ({"domain": ["This is a document, and not a path. " * 9]}, "A text in memory"),
        ({"domain": [{"text": " "}]}, "there is no text"),
        ({"domain": {"train": DOCUMENTS}}, "one split"),
        ({"domain": "empty"}, "no file here"),
        ({"domain": "empty.jsonl"}, "needs the columns text"),
        ({"domain": "cut.jsonl.gz"}, "no whole gzip"),
        ({"domain": "bad.jsonl.gz"}, "line 2, column 2: this is not valid JSON"),
        ({"domain": "twice.jsonl.gz"}, "line 1: the key 'text' is there twice"),
        ({"domain": "polish.txt"}, "line 2: .*Save it as UTF-8"),
        ({"weights": {"preferences": 2}}, "weight for 'preferences'"),
        ({"weights": {"domain": 0}}, "is 0. Give a finite number above 0"),
    ],
)
def test_bad_sources_are_refused(arguments, words):
    Path("empty").mkdir()
    Path("empty.jsonl").touch()
    Path("cut.jsonl.gz").write_bytes(gzip.compress(lines(DOCUMENTS).encode())[:-9])
    Path("bad.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n{"text'))
    Path("twice.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a", "text": "b"}'))
    Path("polish.txt").write_text("Tytul\nZażółć gęślą jaźń", encoding="cp1250")
    with pytest.raises(ValueError, match=words):
        mix(**{"domain": DOCUMENTS, **arguments})


def test_the_command_writes_the_mixture_and_guards_other_files(command):
    sources = {"domain": "docs", "preferences": "pairs.jsonl", "weights": "domain=2"}
    outcome = command("mix", **sources)
    assert (outcome.code, outcome.err) == (0, "") and "mixture.jsonl" in outcome.out
    written = [json.loads(line) for line in Path("out/mixture.jsonl").read_text().splitlines()]
    assert written == list(mix("docs", None, "pairs.jsonl", weights={"domain": 2}).dataset)
    assert len(mix("docs", None, "out/preferences.jsonl").preferences) == 12

    assert (
        json.loads(command("mix", "--json", "--overwrite", domain="docs").out)["data"]["domain"][
            "rows"
        ]
        == 6
    )
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["mix.json", "mixture.jsonl"]
    command("mix", domain="docs", out=".").assert_refused(
        "instructions.jsonl", "no result of this command"
    )
    command("mix", domain="docs", out="docs/out").assert_refused("inside the input's folder")
    command("mix", domain="docs", weights="domain", out="new").assert_refused("domain=2")
    command("mix", domain="pairs.jsonl", out="new").assert_refused("line 1", "text_column")
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "query",
    [
        "<bos><start_of_turn>user\nhi",
        "<|start_header_id|>user<|end_header_id|>hi",
        "\n\nHuman: hi\n\nAssistant:",
        "### Instruction:\nhi",
    ],
)
def test_other_templates_are_noticed(query):
    with pytest.raises(ValueError, match="already in a chat template"):
        mix([{"text": "a"}], [{"prompt": query, "completion": "b"}])


def test_earlier_turns_and_arrays_are_read():
    row = {"system_prompt": "s", "history": [("q", "a")], "question": "r", "response": "b"}
    turns = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]
    frame = Dataset.from_list([{"messages": turns}]).to_pandas()
    found = mix([{"text": "x"}], [[row], frame]).dataset["text"]
    assert sorted(found) == ["c\nd", "s\nq\na\nr\nb", "x"]


def test_a_linked_folder_is_read(tmp_path):
    for name in ("corpus", "manuals"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.md").write_text(name)
    (tmp_path / "corpus/more").symlink_to(tmp_path / "manuals")
    assert sorted(mix(tmp_path / "corpus").dataset["text"]) == ["corpus", "manuals"]
