"""A stub of vLLM's pooling API on loopback."""

import json
from pathlib import Path

import pytest

from offprints.rm_contrast import Rules, ServedRewardModel, explain
from offprints.rm_contrast._cli.app import main
from offprints.shared.errors import InputError
from testkit.commands import invoke
from testkit.servers import chat_stub, failure

PAIRS = [(f"Why {n}?", "It is so. " + "Yes. " * (2 + n), "It is. No.") for n in range(6)]


def pooled(data):
    return 200, {"object": "list", "data": [{"index": 0, "object": "pooling", "data": data}]}, {}


def by_length(request):
    return pooled([len(request["messages"][-1]["content"]) / 10])


@pytest.mark.parametrize("data", [[-1.5], [2, 0.5], [[9.0], [3.0], [-1.5]]])
@pytest.mark.parametrize("ending", ["", "/v1", "/pooling", "/classify/"])
def test_a_conversation_gets_its_raw_reward(data, ending):
    with chat_stub([pooled(data)]) as (url, seen):
        reward = ServedRewardModel(url.removesuffix("/v1") + ending, "rm", system="Judge.")
        assert reward(["Why?"], ["So."]) == [-1.5]
    (request,) = seen
    assert (request["path"], request["model"], request["use_activation"]) == (
        "/pooling",
        "rm",
        False,
    )
    assert [tuple(turn.values()) for turn in request["messages"]] == [
        ("system", "Judge."),
        ("user", "Why?"),
        ("assistant", "So."),
    ]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (pooled([0.1, 0.2, 0.3]), "no reward"),
        (pooled([[0.1, 0.9], [0.2, 0.8]]), "no reward"),
        (pooled([]), "no reward"),
        (failure(404, "Not Found"), "/pooling answered 404.*has this route"),
        (
            failure(400, "This model's maximum context length is 8 tokens"),
            "too long the prompt 'Why",
        ),
    ],
)
def test_what_is_no_reward_is_refused(answer, words):
    with chat_stub([answer]) as (url, _), pytest.raises(InputError, match=words):
        ServedRewardModel(url, "rm")(["Why?"], ["So."])


def test_a_served_reward_is_explained_as_the_same_function_is():
    local = explain(lambda _, texts: [len(text) / 10 for text in texts], PAIRS, rewriter=Rules())
    with chat_stub(by_length) as (url, _):
        served = explain(ServedRewardModel(url, "rm"), PAIRS, rewriter=Rules())
    assert served.counterfactuals and served.rewrites == local.rewrites


def test_the_command_sends_a_key_and_does_not_store_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RM_KEY", "made-up-key")
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    Path("pairs.json").write_text(json.dumps(rows))
    with chat_stub(by_length) as (url, seen):
        flags = "explain", "org/rm", "--reward-endpoint", url, "--data", "pairs.json", "--rules"
        outcome = invoke(main, *flags, "--reward-key-variable", "RM_KEY", "--out", "run")
        invoke(main, *flags, "--dtype", "float32").assert_refused("--dtype")
        invoke(main, *flags, "--device", "cpu").assert_refused("--device")
        mixed_up = [flag.replace("--reward-endpoint", "--endpoint") for flag in flags]
        invoke(main, *mixed_up).assert_refused("--reward-endpoint")
    assert outcome.code == 0 and "Enough to flip" in outcome.out, outcome.err
    assert {request["key"] for request in seen} == {"Bearer made-up-key"}
    assert "made-up-key" not in Path("run/explain.json").read_text()
