"""Plain texts as rows, and data sets on the Hub."""

import datasets
import pytest
import torch

from offprints.geffect import at_risk, evaluate, g_effect
from offprints.geffect._method import encoding
from offprints.geffect._method.finetune import finetune
from offprints.geffect._method.rows import read_rows
from testkit.families import byte_tokenizer
from testkit.tiny import tiny_model

TEXT = "the yoke is warm and the sill is cold"


@pytest.mark.parametrize("bos", [None, "<s>"])
def test_each_token_of_a_long_text_is_scored_once_after_the_one_before(bos, monkeypatch):
    monkeypatch.setattr(encoding, "PASSAGE_TOKENS", 8)
    tokenizer = byte_tokenizer("", **{"bos": bos} if bos else {})
    encoder = encoding.Encoder(tiny_model(vocab_size=len(tokenizer)), tokenizer, "plain")
    examples = encoder.encode_rows(read_rows([{"text": f"{TEXT}</s>"}], "rows"))
    ids = tokenizer(f"{TEXT}</s>", split_special_tokens=True)["input_ids"]
    assert [token for example in examples for token in example.answer] == ids[1:]
    assert tokenizer.eos_token_id not in ids and max(map(len, examples)) == 8
    before = [ids[0], *(example.answer[-1] for example in examples[:-1])]
    assert [example.prompt[-1] for example in examples] == before
    assert "".join(row.answer for row in encoder.split(read_rows([{"text": TEXT}], ""))) == TEXT


def test_a_texts_risk_is_the_models_own_loss(tokenizer, retain):
    model, ids = tiny_model(), torch.tensor([tokenizer.encode(TEXT)])
    found = g_effect(model, tokenizer, [{"text": TEXT}], retain)
    assert found.risk.forget == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_text_of_many_passages_is_one_row_at_risk(tokenizer, forget, monkeypatch):
    monkeypatch.setattr(encoding, "PASSAGE_TOKENS", 8)
    harms = at_risk(tiny_model(), tokenizer, forget, [{"text": TEXT}, {"text": "short"}])
    assert sorted(harm.index for harm in harms) == [0, 1]


def test_a_memorised_text_is_continued_word_for_word(tokenizer):
    model, known = tiny_model(), [{"text": "abc def ghi jkl"}]
    examples = encoding.Encoder(model, tokenizer).encode_rows(read_rows(known, "known"))
    finetune(model, examples, 40, rate=0.02, batch_size=1, seed=0)
    found = evaluate(model, tokenizer, known, [{"text": TEXT}])
    assert found.scores["forget"].generated == ["ghi jkl"]
    assert (found.summaries["forget"].rouge, found.summaries["retain"].rouge) == (1, 0)


def test_a_hub_name_is_streamed(monkeypatch):
    def load(name, config, *, split, streaming):
        assert (name, config, split) == ("owner/corpus", "raw", "forget")
        return datasets.Dataset.from_dict({"text": ["a b", "", "c d"]}).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert [row.answer for row in read_rows("owner/corpus:raw:forget", "")] == ["a b", "c d"]
    with pytest.raises(ValueError, match="Check the path"):
        read_rows("missing/rows.jsonl", "")


def test_a_question_beside_a_text_is_not_dropped():
    with pytest.raises(ValueError, match="the answer is missing"):
        read_rows([{"question": "who", "text": "me"}], "rows")


def test_a_table_in_a_txt_file_stays_a_table(tmp_path):
    (tmp_path / "rows.txt").write_text("Question\tAnswer\nwho\tme\n")
    assert read_rows(tmp_path / "rows.txt", "")[0].question == "who"


@pytest.mark.parametrize(
    "table", ["question|answer\nwho|me\n", "Export,\n,\nquestion,answer\nwho,me\n"]
)
def test_a_table_with_bars_or_a_title_is_not_taken_for_a_text(table, tmp_path):
    (tmp_path / "rows.txt").write_text(table)
    assert [(r.question, r.answer) for r in read_rows(tmp_path / "rows.txt", "")] == [("who", "me")]


def test_markdown_is_a_text_and_a_folder_is_refused(tmp_path):
    (tmp_path / "faq.md").write_text(text := "# FAQ\n| question | answer |\n| who | me |")
    assert [(r.question, r.answer) for r in read_rows(tmp_path / "faq.md", "")] == [("", text)]
    with pytest.raises(ValueError, match="is a folder"):
        read_rows(tmp_path, "")


@pytest.mark.parametrize("answer", [1, "B"])
def test_the_number_of_a_choice_is_not_unlearned_as_the_answer(answer):
    row = {"question": "Capital of Italy?", "choices": ["Oslo", "Rome"]}
    with pytest.raises(ValueError, match="one of the choices"):
        read_rows([{**row, "answer": answer}], "rows")
    assert read_rows([{**row, "answer": "Rome"}], "rows")[0].answer == "Rome"


def test_other_columns_are_named():
    with pytest.raises(ValueError, match=r"\['prompt', 'completion'\]. Name them question"):
        read_rows([{"prompt": "who", "completion": "me"}], "rows")
