import pytest

from offprints.shared.errors import InputError, ToolsDroppedError
from offprints.shared.lm.client import ChatClient

QUESTION = "What is the capital of France?"
TOOL = {"name": "get_rain", "description": "Gives a forecast.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]


def test_each_ending_is_told(plain, thinking, small):
    def ask(url, prompt, tokens):
        return ChatClient(url, "smol").ask(prompt, max_tokens=tokens, temperature=0)

    assert "Paris" in ask(plain, QUESTION, 200).text
    assert ask(plain, QUESTION, 2).ending == "cut off"
    assert ask(plain, "word " * 600 + QUESTION, 2).ending != "truncated"
    assert ask(thinking, QUESTION, 8).problem == "cut off while thinking"
    assert ask(small, "word " * 600, 8).ending == "rejected"


def test_another_model_dropped_tools_and_unstoppable_thought_are_refused(plain, thinking):
    with pytest.raises(InputError, match="answers as 'smol'"):
        ChatClient(plain, "my-finetune").ask(QUESTION, max_tokens=2)
    with pytest.raises(ToolsDroppedError):
        ChatClient(plain, "smol").ask(QUESTION, max_tokens=2, tools=TOOLS)
    assert ChatClient(thinking, "smol").ask(QUESTION, max_tokens=2, tools=TOOLS).raw
    with pytest.raises(InputError, match="thinks although"):
        ChatClient(thinking, "smol", thinking=False).ask(QUESTION, max_tokens=8, temperature=0)


@pytest.mark.parametrize("server", ["plain", "thinking"])
def test_a_reply_is_continued(server, request):
    client = ChatClient(request.getfixturevalue(server), "smol")
    reply = client.ask(QUESTION, prefill="The capital of France is", max_tokens=1, temperature=0)
    assert reply.text == " Paris"


def test_unrestricted_sampling_reaches_tokens_that_the_servers_defaults_cut_off(plain):
    client = ChatClient(plain, "smol")
    options = {"max_tokens": 1, "temperature": 100}
    usual, free = (
        {reply.text for reply in client.ask_all([QUESTION] * 60, unrestricted=is_free, **options)}
        for is_free in (False, True)
    )
    assert len(usual) <= 40 < len(free)  # Its default top-k is 40.
