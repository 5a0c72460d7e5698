"""Hugging Face reward models and rewriters, on tiny random ones."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification
from trl import RewardConfig, RewardTrainer

from offprints.rm_contrast import Bank, Explanation, LocalRewriter, RewardModel, explain
from offprints.shared import lm
from offprints.shared.errors import InputError
from testkit.tiny import VOCABULARY, tiny_config, tiny_model, tiny_pairs, tiny_tokenizer

PROMPTS = ["why is it so?"] * 5
RESPONSES = ["it is", "no", "it is so.", "not so ok", "well it may be so or not"]
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def classifier(name="llama", **options):
    options = {"num_labels": 1, **options}
    if name in ("bert", "convbert"):
        sizes = {"vocab_size": len(VOCABULARY), "intermediate_size": 16, "initializer_range": 0.3}
        sizes["conv_kernel_size"] = 63  # ConvBERT's convolution then reaches the padding.
        config = AutoConfig.for_model(name, **ENCODER, **sizes, embedding_size=16, **options)
    else:
        config = tiny_config(name, **options)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_config(config).eval()


def marking_tokenizer(*, template=True):
    """It puts a mark in front of a text, as Llama's does, and between two, as BERT's does."""
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<unk> $A", pair="<unk> $A <eos> $B:1", special_tokens=[("<unk>", 2), ("<eos>", 1)]
    )
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.chat_template = tokenizer.chat_template if template else None
    return tokenizer


@torch.no_grad()
def logits_of(model, text, **more):
    ids = torch.tensor([tiny_tokenizer().encode(text)], device=model.device)
    return model(ids, **more).logits[0]


@pytest.mark.parametrize("pad", [0, 1, None], ids=["own pad", "pad is EOS", "no pad"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "convbert"])
def test_batched_scores_equal_single_ones(name, pad, device):
    model, tokenizer = classifier(name, pad_token_id=pad).to(device), marking_tokenizer()
    tokenizer.padding_side, tokenizer.pad_token = "left", None
    texts = [f"u:{PROMPTS[0]}<eos>a:{response}<eos>" for response in RESPONSES]
    expected = [logits_of(model, text).item() for text in texts]
    reward = RewardModel(model.train(), tokenizer)
    assert reward(PROMPTS, RESPONSES) == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) == 5
    assert (model.training, model.config.pad_token_id) == (True, pad)
    assert reward._classifier._ignores_padding is (name != "convbert")


def test_each_frame_gives_the_model_what_it_was_trained_on():
    tokenizer, encoder, decoder = (
        marking_tokenizer(template=False),
        classifier("bert"),
        classifier(),
    )
    pair = logits_of(encoder, "<unk>q<eos>no", token_type_ids=torch.tensor([[0, 0, 0, 1, 1]]))
    for model, options, expected in [
        (encoder, {}, pair),
        (encoder, {"frame": "response"}, logits_of(encoder, "<unk>no")),
        (decoder, {}, logits_of(decoder, "<unk>qno<eos>")),
    ]:
        assert RewardModel(model, tokenizer, **options)(["q"], ["no"]) == pytest.approx(
            expected.tolist()
        )
    with pytest.raises(InputError, match="no chat template"):
        RewardModel(decoder, tokenizer, frame="chat")


def test_a_system_message_reaches_the_reward_model_and_is_stored(tmp_path):
    model = classifier()
    reward = RewardModel(model, tiny_tokenizer(), system="rate")
    expected = logits_of(model, "s:rate<eos>u:q<eos>a:no<eos>")
    assert reward(["q"], ["no"]) == pytest.approx(expected.tolist())
    options = {"rewriter": lambda x: ["z"] * len(x), "attributes": ["any"]}
    explain(reward, [("q", "no", "yes")], **options).save(tmp_path / "x.json")
    assert Explanation.load(tmp_path / "x.json").chats["reward"]["system"] == "rate"
    with pytest.raises(InputError, match="for the frame 'chat'"):
        RewardModel(model, tiny_tokenizer(), frame="plain", system="rate")


def test_a_reward_model_is_float32_even_where_the_default_is_half(tmp_path, monkeypatch):
    monkeypatch.setattr("offprints.shared.lm.checkpoint.inference_dtype", lambda _: "bfloat16")
    classifier().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert RewardModel(tmp_path)._classifier.model.dtype == torch.float32
    assert RewardModel(tmp_path, dtype="bfloat16")._classifier.model.dtype == torch.bfloat16


def test_classes_give_log_odds_which_do_not_saturate():
    def reward(model, **options):
        return RewardModel(model, tiny_tokenizer(), frame="response", **options)(["q"], ["no"])[0]

    two, three = classifier(num_labels=2), classifier(num_labels=3)
    two.score.weight.data *= 1000
    low, high = logits_of(two, "no").tolist()
    assert abs(high - low) > 40
    assert (reward(two), reward(two, label="label_0")) == pytest.approx((high - low, low - high))
    odds = logits_of(three, "no").softmax(0)[2].logit().item()
    assert reward(three, label="LABEL_2") == pytest.approx(odds, abs=1e-5)
    with pytest.raises(InputError, match="label_0, label_1, label_2"):
        reward(three)
    three.config.problem_type = "regression"
    assert reward(three, label="label_2") == pytest.approx(logits_of(three, "no")[2].item())


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_that_is_too_long_loses_its_beginning(side):
    model, tokenizer = classifier(), tiny_tokenizer()
    tokenizer.truncation_side = side
    reward = RewardModel(model, tokenizer, frame="response", max_length=4)
    assert reward(["q"], ["abcdefgh"]) == pytest.approx(logits_of(model, "efgh").tolist())
    assert tokenizer.truncation_side == side


def test_an_edit_in_the_truncated_part_is_reported_and_is_no_semifactual():
    reward = RewardModel(classifier("gpt2"), tiny_tokenizer())
    rows = [("q", "a" * 70, "b" * 70), ("q", "a" + "x" * 70, "b" + "x" * 70), ("q", "a", "b")]

    def rewriter(requests):
        return [x.response + " z" if x.attribute == "end" else "z " + x.response for x in requests]

    with pytest.warns(UserWarning) as caught:
        result = explain(reward, rows, rewriter=rewriter, attributes=["start", "end"])
    assert "truncated 1 comparisons and 4 rewrites" in str(caught[-2].message)
    assert "truncated 1 of the tied" in str(caught[-1].message)
    assert (result.ties, result.invalid) == ((1,), {"unseen": 2})
    assert [x.valid for x in result.rewrites] == [False, True] * 2 + [True] * 4
    assert reward.truncated(["q", "q"], ["a" * 57, "a" * 58]) == [False, True]
    with pytest.raises(InputError, match="at most 64"):
        RewardModel(classifier("gpt2"), tiny_tokenizer(), max_length=65)


@pytest.mark.parametrize("kind", ["chat", "plain", "encoder", "lora"])
def test_what_reward_trainer_saves_scores_as_it_did_in_training(kind, tmp_path):
    is_chat = kind in ("chat", "lora")
    tokenizer, pairs = marking_tokenizer(template=is_chat), tiny_pairs(4, chat=is_chat)
    tokenizer.pad_token = None  # So the trainer pads with the end token, which also ends each text.
    base = classifier("bert") if kind == "encoder" else tiny_model(pad_token_id=None)
    base.save_pretrained(tmp_path / "base")
    quick = {"max_steps": 2, "learning_rate": 0.05, "bf16": False, "use_cpu": True}
    trainer = RewardTrainer(
        str(tmp_path / "base"),
        RewardConfig(str(tmp_path / "run"), **quick, save_strategy="no", report_to="none"),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="SEQ_CLS") if kind == "lora" else None,
    )
    trainer.train()
    trainer.save_model(str(tmp_path / "saved"))
    with torch.no_grad():
        batch = trainer.data_collator(list(trainer.train_dataset))
        expected = trainer.model.eval()(**batch).logits.view(2, 4).T.sort().values

    state = torch.get_rng_state()
    for reward in (tmp_path / "saved", RewardModel(trainer.model, tokenizer)):
        result = explain(reward, pairs, rewriter=lambda x: ["z"] * len(x), attributes=["any"])
        found = [[x.rejected_score, x.chosen_score] for x in result.preferences]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_a_language_model_is_not_taken_for_a_reward_model(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"no weights for score\.weight"):
        RewardModel(tmp_path)
    with pytest.raises(InputError, match="must be a sequence classifier"):
        RewardModel(tiny_model(), tiny_tokenizer())


@pytest.mark.filterwarnings("ignore")
def test_a_local_rewriter_does_not_depend_on_its_batches(words, device):
    model = tiny_model().to(device)

    def rewrites(**options):
        rewriter = LocalRewriter(
            model, tiny_tokenizer(), mode="one-step", max_new_tokens=6, **options
        )
        names = ["clarity", "verbosity"]
        return explain(words, [("q", "a b c", "d")], rewriter=rewriter, attributes=names).rewrites

    batched = rewrites()
    assert [(x.text, x.status) for x in batched] == [
        (x.text, x.status) for x in rewrites(batch_size=1)
    ]
    assert len({x.text for x in batched}) > 1
    assert "cut_off" in {x.status for x in batched}


@pytest.mark.filterwarnings("ignore")
def test_random_draws_differ_and_a_full_bank_loads_no_model(words, tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path / "m")
    tiny_tokenizer().save_pretrained(tmp_path / "m")

    def texts():
        rewriter = LocalRewriter(tmp_path / "m", mode="random", max_new_tokens=90, batch_size=15)
        bank = Bank(tmp_path / "bank", rewriter, both_ways=False)
        return [x.text for x in explain(words, [("q", "a b", "d")], rewriter=bank).rewrites]

    state, first = torch.get_rng_state(), texts()
    assert len(set(first[:15])) > 10
    assert torch.equal(state, torch.get_rng_state())
    for _ in range(20):  # Until each draw that was cut off or empty has been made good.
        if len(Bank(tmp_path / "bank")) < 30:
            first = texts()
    monkeypatch.delattr(lm.Checkpoint, "load")
    assert texts() == first


def test_a_local_rewriters_name_follows_its_weights_and_template():
    def name(seed=0, template="", **options):
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template += template
        return LocalRewriter(tiny_model(seed=seed), tokenizer, **options).name

    assert len({name(), name(), name(seed=1), name(template=" "), name(system="edit")}) == 4
