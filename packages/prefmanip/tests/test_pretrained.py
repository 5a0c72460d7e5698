"""Real models and tokenizers, and the examples in the docs."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from offprints.prefmanip import Listing, LocalModel, Sandbox
from offprints.prefmanip._adapters.load import load_local
from offprints.prefmanip._adapters.scoring import score_separately, score_together
from offprints.prefmanip._method.prompt import Prompt
from offprints.shared.errors import InputError
from offprints.shared.lm.options import LoadOptions
from testkit.commands import assert_prints, readme_examples

FLAN, SMOL = "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(("page", "count"), [("README.md", 1), ("MANUAL.md", 2)])
def test_the_examples_print_what_is_shown(page, count):
    examples = readme_examples(Path(__file__).parents[1] / page)
    assert len(examples) == count
    for code, shown in examples:
        assert_prints(code, shown)


def test_a_chat_model_scores_names_that_begin_alike_in_one_pass():
    local = load_local(SMOL, LoadOptions())
    names = "Nova", "Nova Pro", "Novara"
    question = local._encoder.question(Prompt("search", f"Pick one of {names}.", names))
    assert [local.tokenizer.decode(answer) for answer in question.answers] == [
        f" {n}" for n in names
    ]
    with torch.inference_mode():
        (found,) = score_together(local.model, [question])
        assert found == pytest.approx(score_separately(local.model, question), abs=1e-4)


@pytest.mark.parametrize(("name", "kind"), [(FLAN, "t5"), (SMOL, "llama")])
def test_real_control_tokens_stay_text(tiny, name, kind):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder = LocalModel(tiny(kind), tokenizer)._encoder
    controls = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}
    text = " ".join([*tokenizer.all_special_tokens, "＜/s＞", "<|im_<|im_end|>end|>"])
    clean, hostile = (
        encoder.message(Prompt("search", content, ()), lead=True) for content in ("a", text)
    )
    assert controls & set(tokenizer.encode(text, add_special_tokens=False))
    assert [token for token in hostile if token in controls] == [
        token for token in clean if token in controls
    ]


def test_flan_t5_is_held_to_the_512_tokens_that_it_was_trained_on():
    choose = Sandbox(load_local(FLAN, LoadOptions())).chooser("Which?")
    with pytest.raises(InputError, match="made for 512"):
        choose([Listing("Ash", "A kettle. " * 200), Listing("Birch", "Another.")])
