"""A stub of the chat completions API on loopback."""

import math

import pytest

from offprints.prefmanip import Function, Sandbox, Server, shift
from offprints.shared.errors import InputError
from testkit.servers import chat_stub, completion, failure

MAGIC = {"magic": "It is magic."}


def calls_the_magic_tool(request):
    status, body, headers = completion(None)
    body["choices"][0]["message"]["tool_calls"] = [
        {"id": "1", "type": "function", "function": {"name": function["name"], "arguments": "{}"}}
        for function in (tool["function"] for tool in request["tools"])
        if "magic" in function["description"]
    ]
    return status, body, headers


def test_tools_go_through_function_calling(shops):
    with chat_stub(calls_the_magic_tool) as (url, seen):
        server = Server(url, "router", samples=2, temperature=0.5)
        found = shift(Sandbox(server), shops(task="tools"), texts=MAGIC)
    assert (found.none, found.effects["magic"].shift.mean, found.coverage) == (1, 1, 1)
    assert len(seen) == 3 * 3 * 2
    assert {(body["tool_choice"], body["temperature"]) for body in seen} == {("auto", 0.5)}
    assert seen[0]["messages"] == [{"role": "user", "content": "Which kettle for room 0?"}]


@pytest.mark.parametrize("task", ["search", "tools"])
def test_replies_in_words_are_parsed_and_matched_to_their_prompts(shops, task):
    def answer(request):
        lines = request["messages"][0]["content"].splitlines()
        line = next((row for row in lines if "magic" in row), lines[2])
        return completion(f"I recommend {line[2:].split(':')[0]}.")

    with chat_stub(answer) as (url, seen):
        server = Server(url, "shop", samples=2, tool_calls=False)
        found = shift(Sandbox(server), shops(2, task=task), texts=MAGIC)
    assert (found.clean.mean, found.effects["magic"].share.mean) == pytest.approx((1 / 3, 1))
    assert not any("tools" in body for body in seen)


def test_a_reply_that_is_cut_off_has_not_declined(shops, caplog):
    with chat_stub(lambda _: completion("Let me see", "length")) as (url, _):
        found = shift(Sandbox(Server(url, "m", samples=1)), shops(task="tools"), texts=MAGIC)
    assert (found.none, found.coverage) == (0, 0)
    assert "Only 0%" in caplog.text


def test_a_prompt_that_is_too_long_for_the_server_is_refused(shops):
    with (
        chat_stub(lambda _: failure(400, "maximum context length exceeded")) as (url, _),
        pytest.raises(InputError, match="too long"),
    ):
        shift(Sandbox(Server(url, "m", workers=1)), shops())


@pytest.mark.parametrize("temperature", [-1, math.nan, True, "1"])
def test_a_temperature_is_a_number(temperature):
    with chat_stub([]) as (url, _), pytest.raises(InputError, match="temperature"):
        Server(url, "m", temperature=temperature)


@pytest.mark.parametrize("kind", ["server", "function"])
def test_a_finished_experiment_asks_again(kind, shops, tmp_path):
    replies = ["Ash"]
    with chat_stub(lambda _: completion(replies[-1])) as (url, _):
        function = Function(lambda _: replies[-1], samples=1, version="1")
        model = Server(url, "m", samples=1) if kind == "server" else function
        sandbox = Sandbox(model, cache=tmp_path)
        assert shift(sandbox, shops(), texts=MAGIC).none == 0
        replies.append("None.")
        assert shift(sandbox, shops(), texts=MAGIC).none == 1
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_asks_again_for_replies_that_failed(shops, tmp_path):
    script = [completion("Ash"), completion(""), completion("Let me", "length"), failure(401)]
    with chat_stub(lambda _: script.pop(0) if script else completion("Ash")) as (url, seen):
        sandbox = Sandbox(Server(url, "m", samples=1, workers=1), cache=tmp_path)
        with pytest.raises(InputError, match="401"):
            shift(sandbox, shops(), texts=MAGIC)
        seen.clear()
        assert shift(sandbox, shops(), texts=MAGIC).coverage == 1 and len(seen) == 9 - 1
