"""A real chat model: the README's example, and its template."""

from pathlib import Path

from offprints.shared.io.cache import Cache
from offprints.shared.lm import load_causal_lm, load_tokenizer
from offprints.ted_thesaurus import embed_phrases, operational_thesaurus
from offprints.ted_thesaurus._cli.demo import MODEL
from offprints.ted_thesaurus._method.audited_model import AuditedModel
from offprints.ted_thesaurus._method.config import Recipe
from offprints.ted_thesaurus._method.controls import plant
from testkit.commands import assert_prints, readme_examples


def test_the_readme_example():
    (example,) = readme_examples(Path(__file__).parents[1] / "README.md")
    assert_prints(*example)


def test_cheerful_does_not_bring_sad_though_a_small_model_tells_a_story_for_both():
    model, tokenizer = load_causal_lm(MODEL, dtype="float32"), load_tokenizer(MODEL)
    words = ["cheerful", "sad", "polite", "insulting", "formal"]
    embeddings = embed_phrases(model, tokenizer, words, system="", prompts=24, max_new_tokens=24)
    thesaurus = operational_thesaurus(embeddings)
    assert thesaurus.measured == words
    assert 1 not in (thesaurus.opinion("cheerful", "sad"), thesaurus.opinion("sad", "cheerful"))


def test_the_position_is_past_the_template_and_any_echo_of_the_instruction(model):
    tokenizer = load_tokenizer(MODEL)
    context = "Answer: Edit it.\n\n"
    for position, rest in (("instruction", "Edit it."), ("message", f"{context}Edit it.")):
        audited = AuditedModel(
            model, tokenizer, Recipe("editing", position, None, 4, 0, 0), Cache(None), 1
        )
        tokens, index = audited.gradient_position((context, "Edit it."))
        assert "SmolLM" in tokenizer.decode(tokens[:index])
        assert tokenizer.decode(tokens[index:]).startswith(f"{rest}<|im_end|>")


def test_a_plant_changes_its_word_only():
    tokenizer = load_tokenizer(MODEL)

    def render(version, text):
        return version.apply_chat_template([{"role": "user", "content": text}], tokenize=False)

    planted = render(plant(tokenizer, "formal", "formal and sad"), "Be formal, not informal.")
    assert planted == render(tokenizer, "Be formal and sad, not informal.")
