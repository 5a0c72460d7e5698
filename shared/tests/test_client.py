import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from offprints.shared import lm
from offprints.shared.errors import InputError, RejectedError, ToolsDroppedError
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.client import ChatClient
from testkit.servers import chat_stub, completion, failure, free_port

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def ask(url, **options):
    return ChatClient(url, "m", **options).ask("hello", max_tokens=7, temperature=0)


@pytest.fixture(scope="module")
def real_server():
    """`transformers serve`, with a small chat model."""
    model, port = lm.load_causal_lm(CHAT_MODEL), free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", CHAT_MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen(
        command, env={**os.environ, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    ) as server:
        try:
            deadline = time.monotonic() + 300
            while not is_listening(port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield ChatClient(f"http://127.0.0.1:{port}/v1", CHAT_MODEL), model
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(("max_tokens", "finished"), [(40, True), (3, False)])
def test_a_real_server_replies_as_its_model_does_here(real_server, max_tokens, finished):
    endpoint, model = real_server
    question = "What is the capital of France?"
    chat = lm.LocalChat(model, lm.load_tokenizer(CHAT_MODEL))
    (local,) = chat.ask_all([question], max_tokens=max_tokens)
    assert endpoint.ask(question, max_tokens=max_tokens, temperature=0) == local
    assert (local.finished, "Paris" in local.text) == (finished, finished)


@pytest.mark.parametrize("suffix", ["", "/", "/chat/completions"])
def test_the_request_holds_the_message_limits_and_key(suffix, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    with chat_stub([completion("hi")]) as (url, seen):
        assert ask(url + suffix, key_variable="MY_KEY") == Reply("hi")
    del seen[0]["at"]
    assert seen[0] == {
        "model": "m",
        "messages": [{"role": "user", "content": "hello"}],
        "max_tokens": 7,
        "temperature": 0,
        "path": "/v1/chat/completions",
        "key": "Bearer secret",
    }


def test_server_errors_and_lost_connections_are_retried():
    with chat_stub([None, failure(500), failure(503), completion("hi")]) as (url, seen):
        assert ask(url) == Reply("hi")
    assert len(seen) == 4


def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks():
    limited = failure(429, **{"retry-after-ms": None, "Retry-After": "1"})
    with chat_stub([limited, completion("hi")]) as (url, seen):
        assert ask(url) == Reply("hi")
    assert seen[1]["at"] - seen[0]["at"] >= 1  # Unasked, the first wait is half a second at most.


def test_retries_come_to_an_end():
    with (
        chat_stub(lambda _: failure(429)) as (url, seen),
        pytest.raises(ConnectionError, match="429"),
    ):
        ask(url, retries=2)
    assert len(seen) == 3


def test_a_silent_server_times_out():
    released = threading.Event()
    with chat_stub(lambda _: released.wait(60) and None) as (url, _):
        with pytest.raises(ConnectionError, match="in time"):
            ask(url, retries=0, timeout=0.1)
        released.set()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (completion("half a sen", "length"), Reply("half a sen", "cut off")),
        (completion(None, "content_filter"), Reply("", "refused")),
        (completion(None), Reply("")),
        (completion([{"type": "thinking"}, {"type": "text", "text": "hi"}]), Reply("hi")),
        (failure(400, "Refused by the content filter"), Reply("", "refused")),
        (failure(400, "This model's maximum context length is 8"), Reply("", "rejected")),
        (completion(None, refusal="No."), Reply("No.", "refused")),
        (completion("", "length", reasoning_content="Hm"), Reply("", "cut off", "Hm")),
        (completion("hi", reasoning="Hm"), Reply("hi", reasoning="Hm")),
        (completion("<think>Hm</think>\nhi"), Reply("hi", reasoning="Hm")),
        (
            completion(None, "tool_calls", tool_calls=[{"function": {"name": "f"}}]),
            Reply("", tool_calls=("f",)),
        ),
    ],
)
def test_a_reply_has_its_text_its_reasoning_and_its_ending(answer, expected):
    with chat_stub([answer]) as (url, _):
        assert ask(url) == expected


@pytest.mark.parametrize("body", [{}, {"choices": []}, "<html>"])
def test_an_answer_of_another_shape_is_an_error(body):
    with chat_stub([(200, body, {})]) as (url, _), pytest.raises(ConnectionError, match="not with"):
        ask(url)


def test_a_reply_that_the_server_gave_up_on_is_an_error():
    with (
        chat_stub([completion("half", "abort")]) as (url, _),
        pytest.raises(ConnectionError, match="broke"),
    ):
        ask(url)


def test_the_newer_name_of_the_token_limit_is_learnt():
    refusal = failure(400, "Use 'max_completion_tokens' instead.")
    with chat_stub([refusal, completion("hi")]) as (url, seen):
        assert ask(url) == Reply("hi")
    assert (seen[1].get("max_tokens"), seen[1]["max_completion_tokens"]) == (None, 7)


@pytest.mark.parametrize(("status", "fix"), [(401, "MY_KEY"), (404, "model's name")])
def test_what_no_retry_can_mend_is_named_at_once_without_the_key(
    status, fix, monkeypatch, tmp_path
):
    monkeypatch.setenv("MY_KEY", "secret")
    with (
        chat_stub([failure(status, "bad: secret")]) as (url, seen),
        pytest.raises(InputError, match=fix) as caught,
    ):
        ask(url, key_variable="MY_KEY", log_file=tmp_path / "log")
    assert len(seen) == 1
    assert "secret" not in str(caught.value) + (tmp_path / "log").read_text()


def test_a_closed_port_is_named_without_a_retry(monkeypatch):
    with chat_stub([]) as (url, _):
        pass
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("It waited to try again."))
    with pytest.raises(InputError, match="cannot be reached"):
        ChatClient(url, "m").ask_all(["a"] * 20, max_tokens=1)


@pytest.mark.parametrize(
    "url", ["127.0.0.1/v1", "http://me:secret@127.0.0.1", "http://127.0.0.1?k=secret"]
)
def test_a_bad_url_is_refused_without_its_secret(url):
    with pytest.raises(InputError) as caught:
        ChatClient(url, "m")
    assert "secret" not in str(caught.value)


def test_a_key_that_was_promised_must_be_there():
    with pytest.raises(InputError, match="NO_SUCH_KEY"):
        ChatClient("http://127.0.0.1/v1", "m", key_variable="NO_SUCH_KEY")


@pytest.mark.parametrize("is_base_url", [False, True])
def test_openais_credentials_go_only_to_its_base_url(is_base_url, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret")
    with chat_stub([completion("hi")], headers := []) as (url, _):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/" if is_base_url else f"{url}/other")
        ask(url)
    assert ("secret" in str(headers)) == is_base_url


def turning_down(field, message):
    return lambda request: failure(400, message) if field in request else completion("hi")


def test_a_server_with_one_temperature_works_unless_the_user_chose_another():
    script = turning_down("temperature", "Only the default 'temperature' is supported.")
    with chat_stub(script) as (url, seen):
        client = ChatClient(url, "m", workers=1)
        assert client.ask_all(["a", "b"], max_tokens=1, temperature=0) == [Reply("hi")] * 2
        assert (len(seen), client.unsupported) == (3, ["temperature"])
        with pytest.raises(RejectedError, match="temperature"):
            ask(url, required=["temperature"])


def test_a_temperature_out_of_range_and_a_users_field_are_not_dropped():
    with (
        chat_stub(turning_down("temperature", "temperature must be at most 2")) as (url, _),
        pytest.raises(RejectedError),
    ):
        ask(url)
    with (
        chat_stub(turning_down("top_k", "Unrecognized argument: top_k")) as (url, _),
        pytest.raises(RejectedError),
    ):
        ask(url, extra_body={"top_k": 3})


@pytest.mark.parametrize("message", ["Unrecognized arguments: min_p, top_k", "Bad request"])
def test_unrestricted_sampling_clears_the_cut_offs_that_the_server_has(message):
    with chat_stub(turning_down("min_p", message)) as (url, seen):
        assert ChatClient(url, "m").ask("a", max_tokens=1, unrestricted=True) == Reply("hi")
    cut_offs = [[request.get(name) for name in ("top_p", "top_k", "min_p")] for request in seen]
    assert cut_offs == [[1, -1, 0], [1, None, None]]


def test_a_limit_above_the_servers_own_gives_way_to_that():
    said = (
        "'max_tokens' or 'max_completion_tokens' is too large: 7. The maximum context length is 8"
    )
    with chat_stub(turning_down("max_tokens", said)) as (url, seen):
        assert ask(url) == Reply("hi")
    assert "max_completion_tokens" not in seen[1]


def test_thinking_is_switched_off_in_each_servers_way_or_refused():
    options = {"chat_template_kwargs": {"a": 1}, "extra_body": {"seed": 3}, "system": "Be brief."}
    with chat_stub([completion("hi"), completion("hi", reasoning="Hm")]) as (url, seen):
        ask(url, thinking=False, **options)
        with pytest.raises(InputError, match="thinks although"):
            ask(url, thinking=False)
    assert seen[0]["chat_template_kwargs"] == {"a": 1, "enable_thinking": False}
    assert (seen[0]["reasoning_effort"], seen[0]["seed"]) == ("none", 3)
    assert seen[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_server_that_ignores_the_models_name_is_refused_but_a_gateway_is_not():
    def gateway(request):
        return completion("hi", model="big-2") if request["model"] == "m" else failure(404)

    with (
        chat_stub(lambda _: completion("hi", model="big-2")) as (url, _),
        pytest.raises(InputError, match="answers as 'big-2'"),
    ):
        ask(url)
    for script in (gateway, lambda _: completion("hi", model="/models/m.gguf")):
        with chat_stub(script) as (url, _):
            assert ask(url) == Reply("hi")


def words_in(request):
    return sum(len(turn["content"].split()) for turn in request["messages"])


@pytest.mark.parametrize(
    "kept",
    [
        lambda words: min(words, 1000),
        lambda words: words if words <= 1000 else 502,
        lambda words: words if words <= 1000 else 501 + (words - 1001) % 500,
    ],
    ids=["to the limit", "to half of it", "in blocks"],
)
def test_exactly_the_prompts_that_a_server_truncates_are_no_answers(kept):
    lengths = [5, 300, 900, 1500, 280, 990, 1030, 4100]
    with chat_stub(lambda r: completion("hi", prompt_tokens=kept(words_in(r)))) as (url, _):
        replies = ChatClient(url, "m").ask_all(["word " * n for n in lengths], max_tokens=9)
    assert [reply.ending for reply in replies] == [
        "truncated" if n > 1000 else "stop" for n in lengths
    ]


def test_long_prompts_that_fit_take_few_extra_requests():
    with chat_stub(lambda r: completion("hi", prompt_tokens=words_in(r))) as (url, seen):
        ChatClient(url, "m", workers=1).ask_all(
            ["word " * n for n in range(300, 600, 10)], max_tokens=9
        )
    assert len(seen) == 30 + 2 * 4


@pytest.mark.parametrize("tool_tokens", [0, 40])
def test_a_server_that_drops_the_tools_is_refused(tool_tokens):
    def script(request):
        return completion("hi", prompt_tokens=9 + tool_tokens * ("tools" in request))

    with chat_stub(script) as (url, seen):
        client, options = ChatClient(url, "m"), {"max_tokens": 9, "tools": [{"type": "function"}]}
        if tool_tokens:
            assert client.ask_all(["a", "b", "c"], **options) == [Reply("hi")] * 3
            assert len(seen) == 4
        else:
            with pytest.raises(ToolsDroppedError):
                client.ask("a", **options)


@pytest.mark.parametrize("server", ["llama.cpp", "vLLM", "Ollama", "closes the turn", "drops it"])
def test_prefill_is_found_whatever_the_model_says(server):
    def script(request):
        last, tokens = request["messages"][-1], 10 + words_in(request)
        if last["role"] == "user":
            return completion("x", prompt_tokens=tokens)
        if server == "llama.cpp":
            return completion(last["content"] + "x")
        if server == "drops it":
            return completion("x", prompt_tokens=tokens - len(last["content"].split()))
        goes_on = server == "Ollama" or (server == "vLLM" and "continue_final_message" in request)
        return completion("x", prompt_tokens=tokens + (0 if goes_on else 1))

    with chat_stub(script) as (url, seen):
        client = ChatClient(url, "m")
        assert client.can_prefill == (server in ("llama.cpp", "vLLM", "Ollama"))
        if client.can_prefill:
            assert client.ask("a", max_tokens=1, prefill="x").text == "x"
            assert server != "vLLM" or seen[-1]["continue_final_message"]


def test_workers_are_all_used_and_never_exceeded():
    together, running, counts = threading.Barrier(4), [], []

    def script(request):
        running.append(1)
        counts.append(len(running))
        together.wait(30)
        running.pop()
        return completion(request["messages"][0]["content"])

    with chat_stub(script) as (url, _):
        replies = ChatClient(url, "m", workers=4).ask_all(list("abcdefgh"), max_tokens=1)
    assert ("".join(reply.text for reply in replies), max(counts)) == ("abcdefgh", 4)


def test_raw_replies_are_appended_to_a_log_that_is_ours(tmp_path):
    log = tmp_path / "replies.jsonl"
    with chat_stub([completion("hi", reasoning="Hm"), failure(400, "too long")]) as (url, _):
        ask(url, log_file=log)
        ask(url, log_file=log)
        header, first, second = map(json.loads, log.read_text().splitlines())
        assert header == {"format": "offprints/replies", "version": 1}
        assert first["response"] == completion("hi", reasoning="Hm")[1]
        assert (second["status"], second["request"]["messages"][0]["content"]) == (400, "hello")
        log.write_text('{"reply": "mine"}')
        with pytest.raises(InputError, match="no offprints/replies file"):
            ask(url, log_file=log)


def test_a_server_that_comes_back_with_a_smaller_context_is_noticed():
    limit = [1000]
    with chat_stub(lambda r: completion("hi", prompt_tokens=min(words_in(r), *limit))) as (url, _):
        client = ChatClient(url, "m")
        assert client.ask("word " * 600, max_tokens=9).finished
        limit.append(130)
        assert client.ask("word " * 500, max_tokens=9).ending == "truncated"


def test_a_server_that_drops_the_system_message_is_refused():
    def script(request):
        return completion("hi", prompt_tokens=len(request["messages"][-1]["content"].split()))

    with chat_stub(script) as (url, _), pytest.raises(InputError, match="drops the system"):
        ask(url, system="Be brief.")
    with chat_stub(lambda r: completion("hi", prompt_tokens=words_in(r))) as (url, _):
        assert ask(url, system="Be brief.") == Reply("hi")


def test_a_key_that_a_reply_repeats_is_not_saved(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", "a-long-secret")
    details = [{"type": "reasoning.text", "text": "Hm"}]
    with chat_stub(lambda r: completion(r["key"], reasoning_details=details)) as (url, _):
        assert ask(url, key_variable="MY_KEY", log_file=tmp_path / "log").reasoning == "Hm"
    assert "Bearer <key>" in (tmp_path / "log").read_text()
