"""ROUGE-L in other scripts, and against the library on ASCII text. The texts are model-written."""

import random
import string

import pytest
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from offprints.geffect._method.rouge import rouge_l_recall


@pytest.mark.parametrize(
    ("answer", "generated", "expected"),
    [
        ("Столица Франции — Париж.", "столица франции: Лион", 2 / 3),
        ("首都是巴黎。", "首都是里昂。", 3 / 5),
        ("भारत की राजधानी", "भारत का राजधानी", 2 / 3),
        ("GPT模型", "gpt 模型", 1),
        ("má tôi", "mà tôi", 1 / 2),
        ("caf\u00e9", "cafe\u0301", 1),
        ("+ ∞", "+∞", 1),
        ("Париж", "", 0),
    ],
)
def test_words_of_any_script_count(answer, generated, expected):
    assert rouge_l_recall(answer, generated) == pytest.approx(expected)


def test_ascii_text_scores_as_in_tofu():
    library = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
    pieces = ["Running", "runs", "ponies", "pony", "it's", "a_b", "3.5", *" " * 30]
    draw = random.Random(0)
    for _ in range(200):
        texts = ["A " + "".join(draw.choices([*pieces, *string.punctuation], k=60)) for _ in "ab"]
        assert rouge_l_recall(*texts) == library.score(*texts)["rougeL"].recall
