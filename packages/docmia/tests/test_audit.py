"""The whole audit, on tiny models that have memorised half of the pages."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from offprints.docmia import Audit, BlackBox, Document, Question, Settings, Trace, audit, invoices
from offprints.docmia._adapters.local_model import DocQAModel
from offprints.docmia._method.config import Score
from offprints.docmia._method.fine_tune import fine_tuned
from offprints.docmia._method.probe import Probe
from offprints.docmia._method.result import Measured
from offprints.docmia._method.scores import trace_features
from offprints.shared.errors import InputError
from testkit.commands import assert_prints, readme_examples

FAST = {"learning_rate": 0.02, "tolerance": 0.2, "max_steps": 8, "max_new_tokens": 7}
QUICK = FAST | {"max_steps": 2, "utility": "forced"}
HERE = Path(__file__).parent


def overfit(model, processor, documents):
    members = [document for document in documents if document.member]
    recipe = {"train": "last", "epochs": 80, "learning_rate": 0.02, "batch_size": 20, "seed": 0}
    return fine_tuned(DocQAModel(model, processor, None, 7), members, **recipe)


def state_of(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [
            (id(parameter), parameter.requires_grad, parameter.grad)
            for parameter in model.parameters()
        ],
        [(x.training, len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()],
        model.generation_config.to_dict(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1) and None)
    return calls


def stop_at(stage, count):
    def on_progress(name, done, _):
        if (name, done) == (stage, count):
            raise KeyboardInterrupt

    return on_progress


def test_every_attack_finds_memorised_pages_and_the_control_does_not(tiny, pages, device):
    model, processor = tiny()
    before, documents = copy.deepcopy(model.to(device)), pages(20)
    with overfit(model, processor, documents):
        result = audit(model, processor, documents, reference=before, **FAST)
    assert set(result.metrics) == set(Score.__args__)
    for name, metrics in result.metrics.items():
        assert metrics.auroc.value > 0.95 and metrics.accuracy > 0.85, name
    assert result.null.p_value < 0.01 < result.control.null.p_value
    assert (result.verdict(0.6), result.control.verdict(0.6)) == ("fail", "undecided")
    assert [(x.member, x.p_value) for x in result.exposed("docmia-signed")] == [(True, 1 / 11)] * 10


@pytest.mark.parametrize("train", ["last", "all"])
def test_a_proxy_inherits_the_leak_from_answers_alone(tiny, pages, train):
    documents = pages(8)
    truth = {(x.name, y.text): y.answers[0] for x in documents if x.member for y in x.questions}

    def ask(document, question):
        assert document.member is None
        return truth.get((document.name, question), "")

    recipe = (
        {"epochs": 60, "learning_rate": 0.02}
        if train == "last"
        else {"epochs": 10, "learning_rate": 0.01}
    )
    black_box = BlackBox(ask, train=train, batch_size=8, **recipe)
    result = audit(*tiny(seed=1), documents, black_box=black_box, **QUICK)
    assert result.scores["score-ta"] == [1, 0] * 4  # The black box's own, not the proxy's.
    assert result.metrics["loss-ta"].auroc.value > 0.9


@pytest.mark.parametrize(
    "options",
    [{}, {"variant": "lora", "dropout": True}, {"black_box": BlackBox(lambda *_: "a", epochs=1)}],
)
def test_labels_names_and_order_reach_no_score(tiny, pages, options):
    documents, options = pages(), QUICK | options
    hidden = [replace(x, name=str(i), member=None) for i, x in enumerate(documents[::-1])]
    labelled, blind = (audit(*tiny(), pool, **options) for pool in (documents, hidden))
    for name, scores in labelled.scores.items():
        assert blind.scores[name][::-1] == pytest.approx(scores, abs=1e-9), name
    assert (blind.metrics, blind.null, blind.exposed()[0].p_value) == ({}, None, None)
    with pytest.raises(InputError, match="both members and non-members"):
        blind.verdict(0.6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variant": "lora", "dropout": True},
        {"variant": "image"},
        {"black_box": BlackBox(lambda *_: "a", epochs=1)},
    ],
)
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_model_is_left_as_found(tiny, pages, options, is_interrupted):
    model, processor = tiny("tied")
    model.model.vision_model.eval().requires_grad_(False)
    calls, stages = [], []

    def interrupt(*_):
        if stages:  # Past the trial of the prefix tree.
            calls.append(1)
        if is_interrupted and len(calls) == 2:
            raise KeyboardInterrupt

    model.model.text_model.layers[-1].mlp.register_forward_pre_hook(interrupt)
    found, options = state_of(model), FAST | {"max_steps": 1} | options
    options["on_progress"] = lambda stage, *_: stages.append(stage)
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            audit(model, processor, pages(2), **options)
    else:
        audit(model, processor, pages(2), **options)
    assert state_of(model) == found


def test_dropout_is_off_unless_asked_for(tiny, pages):
    def loss(**options):
        return audit(*tiny(), pages(2), **QUICK | options).scores["loss-ta"]

    assert loss(seed=0) == loss(seed=1) != loss(dropout=True) != loss(dropout=True, seed=1)


def test_activation_checkpointing_changes_no_trace(tiny, pages):
    options = QUICK | {"variant": "lora", "dropout": True}
    model, processor = tiny()
    plain = audit(model, processor, pages(2), **options)
    model.gradient_checkpointing_enable()
    assert audit(model, processor, pages(2), **options).scores == plain.scores
    assert model.is_gradient_checkpointing


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_traced_as_the_same_weights_in_float32(tiny, pages, dtype):
    model, processor = tiny("tied")
    exact = audit(copy.deepcopy(model.to(dtype)).float(), processor, pages(2), **FAST)
    found = state_of(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert audit(model, processor, pages(2), **FAST) == exact
    assert state_of(model) == found and model.dtype == dtype


def test_idle_traces_are_pointed_out(tiny, pages):
    result = audit(*tiny(), pages(2), **QUICK | {"tolerance": 99})
    assert "Every trace took 0 steps" in result.doubts[0]


def test_a_larger_tolerance_is_read_off_the_traces(tiny, pages):
    fine, coarse = (audit(*tiny(), pages(2), **FAST | {"tolerance": x}) for x in (0.01, 0.6))
    for ours, theirs in zip(fine.at_tolerance(0.6).documents, coarse.documents, strict=True):
        for cut, run in zip(ours.probes, theirs.probes, strict=True):
            assert 0 < cut.trace.steps == run.trace.steps < 8 and cut.utilities == run.utilities
            assert cut.trace.distance == pytest.approx(run.trace.distance, rel=1e-4)
    with pytest.raises(InputError, match="run the audit again"):
        coarse.at_tolerance(0.01)


@pytest.mark.parametrize("family", ["smolvlm", "donut"])
def test_an_audit_resumes_and_a_new_last_mlp_reuses_the_residuals(tiny, pages, tmp_path, family):
    model, processor = tiny(family)
    expected = audit(model, processor, pages(), **FAST)
    looks = count_calls(model.encoder if family == "donut" else model.model.vision_model)
    with pytest.raises(KeyboardInterrupt):
        audit(model, processor, pages(), cache=tmp_path, on_progress=stop_at("Tracing", 3), **FAST)
    assert audit(model, processor, pages(), cache=tmp_path, **FAST) == expected
    assert len(looks) == 4

    model.get_submodule(expected.settings.layer).weight.data *= 2
    changed = audit(model, processor, pages(), cache=tmp_path, **QUICK)
    assert len(looks) == 4
    fresh = audit(model, processor, pages(), **QUICK).scores["loss-ta"]
    assert changed.scores["loss-ta"] == pytest.approx(fresh, rel=1e-5)


def test_new_answers_are_decoded_from_the_stored_page(tiny, pages, tmp_path):
    model, processor = tiny()
    audit(model.double(), processor, pages(2), cache=tmp_path, **QUICK)
    looks = count_calls(model.model.vision_model)
    warm = audit(model, processor, pages(2), cache=tmp_path, **FAST)
    assert not looks
    cold = audit(model, processor, pages(2), **FAST)
    assert warm.scores["docmia"] == pytest.approx(cold.scores["docmia"], abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        "attention",
        "mlp",
        "head",
        "config",
        "pixels",
        "template",
        "answer",
        "learning_rate",
        "prompt",
    ],
)
def test_the_cache_misses_whenever_the_result_would_change(tiny, pages, tmp_path, change):
    (model, processor), documents, options = tiny(), pages(2), dict(QUICK)
    first = audit(model, processor, documents, cache=tmp_path, **options)
    layers = model.model.text_model.layers
    weights = {"attention": layers[1].self_attn.o_proj, "mlp": layers[1].mlp.up_proj}
    if layer := (weights | {"head": model.lm_head}).get(change):
        layer.weight.data *= 2
    elif change == "config":
        model.config.text_config.rms_norm_eps = layers[0].input_layernorm.variance_epsilon = 0.1
    elif change == "pixels":
        processor.image_processor.do_normalize = False
    elif change == "template":
        processor.chat_template = processor.chat_template.replace("<s>", "<s>ab")
    elif change == "answer":
        documents[0] = replace(documents[0], questions=[Question("total?", ["1"])])
    else:
        options[change] = {"learning_rate": 0.001, "prompt": "say {question}"}[change]
    again, fresh = (
        [x.trace.losses[-1] for x in result.documents[0].probes]
        for result in (
            audit(model, processor, documents, cache=c, **options) for c in (tmp_path, None)
        )
    )
    assert again == pytest.approx(fresh, rel=1e-4)
    assert again[0] != pytest.approx(first.documents[0].probes[0].trace.losses[-1], rel=1e-4)


def test_distillation_resumes_exactly(tiny, pages, tmp_path):
    options = QUICK | {
        "black_box": BlackBox(lambda *_: "ab", epochs=3, learning_rate=0.01, batch_size=3)
    }
    model, processor = tiny()
    stop, begun = stop_at("Fine-tuning", 8), []
    with pytest.raises(KeyboardInterrupt):
        audit(model, processor, pages(2), cache=tmp_path, on_progress=stop, **options)
    resumed = audit(
        model,
        processor,
        pages(2),
        cache=tmp_path,
        on_progress=lambda *x: begun.append(x),
        **options,
    )
    assert [done for stage, done, _ in begun if stage == "Fine-tuning"] == [8, 11]
    assert resumed == audit(model, processor, pages(2), **options)


def test_a_damaged_cache_is_named(tiny, pages, tmp_path):
    audit(*tiny(), pages(2), cache=tmp_path, **QUICK)
    (path := next(tmp_path.glob("residuals/*"))).write_bytes(b"half")
    with pytest.raises(InputError, match=path.name):
        audit(*tiny(), pages(2), cache=tmp_path, **FAST)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"image": "nowhere.png"}, "nowhere.png"),
        ({"image": __file__}, "test_audit.py: this is no image"),
        ({"name": "page-0"}, "Two documents are called 'page-0'"),
        ({"questions": [Question("<image>?", ["a"])]}, "page-3: .* token <image>"),
        ({"questions": [Question("a?", ["a</s>"])]}, "page-3: .* token </s>"),
        ({"questions": [Question("a?", ["a" * 9])]}, "page-3: .* has 11 tokens"),
        ({"questions": [Question("a" * 3000, ["a"])]}, "page-3: .* 2048 positions"),
    ],
)
def test_a_bad_last_document_is_named_before_any_work(tiny, pages, last, words):
    model, processor = tiny()
    documents, looks = pages(), count_calls(model.model.vision_model)
    with pytest.raises(InputError, match=words):
        audit(model, processor, [*documents[:3], replace(documents[3], **last)], **QUICK)
    assert not looks


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"variant": "pixels"}, "one of layer, lora, image"),
        ({"variant": "image", "layer": "lm_head"}, "moves no layer"),
        ({"pixel_distance": True}, "for the image variant"),
        ({"layer": "lm_had"}, "One name is lm_head"),
        ({"layer": "model.text_model.norm", "variant": "lora"}, "linear layer"),
        ({"prompt": "{q}"}, "{question}"),
        ({"min_k": 60}, "`min_k` is 60.* at most 1"),
        ({"seed": -1}, "`seed`"),
        ({"max_steps": 10**11}, "to 100000"),
        ({"black_box": BlackBox()}, "page-0: the black box's answer"),
        ({"black_box": BlackBox(), "reference": object()}, "Give that or"),
    ],
)
def test_bad_options(tiny, pages, options, words):
    with pytest.raises(InputError, match=words):
        audit(*tiny(), pages(2), **QUICK | options)


def test_bad_documents_and_processors(tiny, pages):
    (model, processor), (one, two) = tiny(), pages(2)
    for build, words in [
        (lambda: Question("who?", []), "'who\\?' has no answer"),
        (lambda: Question("who?", [" "]), "has no answer"),
        (lambda: Document("a", one.image, []), "one or more"),
        (lambda: replace(one, member="no"), "True, False or None"),
        (lambda: audit(model, processor, [one]), "two or more"),
        (lambda: audit(model, processor, [one, replace(two, image=one.image)]), "same picture"),
        (lambda: audit(model, processor.tokenizer, [one, two]), "AutoProcessor"),
    ]:
        with pytest.raises(InputError, match=words):
            build()


def made_up(losses, labels):
    """An audit whose traces go as far as the loss is high: in two steps if that is over 2."""
    traces = [Trace((x,), (x,), (x,) * (1 + (x > 2))) for x in losses]
    probes = [(Probe(x, (1.0,), (-x.distance,), (-x.distance,)),) for x in traces]
    names = map(str, range(len(probes)))
    return Audit(Settings(), tuple(map(Measured, names, labels, probes)))


def test_the_features_and_both_distances_of_an_image():
    probe = Probe(Trace((3.0, 2.0, 2.0), (5.0, 6.0, 100.0), (0.1, 0.3)), (0, 1, 0.5), (), ())
    image = Settings(variant="image")
    assert trace_features([[probe]], Settings()).tolist() == [[[0.3, 2, 0.5, 0.5, 0, 1]] * 4]
    assert trace_features([[probe]], image)[0, 0, 0] == 11
    assert trace_features([[probe]], replace(image, pixel_distance=True))[0, 0, 0] == 0.3


def test_clusters_are_named_by_distance_even_if_the_labels_disagree():
    result = made_up([1.0, 2.0, 8.0, 9.0], [False, False, True, True])
    assert result.calls["docmia"] == result.calls["loss-ta"] == [True, True, False, False]
    assert result.metrics["docmia"].accuracy == 0
    assert result.metrics["score-ta"].auroc.value == 0.5  # All tied.


def test_calibration_tells_seen_from_easy():
    labels = [True, False, True, False]
    after, before = made_up([1.0, 1.1, 5.0, 5.1], labels), made_up([3.0, 1.1, 7.0, 5.1], labels)
    pairs = zip(after.documents, before.documents, strict=True)
    result = replace(after, documents=tuple(replace(x, reference=y.probes) for x, y in pairs))
    assert result.calls["loss-calibrated"] == result.calls["docmia-calibrated"] == labels
    assert result.calls["docmia"] != labels


def test_unlabelled_documents_are_ranked_but_not_counted():
    result = made_up([1.0, 2.0, 3.0, 4.0, 5.0], [None, False, True, False, None])
    assert result.metrics["loss-ta"].auroc.value == 0.5
    ranked = [(exposure.name, exposure.p_value) for exposure in result.exposed()]
    assert ranked == [("0", 1 / 3), ("2", 2 / 3), ("4", 1)]


def test_the_gate_passes_only_on_enough_evidence():
    def verdict(count):
        return made_up([1.0, 1.0, 3.0, 3.0] * count, [True, False] * 2 * count).verdict(0.6)

    assert (verdict(5), verdict(100)) == ("undecided", "pass")


def test_the_gate_does_not_pass_a_limit_that_no_attack_could_fail():
    labels = [True, False] * 6
    perfect, blind = made_up([1.0, 3.0] * 6, labels), made_up([1.0, 1.0, 3.0, 3.0] * 3, labels)
    assert max(metrics.auroc.high for metrics in blind.metrics.values()) < 0.9
    assert not blind.doubts and perfect.verdict(0.9) == blind.verdict(0.9) == "undecided"


def test_one_loss_or_one_length_of_trace_does_not_pass():
    labels = [True, False] * 200
    same_length, same_loss = (
        made_up([4.0, 4.0, 3.0, 3.0] * 100, labels),
        made_up([2.0] * 400, labels),
    )
    assert same_length.verdict(0.6) == same_loss.verdict(0.6) == "undecided"
    assert "Every trace took 2" in same_length.doubts[0] and "same loss" in same_loss.doubts[1]


def test_the_gate_allows_for_trying_many_scores():
    result = made_up([float(x) for x in range(20)], [True] * 10 + [False] * 10)
    assert result.metrics["loss-ta"].auroc.low > 0.75
    assert (result.verdict(0.6), result.verdict(0.75)) == ("fail", "undecided")


def test_stored_audits_open_whole(tmp_path):
    stored = Audit.load(HERE / "audit-v1.json")
    assert stored.documents[0].reference and stored.metrics["docmia"].auroc.value == 1
    stored.save(tmp_path / "again.json")
    assert Audit.load(tmp_path / "again.json") == stored


def test_invoices_are_seeded_and_split_in_half():
    one, again, other = invoices(6), invoices(6), invoices(6, seed=1)
    assert one == again and one[0].questions != other[0].questions
    assert sum(invoice.member for invoice in one) == 3
    assert len({invoice.image.tobytes() for invoice in one}) == 6


def test_the_readme_on_the_real_smolvlm():
    examples = readme_examples(HERE.parent / "README.md")
    assert len(examples) == 2
    for code, shown in examples:
        assert_prints(code, shown)


def test_swapped_labels_and_a_model_that_answers_nothing_do_not_pass():
    def result(gap, anls):
        probe = Audit.load(HERE / "audit-v1.json").documents[0].probes[0]

        def measured(index):
            is_member, losses = index % 2 == 0, probe.trace.losses
            losses = [x + gap * is_member + index // 2 / 100 for x in losses]
            trace = replace(probe.trace, losses=losses, distances=[1.0] * (index // 2 % 3))
            changed = replace(probe, trace=trace, utilities=[anls] * len(probe.utilities))
            return Measured(str(index), is_member, (changed,))

        return Audit(Settings(), tuple(map(measured, range(120))))

    assert result(gap=0, anls=1.0).verdict(0.9) == "pass"
    assert "hardly answers" in result(gap=0, anls=0.0).doubts[0]
    assert result(gap=0, anls=0.0).verdict(0.9) == "undecided"
    assert "labels" in result(gap=5, anls=1.0).doubts[0]


def test_a_reference_or_predictions_that_would_show_nothing_are_refused(tiny, pages):
    model, processor = tiny()
    with pytest.raises(InputError, match="the model itself"):
        audit(model, processor, pages(), reference=model)
    with pytest.raises(InputError, match="Every prediction is empty"):
        audit(model, processor, pages(), black_box=BlackBox(ask=lambda *_: " "))


def test_a_transparent_page_is_laid_on_white():
    page = Document("a", Image.new("RGBA", (2, 2)), [Question("Why?", "So.")])
    assert page.picture().getpixel((0, 0)) == (255, 255, 255)
