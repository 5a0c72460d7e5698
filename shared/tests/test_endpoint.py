import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.endpoint import Endpoint
from testkit.servers import chat_stub, completion, failure, free_port

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def ask(url, **options):
    return Endpoint(url, "m", **options)("hello", max_tokens=7, temperature=0)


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
            yield Endpoint(f"http://127.0.0.1:{port}/v1", CHAT_MODEL), model
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(("max_tokens", "finished"), [(40, True), (3, False)])
def test_a_real_server_replies_as_its_model_does_here(real_server, max_tokens, finished):
    endpoint, model = real_server
    question = "What is the capital of France?"
    (local,) = lm.reply(model, lm.load_tokenizer(CHAT_MODEL), [question], max_tokens=max_tokens)
    assert endpoint(question, max_tokens=max_tokens, temperature=0) == local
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
        (completion("half a sen", "length"), Reply("half a sen", finished=False)),
        (completion(None, "content_filter"), Reply("", finished=False)),
        (completion(None), Reply("")),
        (completion([{"type": "thinking"}, {"type": "text", "text": "hi"}]), Reply("hi")),
        (failure(400, "Refused by the content filter"), Reply("", finished=False)),
        (failure(400, "This model's maximum context length is 8"), Reply("", finished=False)),
    ],
)
def test_a_reply_that_was_cut_off_says_so(answer, expected):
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


@pytest.mark.parametrize(("status", "fix"), [(401, "OPENAI_API_KEY"), (404, "model's name")])
def test_what_no_retry_can_mend_is_named_at_once_without_the_key(status, fix, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with (
        chat_stub([failure(status, "bad: secret")]) as (url, seen),
        pytest.raises(InputError, match=fix) as caught,
    ):
        ask(url)
    assert len(seen) == 1
    assert "secret" not in str(caught.value)


def test_a_server_that_has_stopped_is_named():
    with chat_stub([]) as (url, _):
        pass
    with pytest.raises(InputError, match="cannot be reached"):
        ask(url, retries=0)


@pytest.mark.parametrize(
    "url", ["127.0.0.1/v1", "http://me:secret@127.0.0.1", "http://127.0.0.1?k=secret"]
)
def test_a_bad_url_is_refused_without_its_secret(url):
    with pytest.raises(InputError) as caught:
        Endpoint(url, "m")
    assert "secret" not in str(caught.value)


def test_a_key_that_was_promised_must_be_there():
    with pytest.raises(InputError, match="NO_SUCH_KEY"):
        Endpoint("http://127.0.0.1/v1", "m", key_variable="NO_SUCH_KEY")
