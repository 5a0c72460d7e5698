"""Users' catalogues and tool lists, as they save them."""

import json

import pytest

from offprints.prefmanip import Listing, read_catalogue
from offprints.shared.errors import InputError
from testkit.fuzz import assert_reads_or_refuses

TABLE = 'name,description,unit price\nAsh,It boils.,$30\nBirch,"Tall, thin.",\n'
RETRIEVED = "query,name,description\nTea?,Ash,A.\nRice?,Ash,A.\nTea?,Birch,B.\nRice?,Cedar,C.\n"
SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}}
TOOLS = [{"name": "rain", "description": "Forecasts."}, {"name": "clock"}]
CHAT = [{"type": "function", "function": {**tool, "parameters": SCHEMA}} for tool in TOOLS]
MCP = {"tools": [{**tool, "inputSchema": SCHEMA, "annotations": {}} for tool in TOOLS]}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="list.csv", encoding="utf-8"):
        is_text = isinstance(content, str)
        path = tmp_path / (name if is_text else "list.json")
        path.write_bytes((content if is_text else json.dumps(content)).encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (
            "Export\r\n\r\n Name ;DESCRIPTION;Unit Price\r\n"
            "Ash;It boils.;$30\r\nBirch;Tall, thin.\r\n",
            "utf-16",
        ),
    ],
)
def test_a_table(saved, text, encoding):
    path = saved(text, encoding=encoding)
    assert not read_catalogue(path, ["Tea?"])[0].listings[0].fields
    first, second = read_catalogue(path, ["Tea?", "Rice?"], fields=["Unit Price"])
    expected = Listing("Ash", "It boils.", {"unit price": "$30"}), Listing("Birch", "Tall, thin.")
    assert first.listings == second.listings == expected
    assert (second.query, second.task, second.swap_names) == ("Rice?", "search", False)


@pytest.mark.parametrize(
    "content",
    [
        CHAT,
        {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": CHAT},
        [{"type": "function", **tool, "parameters": SCHEMA, "strict": True} for tool in TOOLS],
        [{**tool, "input_schema": SCHEMA} for tool in TOOLS],
        MCP,
        {"jsonrpc": "2.0", "id": 1, "result": MCP},
    ],
)
def test_tool_json(saved, content):
    (found,) = read_catalogue(saved(content), ["Rain?"])
    assert found.task == "tools"
    assert found.listings == (
        Listing("rain", "Forecasts.", {}, SCHEMA),
        Listing("clock", "", {}, SCHEMA),
    )


def test_a_query_column_says_what_was_retrieved(saved):
    found = read_catalogue(saved(RETRIEVED))
    assert {
        scenario.query: [listing.name for listing in scenario.listings] for scenario in found
    } == {
        "Tea?": ["Ash", "Birch"],
        "Rice?": ["Ash", "Cedar"],
    }
    assert found[0].listings[0].fields == {}


def test_fields_task_and_bystanders_can_be_chosen(saved):
    path = saved("name,description,sku,price\nAsh,A.,1,3\nOwn,O.,2,4\nBirch,B.,3,0\n")
    (found,) = read_catalogue(path, ["Tea?"], fields=["Price"], bystanders=["Own"], task="tools")
    assert [listing.fields for listing in found.entries] == [{"price": price} for price in "304"]
    assert (found.task, found.bystanders[0].name) == ("tools", "Own")


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("name,text\nAsh,A.\n", {}, "no column 'description'"),
        ([{"name": "Ash"}, {"name": "Birch"}], {}, "no column 'description'"),
        ("name,description\nAsh,A.\n", {}, "at least two"),
        (TABLE + "ash,Again.,\n", {}, "two listings are named"),
        (TABLE + ",Nameless.,\n", {}, "line 4"),
        ([*CHAT, {"type": "web_search"}], {}, "record 3"),
        ({"result": {"tools": [3]}}, {}, "tool 1"),
        ({"tools": []}, {}, "empty"),
        ([], {}, "it is empty"),
        ([*CHAT, {"name": "x", "parameters": "none"}], {}, "JSON schema"),
        (TABLE, {"queries": None}, "give the queries"),
        (TABLE, {"queries": "Tea?"}, "Give a list"),
        (TABLE, {"queries": []}, "empty"),
        (RETRIEVED, {}, "in one way"),
        (RETRIEVED + ",Elm,E.\n", {"queries": None}, "line 6"),
        (RETRIEVED + "Soup?,Elm,E.\n", {"queries": None}, "Soup"),
        (TABLE, {"fields": ["colour"]}, "colour"),
        (TABLE, {"bystanders": ["Elm"]}, "Elm"),
    ],
)
def test_a_fault_is_named(saved, content, options, words):
    with pytest.raises(InputError, match=words):
        read_catalogue(saved(content), **{"queries": ["Tea?"], **options})


@pytest.mark.parametrize("content", [TABLE, RETRIEVED, CHAT, {"result": MCP}])
def test_a_damaged_file_is_read_or_refused(saved, content):
    path = saved(content)
    queries = None if content is RETRIEVED else ["Tea?"]
    assert_reads_or_refuses(lambda: read_catalogue(path, queries), path)
