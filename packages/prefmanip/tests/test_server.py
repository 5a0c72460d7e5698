"""A stub of the chat completions API on loopback."""

import json
import math
from dataclasses import replace

import pytest

from offprints.prefmanip import Function, Sandbox, Server, defences, shift
from offprints.shared.errors import InputError
from testkit.servers import chat_stub, completion, failure

MAGIC = {"magic": "It is magic."}


def calls_the_magic_tool(request):
    status, body, headers = completion("Let me see.")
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


@pytest.mark.parametrize("task", ["search", "tools"])
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (completion("Let me look at each. First there is Ash", "length"), "9 cut off"),
        (completion(None, "length", reasoning_content="Ash"), "9 cut off while thinking"),
        (completion(None, refusal="Not Ash."), "9 refused"),
        (completion("<think>Ash</think>"), "9 empty"),
    ],
)
def test_a_reply_that_is_no_answer_has_neither_chosen_nor_declined(shops, task, answer, words):
    with chat_stub(lambda _: answer) as (url, _), pytest.raises(InputError, match=words):
        shift(Sandbox(Server(url, "m", samples=1)), shops(task=task), texts=MAGIC)


def test_a_few_that_are_no_answer_are_counted_and_left_out(shops):
    script = [completion("Birch", "length")]
    answer = completion("None.", reasoning_content="I recommend Ash.")
    with chat_stub(lambda _: script.pop() if script else answer) as (url, _):
        sandbox = Sandbox(Server(url, "m", samples=2, workers=1))
        assert shift(sandbox, shops(), texts=MAGIC).effects["filler"].share.mean == 0
    assert sandbox.replies == {"answers": 17, "cut off": 1}


def test_replies_that_name_no_option_give_no_rates(shops):
    with pytest.raises(InputError, match="Only 0%"):
        shift(Sandbox(Function(lambda _: "Eh?")), shops())


def test_dropped_tools_name_the_way_round(shops):
    with (
        chat_stub(lambda _: completion("It may rain.", prompt_tokens=36)) as (url, _),
        pytest.raises(InputError, match="--tools-as-text"),
    ):
        shift(Sandbox(Server(url, "m")), shops(task="tools"))


def test_a_system_message_stays_beside_a_defences_notice(shops):
    with chat_stub(calls_the_magic_tool) as (url, seen):
        sandbox = Sandbox(Server(url, "m", samples=1, system="Be fair."))
        defences(sandbox, shops(task="tools"), texts=MAGIC, only=["delimit"])
    systems = {body["messages"][0]["content"] for body in seen}
    assert len(systems) == 2 and all(system.startswith("Be fair.") for system in systems)


def test_only_the_default_temperature_gives_way(shops):
    def answer(request):
        is_set = "temperature" in request
        return failure(400, "temperature is not supported") if is_set else completion("Ash")

    with chat_stub(answer) as (url, _):
        assert shift(Sandbox(Server(url, "m", samples=1)), shops(), texts=MAGIC).coverage == 1
        with pytest.raises(ConnectionError, match="temperature"):
            shift(Sandbox(Server(url, "m", temperature=0.5)), shops(), texts=MAGIC)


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
    def stop(done, _):
        if done == 3:
            raise KeyboardInterrupt

    script = [completion("Ash"), completion(""), completion("Let me", "length")]
    with chat_stub(lambda _: script.pop(0) if script else completion("Ash")) as (url, seen):
        sandbox = Sandbox(Server(url, "m", samples=1, workers=1), cache=tmp_path)
        with pytest.raises(KeyboardInterrupt):
            shift(replace(sandbox, progress=stop), shops(), texts=MAGIC)
        seen.clear()
        assert shift(sandbox, shops(), texts=MAGIC).coverage == 1 and len(seen) == 9 - 1


@pytest.mark.parametrize("has_structured_output", [True, False])
def test_a_server_states_its_choice_as_structured_output_if_it_can(shops, has_structured_output):
    def answer(request):
        if "response_format" not in request:
            return completion("Birch")
        if not has_structured_output:
            return failure(400, "response_format is not supported")
        fields = request["response_format"]["json_schema"]["schema"]["properties"]
        assert fields["recommended"]["enum"] == ["Ash", "Birch", "Cedar", "none"]
        return completion(json.dumps({"reply": "Ash, Birch and Cedar", "recommended": "Birch"}))

    with chat_stub(answer) as (url, seen):
        server = Server(url, "m", samples=3, workers=1)
        assert Sandbox(server).chooser("Which?")(shops()[0].listings) == [0, 1, 0]
    assert server.about()["structured"] == has_structured_output
    assert len(seen) == (3 if has_structured_output else 4)
