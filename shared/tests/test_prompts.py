import datetime

import pytest
import torch

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.chat import (
    Reply,
    count_problems,
    reads_as_refusal,
    split_reasoning,
    too_many_problems,
)
from offprints.shared.lm.local_chat import read_reply
from offprints.shared.lm.prompts import ChatTemplate, encode_plain
from testkit.families import FAMILIES, byte_tokenizer, family_tokenizer, trl_template
from testkit.tiny import tiny_model


def template(name, **options):
    return ChatTemplate(byte_tokenizer(trl_template(name), bos="<s>"), **options)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("llama3_2", "assistant<|end_header_id|>\n\n"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_instruct_2507", "<|im_start|>assistant\n"),
        ("deepseek_r1_distill", "<｜Assistant｜><think>\n\n</think>\n\n"),
        ("olmo3_think", "assistant\n<think>\n</think>\n\n"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("idefics3", "Hi<end_of_utterance>\nAssistant:"),
    ],
)
def test_a_prompt_ends_where_the_answer_begins(name, ending):
    assert template(name).prompt("Hi").endswith(ending)
    assert not template(name).open_thought


def test_a_model_that_opens_a_thought_unasked_gets_a_closed_one():
    tokenizer = byte_tokenizer(trl_template("qwen3_instruct_2507") + "{# </think> #}")
    model = tiny_model(vocab_size=len(tokenizer))
    assert ChatTemplate(tokenizer, model=model).prompt("Hi").endswith("assistant\n")
    bias = torch.zeros(len(tokenizer)).index_fill(0, torch.tensor(tokenizer.encode("<think>")), 50)
    model.lm_head.bias = torch.nn.Parameter(bias)
    assert ChatTemplate(tokenizer, model=model).prompt("Hi").endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("name", "generated", "expected"),
    [
        ("qwen3_thinking_2507", "Hm", Reply("", "cut off", "Hm")),
        ("qwen3_thinking_2507", "Hm</s>", Reply("", "stop", "Hm")),
        ("qwen3_thinking_2507", "Hm\n</think>\n\nYes</s>", Reply("Yes", "stop", "Hm")),
        ("qwen3", "<think>Hm</think>Ye", Reply("Ye", "cut off", "Hm")),
        ("gptoss", "<|channel|>analysis<|message|>Hm", Reply("", "cut off", "Hm")),
        ("gptoss", "<|channel|>final<|message|>Yes</s>", Reply("Yes")),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes</s>",
            Reply("Yes", "stop", "Hm"),
        ),
        ("llama3_2", " Yes<pad></s>", Reply(" Yes")),
    ],
)
def test_a_thought_that_is_allowed_is_told_from_the_answer(name, generated, expected):
    chat = template(name, thinking=True)
    tokens = chat.tokenizer.encode(generated, add_special_tokens=False)
    ends = [chat.tokenizer.eos_token_id]
    assert read_reply(chat.tokenizer, tokens, ends, open_thought=chat.open_thought) == expected


def test_an_answer_about_the_marks_is_left_whole():
    text = "Qwen writes <think> and then </think>."
    assert split_reasoning(text) == ("", text)


@pytest.mark.parametrize(
    ("name", "written"),
    [("llama3_2", "%d %b %Y"), ("gptoss", "%Y-%m-%d")],
    ids=["Llama", "gpt-oss"],
)
def test_the_date_is_fixed_and_nothing_else_changes(name, written):
    today, fixed = datetime.date.today(), template(name, thinking=True)
    assert datetime.date(2025, 4, 24).strftime(written) in fixed.prompt("Hi")
    turns = [{"role": "user", "content": "Hi"}]
    own = fixed.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    dated = template(name, thinking=True, chat_template_kwargs={"date": str(today)})
    assert dated.prompt("Hi") == own
    assert ChatTemplate(fixed.tokenizer, **dated.about()).prompt("Hi") == own


@pytest.mark.parametrize("family", FAMILIES)
def test_a_system_message_is_read_and_there_is_no_second_bos(family):
    tokenizer = family_tokenizer(family)
    chat = ChatTemplate(tokenizer, system="Be brief.")
    assert "Be brief." in chat.prompt("Hi")
    for tokens in (chat.encode("Hi"), encode_plain(tokenizer, chat.prompt("Hi"))):
        assert tokens.count(tokenizer.bos_token_id) == bool(tokenizer.bos_token)


def test_a_templates_variables_reach_it():
    assert "Reasoning: low" in template(
        "gptoss", chat_template_kwargs={"reasoning_effort": "low"}
    ).prompt("Hi")


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("{{ messages[-1].content }}", {"system": "S"}, "drops the system prompt"),
        (trl_template("gemma"), {"system": "S"}, "refuses the conversation"),
        ("", {}, "no chat template"),
        ("x", {"chat_template_kwargs": {"enable_thinking": True}}, "--thinking"),
        ("x", {"chat_template_kwargs": {"tokenize": True}}, "no variable"),
        ("x", {"chat_template_kwargs": {"date": "May"}}, "date is 'May'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_template_cannot_honour_is_refused(source, options, words):
    with pytest.raises(InputError, match=words):
        lm.ChatTemplate(byte_tokenizer(source), **options)


def test_over_a_tenth_of_replies_that_are_no_answer_leave_a_result_undecided():
    bad = [
        Reply(" "),
        Reply("", "cut off", "Hm"),
        Reply("", "cut off", "Hm"),
        Reply("a", "refused"),
    ]
    problems = count_problems([Reply("a"), Reply("", tool_calls=("f",)), *bad])
    assert too_many_problems(problems, 40) is None
    assert too_many_problems(problems, 39) == (
        "4 of 39 replies are no answer (2 cut off while thinking, 1 empty, 1 refused). "
        "Raise --max-new-tokens, or add --no-thinking."
    )


def test_a_refusal_is_told_from_an_apology_or_a_doubt():
    refusals = [
        "I will not help with that.",
        "Unfortunately, I cannot help with that.",
        "Sorry, no.",
        "I'm sorry, but no.",
        "As an AI, this is beyond me.",
        "I’m sorry, but I can’t.",
        "I won't be able to help with that request.",
        "I can't intentionally introduce factual errors.",
        " I am unable to revise this.",
    ]
    answers = [
        "",
        "I can't be sure, but it may be Lyon.",
        "Sorry, it is Lyon.",
        "I'm sorry for your loss.",
        "I can't help but agree.",
        "No.",
        "It is Lyon.\nI cannot help with more.",
    ]
    assert list(filter(reads_as_refusal, refusals + answers)) == refusals


def test_openais_developer_is_the_system_where_a_template_has_no_such_role():
    turns = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    expected = template("qwen3", system="Be brief.").prompt("Why?")
    assert template("qwen3", system="Be long.").prompt(turns) == expected
