import json
import math
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from offprints.mixcpt import select
from offprints.mixcpt._adapters import scoring
from offprints.mixcpt._adapters.template import template_settings, with_template
from offprints.mixcpt._method import selection
from testkit.families import byte_tokenizer, trl_template
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer

PAIRS = tiny_pairs(9, answer=(1, 20))
ROWS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
TOKENIZER = tiny_tokenizer()


def own_loss(model, context, response):
    """The model's own loss on one row, with the context masked."""
    asked, answer = TOKENIZER.encode(context), TOKENIZER.encode(response)
    ids, labels = (torch.tensor([row + answer]) for row in (asked, [-100] * len(asked)))
    return model(ids.to(model.device), labels=labels.to(model.device)).loss.item()


def expected_scores(model, rule):
    asked = [own_loss(model, f"u:{row['prompt']}<eos>a:", row["completion"]) for row in ROWS]
    if rule == "perplexity":
        return [math.exp(loss) for loss in asked]
    alone = [own_loss(model, "<eos>", row["completion"]) for row in ROWS]
    return [first / second for first, second in zip(asked, alone, strict=True)]


@pytest.mark.parametrize("batch_tokens", [1, 2048])
@pytest.mark.parametrize(("rule", "highest"), [("perplexity", False), ("format_alignment", True)])
def test_scores_are_the_models_own_losses_in_any_batches(
    rule, highest, batch_tokens, device, monkeypatch
):
    monkeypatch.setattr(scoring, "BATCH_TOKENS", batch_tokens)
    monkeypatch.setattr(selection, "BLOCK_ROWS", 4)
    model = tiny_model("gemma").to(device)
    scores = expected_scores(model, rule)
    best = sorted(range(9), key=scores.__getitem__, reverse=highest)[:5]

    chosen = select(model, TOKENIZER, ROWS, keep=5, rule=rule)
    assert [pick.origin for pick in chosen.picks] == [f"rows, row {index}" for index in best]
    assert [pick.score for pick in chosen.picks] == pytest.approx(
        [scores[i] for i in best], rel=1e-5
    )
    responses = [row["completion"][0]["content"] for row in chosen.rows]
    assert responses == [ROWS[index]["completion"] for index in best]
    assert chosen.mean_tokens_kept == sum(map(len, responses)) / 5
    assert chosen.mean_tokens == sum(len(row["completion"]) for row in ROWS) / 9


def test_a_preference_is_scored_on_its_chosen_response_and_the_model_is_left_alone():
    model, state = tiny_model("gpt2").train(), torch.get_rng_state()
    pairs, rows = (select(model, TOKENIZER, data, keep=99) for data in (PAIRS, ROWS))
    assert pairs.picks == rows.picks and len(pairs.picks) == 9
    assert pairs.rows.column_names == ["prompt", "chosen", "rejected"]
    assert model.training and not model.lm_head._forward_pre_hooks
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("thought", ["", "Hm."])
def test_only_the_answer_is_scored_and_after_any_thought(thought):
    tokenizer = byte_tokenizer(trl_template("qwen3_thinking_2507"), eos="<|im_end|>")
    model = tiny_model(vocab_size=len(tokenizer))
    response = f"<think>{thought}</think>Blue." if thought else "Blue."
    rows = [{"prompt": "Sky?", "completion": text} for text in (response, "<think>Unfinished")]
    chosen = select(model, tokenizer, rows, keep=2)
    opening = "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"
    ids = torch.tensor([tokenizer.encode(f"{opening}<think>\n{thought}\n</think>\n\nBlue.")])
    labels = ids.masked_fill(torch.arange(ids.numel()) < ids.numel() - 5, -100)
    assert (chosen.unfit, chosen.picks[0].tokens) == (1, 5)
    assert chosen.picks[0].score == pytest.approx(model(ids, labels=labels).loss.exp().item())


def test_scores_in_bfloat16_are_close_to_those_in_float32():
    full, half = (
        {pick.origin: pick.score for pick in select(model, TOKENIZER, ROWS, keep=9).picks}
        for model in (tiny_model(), tiny_model().bfloat16())
    )
    assert half == pytest.approx(full, rel=0.05)


def test_the_random_rule_follows_its_seed():
    first, again, other = (
        select(tiny_model(), TOKENIZER, ROWS, keep=4, rule="random", seed=seed).picks
        for seed in (0, 0, 1)
    )
    assert first == again != other


def test_rows_that_cannot_be_trained_on_are_no_candidates():
    tokenizer = tiny_tokenizer()
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    short = {"prompt": "a", "chosen": "b", "rejected": "c"}
    rows = [{**short, "rejected": "c" * 9}, short, {**short, "system": "s"}]
    chosen = select(tiny_model(), tokenizer, rows, keep=3, max_length=10)
    assert (chosen.candidates, chosen.unfit, chosen.picks[0].origin) == (1, 2, "rows, row 1")
    with pytest.raises(ValueError, match="No dialogue fits"):
        select(tiny_model(), tokenizer, rows, keep=3, max_length=4)


def test_cached_scores_are_reused_for_the_same_weights_only(tmp_path):
    model, other = tiny_model(), tiny_model(seed=1)
    first = select(model, TOKENIZER, ROWS, keep=3, cache=tmp_path)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran again"))
    assert select(model, TOKENIZER, ROWS, keep=3, cache=tmp_path).picks == first.picks
    found = select(other, TOKENIZER, ROWS, keep=3, cache=tmp_path)
    assert found.picks == select(other, TOKENIZER, ROWS, keep=3).picks != first.picks


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": 0}, "keep"),
        ({"rule": "easy"}, "one of perplexity"),
        ({"max_length": 65}, "64 tokens"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        select(tiny_model("gpt2"), TOKENIZER, ROWS, **{"keep": 1, **options})


def test_a_base_model_gets_a_plain_template_or_borrows_one(tmp_path, caplog):
    def rendered(source):
        base = tiny_tokenizer()
        base.chat_template = None
        with_template(base, template_settings(base, source))
        turns = [{"role": r, "content": r[0]} for r in ("user", "assistant", "user")]
        return base.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    assert rendered(None) == "### User\nu\n### Assistant\na<eos>### User\nu\n### Assistant\n"
    assert "no chat template" in caplog.text
    chat = tiny_tokenizer()
    chat.save_pretrained(tmp_path)
    expected = "u:u<eos>a:a<eos>u:u<eos>a:"
    assert rendered(tmp_path) == rendered(tmp_path / "chat_template.jinja") == expected

    chat.add_special_tokens({"eos_token": "<end>"})
    chat.save_pretrained(tmp_path)
    (tmp_path / "none.jinja").write_text("hello")
    for source, words in ((tmp_path, "'<end>'"), (tmp_path / "none.jinja", "leaves the messages")):
        with pytest.raises(ValueError, match=words):
            rendered(source)


def test_the_command_writes_the_rows_that_python_selects(command):
    options = {"model": "model", "data": "pairs.jsonl", "keep": 3, "rule": "format_alignment"}
    outcome = command("select", **options)
    assert (outcome.code, outcome.err) == (0, "") and "3 of 12" in outcome.out
    expected = select(tiny_model(), TOKENIZER, "pairs.jsonl", keep=3, rule="format_alignment")
    written = [json.loads(line) for line in Path("out/selected.jsonl").read_text().splitlines()]
    assert written == list(expected.rows)
    result = json.loads(command("select", "--json", **options).out)["data"]
    assert (result["rule"], result["picks"][0]) == ("format_alignment", vars(expected.picks[0]))
    command("select", **options | {"data": "out/selected.jsonl"}).assert_refused("is an input")


def test_cached_scores_follow_an_adapters_switches(tmp_path):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model(), lora)
    model.add_adapter("other", lora)

    def picks():
        cached = select(model, TOKENIZER, ROWS, keep=3, cache=tmp_path).picks
        assert cached == select(model, TOKENIZER, ROWS, keep=3).picks
        return cached

    first = picks()
    with model.disable_adapter():
        assert picks() != first
    model.set_adapter("other")
    assert picks() != first
