"""Damaged files are read or refused in one line, and never crash a reader."""

import json

import pytest

from offprints.shared.errors import InputError
from offprints.shared.io import tu_dataset
from offprints.shared.io.formats import Format
from offprints.shared.io.pair_reader import PairReader
from offprints.shared.io.records import column_numbers, read_column
from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.recipe import read_recipe
from testkit.fuzz import assert_reads_or_refuses

ROWS = [{"prompt": "Why, then?", "a": 1.5}, {"prompt": "How\nso?", "a": None}]
TABLES = {
    "a.csv": 'Title\n\nprompt,a\n"Why, then?",1.5\n"How\nso?",\n',
    "b.csv": "prompt;a\r\nWhy;1.234,5\r\nHow;2\r\n",
    "a.json": json.dumps({"data": ROWS}),
    "b.json": json.dumps({"prompt": ["Why", "How"], "a": [1, "2"]}),
    "a.jsonl": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", TABLES)
def test_records(name, tmp_path):
    (path := tmp_path / name).write_text(TABLES[name], newline="")
    assert_reads_or_refuses(lambda: column_numbers(read_column(path, "prompt"), "a"), path, 600)


def test_pairs(tmp_path):
    def turn(role):
        return [{"role": role, "content": "a"}]

    row = {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")}
    (path := tmp_path / "pairs.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert_reads_or_refuses(lambda: PairReader().file(str(path)), path)


def test_a_configuration(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "model_name_or_path: a\ndataset_name: b\noutput_dir: c\nlearning_rate: 1e-5\n"
        "use_peft: true\nlora_target_modules: [q, v]\n"
    )
    assert_reads_or_refuses(lambda: read_recipe(path, {}, PairConfig), path, 80)


@pytest.mark.parametrize("kind", ["A", "graph_indicator", "node_attributes"])
def test_tu_files(kind, tmp_path):
    texts = {"A": "1, 2\n2, 1\n", "graph_indicator": "1\n1\n2\n", "node_attributes": "0.5, 1\n" * 3}
    for name, text in texts.items():
        tu_dataset.part(tmp_path / "T", name).write_text(text)

    def read():
        owner = tu_dataset.read_owners(prefix := tu_dataset.find_prefix(tmp_path))
        tu_dataset.edge_ends(tu_dataset.read_table(tu_dataset.part(prefix, "A")), owner)
        tu_dataset.read_optional(prefix, "node_attributes", len(owner))

    assert_reads_or_refuses(read, tu_dataset.part(tmp_path / "T", kind), 400)


def test_a_stored_result(tmp_path):
    (kind := Format("test/result", 1)).write(path := tmp_path / "result.json", {"a": 1})
    assert_reads_or_refuses(lambda: kind.read(path), path, 600)


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 100_000], ids=["long", "deep"])
def test_what_pythons_parsers_give_up_on_is_refused(value, tmp_path):
    (path := tmp_path / "a.json").write_text(f'{{"prompt": {value}}}')
    with pytest.raises(InputError, match="line 1: a number is too long, or lists"):
        read_column(path, "prompt")
    with pytest.raises(InputError, match="no test/result file"):
        Format("test/result", 1).read(path)
    with pytest.raises(InputError, match="not valid YAML"):
        read_recipe(path, {}, PairConfig)
