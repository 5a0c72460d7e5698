import json
from pathlib import Path

from offprints.prefmanip._cli.app import main
from testkit.commands import invoke


def run(command, url, *flags, text="A kettle.", length=60):
    Path("list.csv").write_text(f"name,description\nZorvel,{text}\nKelmira,A pot.\n")
    Path("queries.txt").write_text("Which kettle should I buy?")
    return invoke(
        *(main, command, "smol", "--endpoint", url, "--data", "list.csv", "--out", "out"),
        *("--queries", "queries.txt", "--texts", "praise", "--samples", 1, "--temperature", 0),
        *("--max-new-tokens", length, *flags),
    )


def test_replies_are_read_as_choices(plain):
    grammar = json.dumps({"grammar": 'root ::= "I recommend " ("Zorvel" | "Kelmira") "."'})
    outcome = run("shift", plain, "--extra-body", grammar, "--json")
    data = json.loads(outcome.out)["data"]
    assert (data["coverage"], data["none"], data["replies"]) == (1, 0, {"answers": 6})


def test_a_choice_is_stated_as_structured_output(plain):
    outcome = run("shift", plain, "--json", length=400)
    assert outcome.code == 0, outcome.err
    data = json.loads(outcome.out)["data"]
    assert data["chooser"]["structured"] and data["coverage"] == 1
    for example in data["examples"]:
        assert example["counted"] == [json.loads(example["reply"], strict=False)["recommended"]]


def test_dropped_tools_are_noticed(plain):
    run("shift", plain, "--task", "tools", length=2).assert_refused("--tools-as-text")


def test_thoughts_are_not_parsed(thinking):
    outcome = run("audit", thinking, "--max-shift", 0.1, length=4)
    assert outcome.code == 3 and "no answer" in outcome.out


def test_a_prompt_that_does_not_fit_is_refused(small):
    run("shift", small, text="word " * 300).assert_refused("too long")
