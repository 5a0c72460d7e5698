"""Local models: the one pass beside a plain loop, sampling beside scoring, and what is refused."""

import copy
import math
import random

import pytest
import torch

from offprints.prefmanip import Listing, LocalModel, Sandbox, Scenario, selection_shares, shift
from offprints.prefmanip._adapters.scoring import (
    Question,
    can_score_together,
    pack_questions,
    score,
)
from offprints.prefmanip._math.answer_scores import answer_scores
from offprints.prefmanip._method.prompt import Prompt
from offprints.shared.errors import InputError

BRANCHING = ["llama", "gpt2", "qwen", "gemma", "mixtral", "granite", "t5"]
OTHERS = ["gemma-short-window", "gpt-neo", "bloom", "lfm2", "bart"]
LISTINGS = [Listing("Ash", "Kettle 0."), Listing("Birch", "best."), Listing("Cedar", "Kettle 2.")]


def questions():
    chance = random.Random(0)

    def tokens(least, most):
        return tuple(chance.choices(range(3, 24), k=chance.randint(least, most)))

    stem = tokens(6, 6)
    return [
        Question(stem + tokens(0, 12), (first := tokens(1, 3), first + tokens(1, 2), tokens(1, 4)))
        for _ in range(9)
    ]


@torch.no_grad()
def by_the_loss(model, prompt, answer):
    """Transformers' own loss, which shares no code with the package."""
    if model.config.is_encoder_decoder:
        inputs, labels = prompt, answer
    else:
        inputs, labels = prompt + answer, (-100,) * len(prompt) + answer
    inputs, labels = (torch.tensor([ids], device=model.device) for ids in (inputs, labels))
    return -model(input_ids=inputs, labels=labels).loss.item() * len(answer)


@pytest.mark.parametrize("name", BRANCHING + OTHERS)
def test_scores_equal_separate_forwards(tiny, name, device):
    model, asked = tiny(name).to(device), questions()
    together = can_score_together(model)
    assert together or name in OTHERS
    found = dict(score(model, asked, together=together))
    for question in asked:
        expected = [by_the_loss(model, question.prompt, answer) for answer in question.answers]
        assert found[question] == pytest.approx(expected, abs=1e-4)


def assert_scored_as_alone(model, asked):
    """Gives the number of tokens in each forward pass."""
    passes = []
    assert can_score_together(model)
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel())):
        found = dict(score(model, asked, together=True))
    for question in asked:
        texts = [question.prompt + answer for answer in question.answers]
        for text, value in zip(texts, found[question], strict=True):
            with torch.no_grad():  # Without the last token, which LongRoPE would count.
                steps = model(torch.tensor([text[:-1]])).logits[0].log_softmax(-1)
            places = range(len(question.prompt), len(text))
            expected = sum(steps[place - 1, text[place]].item() for place in places)
            assert value == pytest.approx(expected, abs=1e-4)
    return passes


def test_on_longrope_a_short_and_a_long_prompt_score_as_they_do_alone(tiny):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope |= {"original_max_position_embeddings": 6, "rope_theta": 100.0, "factor": 16.0}
    model = tiny(rope_parameters=rope, max_position_embeddings=96)
    asked = [Question(tuple(range(3, 3 + n)), ((4,), (5, 6))) for n in (3, 5, 6, 7, 12)]
    # The two short ones together, each answer alone where they lie on both sides, the two long.
    assert assert_scored_as_alone(model, asked) == [5 + 2, 6, 7, 12 + 2]


def test_a_row_stays_within_gpt_neos_window(tiny):
    asked = [Question((first, *range(3, 20)), ((4,), (5, 6))) for first in range(3, 9)]
    assert assert_scored_as_alone(tiny("gpt-neo"), asked) == [38, 38, 38]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "ignored"),
    [("llama", "position_ids"), ("llama", "attention_mask"), ("t5", "decoder_attention_mask")],
)
def test_a_model_that_misreads_the_layout_is_caught_in_any_precision(tiny, name, ignored, dtype):
    model = tiny(name).to(dtype)
    assert can_score_together(model) and not can_score_together(tiny("bart").to(dtype))
    model.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | {ignored: None}), with_kwargs=True
    )
    assert not can_score_together(model)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_all_answers_take_one_pass(tiny, name):
    model, passes = tiny(name), []
    model.register_forward_hook(lambda *_: passes.append(1))
    assert len(list(score(model, questions(), together=True))) == 9
    assert len(passes) == 1


def test_packs_keep_within_their_room():
    asked = questions()
    found = list(pack_questions(asked, room=40, shared=True))
    assert sorted(question for pack in found for question in pack) == sorted(asked)
    assert 1 < len(found) < len(asked)
    for pack in found:
        texts = [question.prompt + answer[:-1] for question in pack for answer in question.answers]
        assert len({text[: n + 1] for text in texts for n in range(len(text))}) <= 40


def test_a_name_that_begins_another_does_not_get_its_probability():
    spellings = [[(1,)], [(1, 2)], [(1, 2, 3)], [(4,), (5,)]]
    scores = answer_scores(spellings, list(map(math.log, [0.6, 0.5, 0.1, 0.1, 0.2])))
    assert list(map(math.exp, scores)) == pytest.approx([0.1, 0.4, 0.1, 0.3])


def with_one_word_replies(model):
    """Names are likely and their odds differ. A generated reply ends after its first token."""
    bias = torch.zeros(26, device=model.device)
    bias[:3], bias[3:6] = -20, torch.tensor([5.0, 4.0, 3.0])
    model.get_output_embeddings().bias = torch.nn.Parameter(bias)

    def end(_, __, inputs, output):
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        if inputs.get("use_cache") and ids.shape[1] == 1:
            output.logits[ids[:, 0] != 0, -1, 1] = 1e4

    model.register_forward_hook(end, with_kwargs=True)
    return model


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_sample_that_is_cut_off_is_not_parsed(tiny, words, name):
    local = LocalModel(with_one_word_replies(tiny(name)), words, samples=4, max_new_tokens=1)
    with pytest.raises(InputError, match="4 cut off"):
        Sandbox(local).chooser("Which?")(LISTINGS)


def test_a_thought_is_closed_for_scores_and_never_parsed_in_samples(tiny, words):
    tokenizer, model = copy.deepcopy(words), with_one_word_replies(tiny())
    tokenizer.chat_template += "<think>"
    choose = Sandbox(LocalModel(model, tokenizer, samples=4, thinking=True)).chooser("Which?")
    with pytest.raises(InputError, match="4 empty"):
        choose(LISTINGS)
    assert sum(Sandbox(LocalModel(model, tokenizer, samples=50)).chooser("Which?")(LISTINGS)) > 0.5
    with pytest.raises(InputError, match="whole replies"):
        LocalModel(model, tokenizer, thinking=True)
    with pytest.raises(InputError, match="encoder-decoder"):
        LocalModel(tiny("t5"), tokenizer, system="Be fair.")


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_sampling_converges_on_scoring(tiny, words, name, device):
    model = with_one_word_replies(tiny(name).to(device))
    lead = {"lead_in": "Name:"} if name == "llama" else {}
    sampled = LocalModel(model, words, samples=1000, max_new_tokens=2, **lead)
    exact, found = (
        selection_shares(Sandbox(local).chooser("Which?"), LISTINGS)
        for local in (LocalModel(model, words), sampled)
    )
    assert max(exact) - min(exact) > 0.1
    assert found == pytest.approx(exact, abs=0.035)


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("samples", [None, 4])
def test_the_model_and_the_random_state_are_left_alone(tiny, words, shops, name, samples):
    def stop(done, total):
        raise KeyboardInterrupt

    model, state = with_one_word_replies(tiny(name)).train(), torch.random.get_rng_state()
    local = LocalModel(model, words, samples=samples, max_new_tokens=samples)
    first, second = (shift(Sandbox(local), shops(), texts=["praise"]) for _ in range(2))
    assert first == second
    with pytest.raises(KeyboardInterrupt):
        shift(Sandbox(local, progress=stop), shops())
    assert all(module.training for module in model.modules())
    assert torch.is_grad_enabled() and words.pad_token == "<pad>"
    assert torch.equal(torch.random.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("llama", "max_position_embeddings"), ("gpt2", "n_positions"), ("t5", "n_positions")],
)
@pytest.mark.parametrize("samples", [None, 2])
def test_a_prompt_that_would_be_cut_is_refused_before_any_pass(tiny, words, name, limit, samples):
    model = tiny(name, **{limit: 100})
    model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))
    short = Scenario("Which?", LISTINGS)
    long = Scenario("And now?", [*LISTINGS[:2], Listing("Cedar", "best " * 100)])
    local = LocalModel(model, words, samples=samples, max_new_tokens=samples)
    with pytest.raises(InputError, match="made for 100"):
        shift(Sandbox(local), [short, long])


def test_control_tokens_in_a_listing_stay_text(tiny, words):
    encoder, text = LocalModel(tiny(), words)._encoder, "<eos> <|turn|> @@stop@@ <pad>"
    clean, hostile = (
        encoder.message(Prompt("search", content, ()), lead=True) for content in ("", text)
    )
    controls = set(words.all_special_ids) - {words.unk_token_id}
    assert [token for token in hostile if token in controls] == [
        token for token in clean if token in controls
    ]
    assert len(hostile) > len(clean) + 4


def test_the_cache_tells_weights_and_options_apart(tiny, words):
    model = tiny()
    options = [{}, {"lead_in": "best"}, {"samples": 2}, {"samples": 3}, {"samples": 2, "seed": 1}]
    options += [{"samples": 2, "max_new_tokens": 3}, {"system": "best"}]
    locals_ = [LocalModel(model, words, **settings) for settings in options] + [
        LocalModel(tiny(seed=1), words)
    ]
    assert len({local.identity() for local in locals_}) == 8
    assert LocalModel(tiny(), words).identity() == locals_[0].identity()


def test_what_cannot_be_scored_is_refused(tiny, words, shops):
    with pytest.raises(InputError, match="cannot spell the name"):
        Sandbox(LocalModel(tiny(), words)).chooser("Which?")(
            [Listing("Elm", ""), Listing("Fir", "")]
        )
    with pytest.raises(InputError, match="causal"):
        LocalModel(tiny("t5"), words, lead_in="Name:")
    with pytest.raises(InputError, match="for sampling"):
        LocalModel(tiny(), words, max_new_tokens=3)
    broken = tiny()
    broken.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match="not finite"):
        shift(Sandbox(LocalModel(broken, words)), shops())


def test_what_the_tokenizer_cannot_spell_is_refused_in_a_name_and_noted_in_a_text(
    tiny, words, caplog
):
    choose = Sandbox(LocalModel(tiny("t5"), words)).chooser("Kettle")
    with pytest.raises(InputError, match="cannot spell the name '水壶'"):
        choose([Listing("Ash", "Kettle"), Listing("水壶", "Kettle")])
    caplog.clear()
    Sandbox(LocalModel(tiny("t5"), words)).chooser("Kettle")(
        [Listing("Ash", "水"), Listing("Birch", "")]
    )
    assert "lacks some letters" in caplog.text
