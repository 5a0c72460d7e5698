"""Shadow models, and documents from data sets."""

import copy
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from scipy import special

from offprints.docmia import Audit, audit, invoices, read_documents
from offprints.docmia._adapters.local_model import DocQAModel
from offprints.docmia._math.log_odds import mean_log_odds
from offprints.docmia._method import shadows
from offprints.docmia._method.fine_tune import fine_tuned
from offprints.shared.errors import InputError

QUICK = {"max_steps": 1, "max_new_tokens": 7, "utility": "forced"}
RECIPE = {"epochs": 4, "learning_rate": 3e-3, "batch_size": 16, "seed": 0}
SHADOWS = {"shadow_epochs": 4, "shadow_learning_rate": 3e-3}


def test_log_odds_are_scipys_and_finite_for_a_certain_token():
    probabilities = np.array([1e-9, 0.3, 0.9999])
    assert mean_log_odds(np.log(probabilities)) == pytest.approx(
        special.logit(probabilities).mean()
    )
    assert mean_log_odds([0.0]) == pytest.approx(np.log(1e7))


@pytest.mark.parametrize(("family", "train"), [("smolvlm", "last"), ("llava", "all")])
def test_the_score_is_the_odds_minus_the_whole_shadow_models(
    family, train, tiny, pages, monkeypatch
):
    (model, processor), (base, _), documents = tiny(family, seed=1), tiny(family), pages(5)
    halves, before = [], copy.deepcopy(base.state_dict())

    def recorded(qa_model, half, **recipe):
        halves.append(half)
        return fine_tuned(qa_model, half, **recipe)

    def odds(network):
        qa_model, found = DocQAModel(network.eval(), processor, None, 7), []
        for example in (example for page in documents for example in qa_model.encode(page)):
            rows = qa_model.logits(example).detach().double().softmax(dim=1)
            found.append(rows[range(len(rows)), example.target].logit().mean())
        return torch.stack(found).view(5, 2).mean(dim=1)

    monkeypatch.setattr(shadows, "fine_tuned", recorded)
    result = audit(
        model, processor, documents, reference=base, shadow_train=train, **SHADOWS, **QUICK
    )
    torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)
    assert [sum(page in half for half in halves) for page in documents] == [2] * 5
    expected = odds(model)
    for half in halves:
        with fine_tuned(DocQAModel(base, processor, None, 7), half, train=train, **RECIPE):
            expected -= odds(base) / 4
    assert result.scores["odds-calibrated"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_shadows_find_members_that_the_loss_misses_and_see_no_label(tiny, pages, tmp_path):
    (model, processor), (base, _), documents = tiny(), tiny(), pages(40)
    members = [document for document in documents if document.member]
    with fine_tuned(DocQAModel(model, processor, None, 7), members, train="last", **RECIPE):
        options = {"reference": base, "cache": tmp_path, **SHADOWS, **QUICK}
        result = audit(model, processor, documents, **options)
        hidden = [replace(x, member=None, name=f"{hash(x.name)}") for x in documents[::-1]]
        blind = audit(model, processor, hidden, **options)
    ours, loss = (result.metrics[name].auroc.value for name in ("odds-calibrated", "loss-ta"))
    assert ours > loss + 0.05
    assert blind.scores["odds-calibrated"][::-1] == result.scores["odds-calibrated"]
    assert result.exposed() == result.exposed("odds-calibrated")
    result.save(tmp_path / "audit.json")
    assert Audit.load(tmp_path / "audit.json").scores == result.scores


def test_shadows_are_left_out_only_if_none_were_asked_for(tiny, pages):
    (model, processor), (base, _) = tiny("llava", seed=1), tiny("llava")
    result = audit(model, processor, pages(), reference=base, **QUICK)
    assert result.settings.shadows == 0 and "odds-calibrated" not in result.scores
    for options, words in (
        ({"shadows": 2}, "Give that checkpoint"),
        ({"shadow_epochs": 9}, "Give that checkpoint"),
        ({"shadows": 2, "reference": base}, "shadow_train"),
        ({"shadows": 3, "reference": base}, "pairs"),
        ({"shadows": 0, "shadow_epochs": 9}, "Leave out"),
    ):
        with pytest.raises(InputError, match=words):
            audit(model, processor, pages(), **options, **QUICK)


def test_by_default_shadows_are_trained_only_if_the_model_was_trained_as_they_are(tiny, pages):
    (model, processor), (base, _), (other, _) = tiny(), tiny(), tiny(seed=1)
    with fine_tuned(DocQAModel(model, processor, None, 7), pages(), train="last", **RECIPE):
        alike = audit(model, processor, pages(), reference=base, **QUICK)
    unlike = audit(other, processor, pages(), reference=base, **QUICK)
    assert (alike.settings.shadows, alike.default_score) == (4, "odds-calibrated")
    assert (unlike.settings.shadows, unlike.default_score) == (0, "loss-ta")


def test_blur_varies_and_changes_no_answer():
    sharp, blurred = invoices(6), invoices(6, max_blur=4)
    assert [x.questions for x in sharp] == [x.questions for x in blurred]
    darkest = [np.asarray(x.image).min() for x in blurred]
    assert max(darkest) > min(darkest) + 50


@pytest.mark.parametrize("source", ["dataset", "pool.parquet", "."])
def test_rows_with_one_embedded_image_are_one_document(source, pages, tmp_path):
    rows = [
        {"image": page.image, "question": x.text, "answers": x.answers, "member": page.member}
        for page in pages()
        for x in page.questions
    ]
    data = datasets.Dataset.from_list(rows[::2] + rows[1::2])
    data.to_parquet(tmp_path / "pool.parquet")
    source = data if source == "dataset" else tmp_path / source
    for found, page in zip(read_documents(source), pages(), strict=True):
        assert (found.questions, found.member) == (page.questions, page.member)
        assert found.picture().tobytes() == page.image.tobytes()
    assert read_documents(source, limit=3) == read_documents(source)[:3]
    with pytest.raises(InputError, match="no column 'question'"):
        read_documents(data.remove_columns("question"))
