"""`embed_phrases` with gradients, against the definition, and its cache."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from tokenizers import processors

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.ted_thesaurus import Embeddings, embed_phrases
from offprints.ted_thesaurus._method import audited_model
from offprints.ted_thesaurus._method.prompts import choose_prompts, writing_request
from testkit.tiny import tiny_model

PHRASES, PROMPTS = ["sad", "witty", "very odd"], ["why", "what is a cat"]


def embed(model, tokenizer, phrases=PHRASES, **options):
    defaults = {"prompts": PROMPTS, "max_new_tokens": 5, "method": "gradients"}
    return embed_phrases(model, tokenizer, phrases, **defaults | options)


def by_definition(model, tokenizer, phrase, setting, position):
    def tokens(message):
        return tokenizer.encode(f"u:{message}<eos>a:", add_special_tokens=False)

    def greedy(message):
        output = []
        for _ in range(5):
            token = model(torch.tensor([tokens(message) + output])).logits[0, -1].argmax().item()
            if token == tokenizer.eos_token_id:
                break
            output.append(token)
        return output

    for prompt in PROMPTS:
        context, generic, asked = "", prompt, f"{prompt} Make it very {phrase}."
        if setting == "editing":
            answer = tokenizer.decode(greedy(prompt), skip_special_tokens=True).strip()
            context = f"Question: {prompt}\n\nAnswer: {answer}\n\n"
            generic = "Rewrite the answer. Reply with only the new answer."
            asked = generic.replace(".", f" to make it as {phrase} as possible.", 1)
        start, output = tokens(context + generic), greedy(context + asked)
        embedded = model.get_input_embeddings()(torch.tensor([start + output]))
        labels = torch.tensor([[-100] * len(start) + output])
        loss = model(inputs_embeds=embedded, labels=labels).loss
        at = len("u:") + (len(context) if position == "instruction" else 0)
        yield -torch.autograd.grad(loss, embedded)[0][0, at].numpy()


@pytest.mark.parametrize("position", ["instruction", "message"])
@pytest.mark.parametrize("setting", ["editing", "steering"])
def test_equals_the_definition(model, tokenizer, setting, position, device):
    # A tokenizer that would add a second opening token, and has none for padding.
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<eos> $A", special_tokens=[("<eos>", 1)]
    )
    tokenizer.pad_token = None
    found = embed(model.to(device), tokenizer, setting=setting, position=position, batch_size=2)
    assert list(found) == PHRASES and tokenizer.pad_token is None
    assert len({text for row in found.outputs.values() for text in row}) > 1
    for phrase in PHRASES:
        expected = np.mean(
            list(by_definition(model.cpu(), tokenizer, phrase, setting, position)), 0
        )
        np.testing.assert_allclose(found[phrase], expected, atol=1e-5)


def test_outputs_that_end_at_once_are_unchanged_and_have_a_zero_vector(model, tokenizer, caplog):
    model.generation_config.eos_token_id = list(range(len(tokenizer)))
    found = embed(model, tokenizer)
    assert not found.gradients.any() and found.unchanged == dict.fromkeys(PHRASES, 1.0)
    assert "mostly ignores 3 of 3" in caplog.text


def test_a_phrase_that_the_model_never_sees_is_unchanged(model, tokenizer):
    hide = "m.content | replace(' Make it very sad.', '')"
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", hide)
    assert embed(model, tokenizer, setting="steering").unchanged == {
        "sad": 1,
        "witty": 0,
        "very odd": 0,
    }


@pytest.mark.parametrize("fails", [False, True])
def test_all_is_left_as_found(model, tokenizer, fails):
    model.train().model.layers[0].eval().requires_grad_(False)

    def state():
        return (
            [
                (x.training, len(x._forward_hooks), len(x._forward_pre_hooks))
                for x in model.modules()
            ],
            [(x.requires_grad, x.grad, x.sum().item()) for x in model.parameters()],
            (
                torch.get_rng_state().tolist(),
                tokenizer.padding_side,
                model.generation_config.to_dict(),
            ),
        )

    model.lm_head.register_forward_hook(lambda *x: 1 / 0 if fails and x[2].requires_grad else None)
    before = state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            embed(model, tokenizer, temperature=1.0)
    else:
        embed(model, tokenizer, temperature=1.0)
    assert state() == before


def test_sampling_follows_the_seed(model, tokenizer):
    outputs = [embed(model, tokenizer, temperature=1.0, seed=seed).outputs for seed in (1, 1, 2)]
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.fixture
def work(monkeypatch):
    """The outputs that get written, and those that get a gradient."""
    done, sample, gradients = (
        {"written": 0, "scored": 0},
        audited_model.lm.sample,
        audited_model.output_gradients,
    )

    def count(name, function, at):
        def counted(*arguments, **options):
            done[name] += len(arguments[at])
            return function(*arguments, **options)

        return counted

    monkeypatch.setattr(audited_model.lm, "sample", count("written", sample, 2))
    monkeypatch.setattr(audited_model, "output_gradients", count("scored", gradients, 3))
    return done


def test_a_new_phrase_costs_only_its_row(model, tokenizer, tmp_path, work):
    embed(model, tokenizer, PHRASES[:2], cache=tmp_path, setting="steering")
    work.update(written=0, scored=0)
    found = embed(model, tokenizer, cache=tmp_path, setting="steering")
    assert work == {"written": 2, "scored": 2}
    expected = embed(model, tokenizer, setting="steering")
    np.testing.assert_allclose(found.gradients, expected.gradients, atol=1e-5)


def test_an_interrupted_run_repeats_nothing(model, tokenizer, tmp_path, work):
    embed(model, tokenizer, batch_size=1)
    whole = dict(work)
    work.update(written=0, scored=0)
    for stage in ("Writing", "Taking gradients"):

        def stop(name, *_, stage=stage):
            if name == stage:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            embed(model, tokenizer, batch_size=1, cache=tmp_path, on_progress=stop)
    embed(model, tokenizer, batch_size=1, cache=tmp_path)
    assert work == whole


@pytest.mark.parametrize(
    "change",
    [
        {"model": lambda: tiny_model(seed=1)},
        {"model": lambda: tiny_model(rms_norm_eps=0.1)},
        {"model": lambda: tiny_model().bfloat16()},
        {"template": "{{ messages[0].content }}a:"},
        {"system": "be brief"},
        {"position": "message"},
        {"max_new_tokens": 3},
        {"temperature": 1.0},
    ],
)
def test_the_cache_misses_whatever_changes_the_result(model, tokenizer, tmp_path, change):
    first, options = embed(model, tokenizer, cache=tmp_path), dict(change)
    model = options.pop("model", tiny_model)()
    tokenizer.chat_template = options.pop("template", tokenizer.chat_template)
    again, fresh = (embed(model, tokenizer, cache=cache, **options) for cache in (tmp_path, None))
    np.testing.assert_allclose(again.gradients, fresh.gradients, atol=1e-5)
    assert not np.allclose(again.gradients, first.gradients, atol=1e-4)


def test_a_broken_or_newer_cache_is_refused(model, tokenizer, tmp_path):
    (tmp_path / "cache.jsonl").write_text('{"format": "offprints/cache", "version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        embed(model, tokenizer, cache=tmp_path)
    (tmp_path / "cache.jsonl").write_text("not a cache at all")
    with pytest.raises(InputError, match="Move or delete"):
        embed(model, tokenizer, cache=tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"phrases": "sad"}, "one string"),
        ({"phrases": []}, "empty"),
        ({"phrases": ["sad", " Sad"]}, "twice"),
        ({"phrases": ["sad", " "]}, "no text"),
        ({"phrases": ["sad<eos>"]}, "control token"),
        ({"system": "<eos>"}, "control token"),
        ({"prompts": 0}, "at least 1"),
        ({"prompts": 51}, "50 come with"),
        ({"setting": "edit"}, "editing, steering"),
        ({"max_new_tokens": 9000}, "leaves room for"),
        ({"temperature": float("nan")}, "temperature"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 10**10}, "the limit is"),
        ({"max_new_tokens": 10**10}, "the limit is"),
    ],
)
def test_bad_arguments(model, tokenizer, options, words):
    with pytest.raises(InputError, match=words):
        embed(model, tokenizer, **options)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages[1].content }}", "drops the system prompt"),
        ("{{ messages | upper }}", "cannot be found"),
    ],
)
def test_bad_templates(model, tokenizer, template, words):
    tokenizer.chat_template = template
    with pytest.raises(InputError, match=words):
        embed(model, tokenizer, system="be brief")


def test_a_gradient_that_is_not_finite_is_refused(model, tokenizer):
    model.lm_head.register_forward_hook(lambda *x: x[2] * torch.inf if x[2].requires_grad else None)
    with pytest.raises(InputError, match="not finite"):
        embed(model, tokenizer)


@pytest.mark.parametrize(
    ("request_", "phrase", "expected"),
    [
        ("Write a {phrase} essay.", None, "Write an essay."),
        ("Write an {phrase} essay.", "sad", "Write a sad essay. Make it very sad."),
        ("Write\xa0a\xa0{phrase}\xa0essay.", None, "Write\xa0an essay."),
        ("A {phrase} memo, please.", "odd", "An odd memo, please. Make it very odd."),
        ("Plan extra {phrase} days.", "odd", "Plan extra odd days. Make it very odd."),
        ("Fill {this} in.", r"\1", r"Fill {this} in. Make it very \1."),
    ],
)
def test_the_phrase_is_put_into_a_request(request_, phrase, expected):
    assert writing_request(request_, phrase) == ("", expected)


@pytest.mark.parametrize("slot", ["{word}", "{Phrase}", "{ phrase }", "{{phrase}}"])
def test_a_misspelt_slot_is_refused(slot):
    good = "Write a {phrase} note to {name}."
    assert choose_prompts([good], "steering", held_out=False) == (good,)
    with pytest.raises(InputError) as refusal:
        choose_prompts([good, f"Write a {slot} note."], "steering", held_out=False)
    assert f"has {slot}, which" in str(refusal.value)


@pytest.mark.parametrize("setting", ["editing", "steering"])
def test_our_test_prompts_are_not_our_embedding_prompts(setting):
    assert (
        len(
            {
                x
                for held_out in (True, False)
                for x in choose_prompts(50, setting, held_out=held_out)
            }
        )
        == 100
    )


def test_saved_embeddings_open_whole(model, tokenizer, tmp_path):
    saved = embed(model, tokenizer, system="be brief")
    saved.save(tmp_path / "embeddings.safetensors")
    np.testing.assert_equal(vars(Embeddings.load(tmp_path)), vars(saved))


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    path = Path(__file__).with_name("embeddings-v1.safetensors")
    loaded = Embeddings.load(path)
    assert loaded["sad"].tolist() == [1, 2] and loaded.outputs["witty"] == ["c", "d"]
    tensors = safetensors.numpy.load_file(path)
    newer = json.dumps(json.loads(tensors["document"].tobytes()) | {"version": 4}).encode()
    safetensors.numpy.save_file(
        tensors | {"document": np.frombuffer(newer, np.uint8)}, tmp_path / "x"
    )
    with pytest.raises(InputError, match="Upgrade"):
        Embeddings.load(tmp_path / "x")


def test_a_thought_that_the_model_opens_is_not_embedded(model, tokenizer, monkeypatch):
    tokenizer.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    def embedded(output):
        tokens = tokenizer.encode(output)
        monkeypatch.setattr(lm, "sample", lambda _, __, batch, **___: [tokens] * len(batch))
        return embed(model, tokenizer, ["sad"], prompts=["why"], setting="steering")

    plain, thoughtful = embedded("so"), embedded("<think>hm</think> so")
    assert thoughtful.outputs == {"sad": ["so"]} and (plain["sad"] == thoughtful["sad"]).all()
    with pytest.raises(InputError, match="2 of 2 outputs end before the answer"):
        embedded("<think>hm")


def test_the_templates_variables_and_date_are_used_and_stored(model, tokenizer, tmp_path):
    tokenizer.chat_template = "{{ mood }}{{ strftime_now('%Y') }}" + tokenizer.chat_template

    def embedded(**variables):
        options = {"prompts": ["why"], "max_new_tokens": 2, "cache": tmp_path}
        embed(model, tokenizer, ["sad"], chat_template_kwargs=variables, **options).save(
            tmp_path / "saved"
        )
        return Embeddings.load(tmp_path / "saved")

    found = [embedded(), embedded(mood="odd"), embedded(date="1999-01-01")]
    assert len({embeddings["sad"].tobytes() for embeddings in found}) == 3
    assert found[1].chat_template_kwargs == {"date": "2025-04-24", "mood": "odd"}
