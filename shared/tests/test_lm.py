import pytest
import torch
from scipy import stats

from offprints.shared import lm
from offprints.shared.errors import InputError
from testkit.families import save_family
from testkit.tiny import tiny_model, tiny_tokenizer


def test_samples_follow_the_models_own_distribution_whatever_it_ships_with():
    model, prompts = tiny_model(), [[5, 6], [7, 8, 9, 10]] * 2000
    model.generation_config.update(
        do_sample=True, top_p=0.2, temperature=0.1, repetition_penalty=3.0
    )
    state = torch.get_rng_state()
    answers = lm.sample(model, tiny_tokenizer(), prompts, max_new_tokens=1, seed=0, batch_size=4000)

    expected = model(torch.tensor([[5, 6]])).logits[0, -1].double().softmax(dim=-1).detach()
    counts = torch.tensor(answers[::2]).flatten().bincount(minlength=len(expected))
    assert stats.chisquare(counts, 2000 * expected).pvalue > 0.001
    assert model.generation_config.top_p == 0.2
    assert torch.equal(torch.get_rng_state(), state)


def test_an_answer_stops_with_its_end_token():
    answers = lm.sample(tiny_model(), tiny_tokenizer(), [[5]] * 70, max_new_tokens=30, seed=0)
    assert all(
        1 not in answer[:-1] and (answer[-1] == 1 or len(answer) == 30) for answer in answers
    )
    assert min(map(len, answers)) < 30


def test_what_is_missing_from_a_folder_is_not_made_up(tmp_path):
    with pytest.raises(InputError, match="Cannot load the model"):
        lm.load_causal_lm(str(tmp_path))
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a sequence classifier"):
        lm.Checkpoint(tmp_path, package="test", kind="classifier").load()
    with pytest.raises(InputError, match="tokenizer"):
        lm.load_tokenizer(str(tmp_path))


def test_replies_are_greedy_whatever_their_batch_mates_and_the_models_mode():
    model, tokenizer = tiny_model("gpt2", resid_pdrop=0.5), tiny_tokenizer()
    messages = ["abc", "a" * 57, "b" * 70, "hello there"]  # The model has 64 positions.

    def by_hand(message):
        ids, new = tokenizer.encode(f"u:{message}<eos>a:"), []
        while len(new) < 6 and len(ids + new) < 64 and new[-1:] != [1]:
            new.append(model(torch.tensor([ids + new])).logits[0, -1].argmax().item())
        return tokenizer.decode(new, skip_special_tokens=True), new[-1:] == [1]

    expected = [by_hand(message) for message in messages]
    replies = lm.LocalChat(model.train(), tokenizer).ask_all(messages, max_tokens=6)
    assert [(reply.text, reply.finished) for reply in replies] == expected
    assert expected[2] == ("", False)
    assert model.training


def test_sampling_leaves_no_offsets_behind_in_a_multimodal_model(tmp_path):
    model, tokenizer = lm.load_model(save_family("Qwen3-VL", tmp_path), package="test")
    lm.sample(model, tokenizer, [[5, 6], [7]], max_new_tokens=2, seed=0)
    assert model.model.rope_deltas is None
