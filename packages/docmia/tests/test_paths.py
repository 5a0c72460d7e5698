"""The cached and the plain path, against a loop that shares no code with them."""

import copy
import math
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from offprints.docmia import BlackBox, Question, Settings, anls, audit
from offprints.docmia._adapters.final_layers import find_final_layers
from offprints.docmia._adapters.local_model import DocQAModel
from offprints.docmia._adapters.paths import ResidualStore, TracedQuestion
from offprints.docmia._method.prober import Prober
from offprints.shared.errors import InputError

FAST = {"learning_rate": 0.01, "tolerance": 0.15, "max_steps": 6, "max_new_tokens": 9}
LAST = {
    "smolvlm": "model.text_model.layers.1.mlp.down_proj",
    "smolvlm2": "model.text_model.layers.1.mlp.down_proj",
    "llava": "model.language_model.layers.1.mlp.down_proj",
    "donut": "decoder.model.decoder.layers.1.fc2",
    "pix2struct": "decoder.layer.1.mlp.DenseReluDense.wo",
}


def spelt_out(family, processor, image, question):
    """The inputs, the name of the decoder's, its prompt and the answer."""

    def tokens(text):
        return processor.tokenizer.encode(text, add_special_tokens=False)

    answer = question.answers[0]
    if family == "donut":
        prompt = tokens(f"<s_docvqa><s_question>{question.text}</s_question><s_answer>")
        inputs = processor(images=image, return_tensors="pt")
        return dict(inputs), "decoder_input_ids", prompt, tokens(f"{answer}</s_answer></s>")
    if family == "pix2struct":
        inputs = processor(images=image, text=question.text, max_patches=16, return_tensors="pt")
        return dict(inputs), "decoder_input_ids", [0], tokens(f"{answer}</s>")
    text = f"<s>u:<image> {question.text}</s>\na:"
    inputs = dict(processor(images=[image], text=text, return_tensors="pt"))
    del inputs["attention_mask"]
    return inputs, "input_ids", inputs.pop("input_ids")[0].tolist(), tokens(f" {answer}</s>")


class WithLora(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        a = torch.empty(8, base.in_features)
        bound = 1 / math.sqrt(base.in_features)
        self.a = a.uniform_(-bound, bound, generator=torch.Generator().manual_seed(0))
        self.a = self.a.to(base.weight)
        self.b = base.weight.new_zeros(base.out_features, 8)

    def forward(self, x):
        return self.base(x) + x @ (self.b @ self.a).T


def slow_trace(family, model, processor, image, question, variant, layer):
    """Copy the model, and run all of it for each token. Gives losses, ANLS and both distances."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    inputs, name, prompt, target = spelt_out(family, processor, image, question)
    inputs = {
        k: v.to(model.device, model.dtype if v.is_floating_point() else None)
        for k, v in inputs.items()
    }
    if variant == "lora":
        model.set_submodule(layer, lora := WithLora(model.get_submodule(layer)))
        moving = [lora.a, lora.b]
    elif variant == "layer":
        moving = list(model.get_submodule(layer).parameters())
    else:
        moving = [inputs.get("pixel_values", inputs.get("flattened_patches"))]
    start = torch.cat([tensor.flatten() for tensor in moving])
    adam = torch.optim.Adam(
        [tensor.requires_grad_() for tensor in moving], lr=FAST["learning_rate"]
    )

    def logits(tokens):
        ids = torch.tensor([prompt + tokens], device=model.device)
        return model(**inputs, **{name: ids}).logits[0, len(prompt) - 1 :]

    ends = processor.tokenizer.convert_tokens_to_ids(
        ["</s>", "</s_answer>"] if family == "donut" else ["</s>"]
    )
    losses, utilities, gradients = [0.0], [], 0.0
    for _ in range(FAST["max_steps"]):
        said = []
        while (
            len(said) < FAST["max_new_tokens"]
            and (new := int(logits(said)[-1].argmax())) not in ends
        ):
            said.append(new)
        text = processor.tokenizer.decode(said, skip_special_tokens=True)
        utilities.append(anls(text, question.answers))
        loss = F.cross_entropy(logits(target[:-1]), torch.tensor(target, device=model.device))
        losses.append(loss.item())
        if abs(losses[-1] - losses[-2]) < FAST["tolerance"]:
            break
        adam.zero_grad()
        loss.backward()
        gradients += float(torch.cat([tensor.grad.flatten() for tensor in moving]).norm())
        adam.step()
    distance = (torch.cat([tensor.detach().flatten() for tensor in moving]) - start).norm()
    return losses[1:], utilities, float(distance), gradients


Taken = namedtuple("Taken", "layer is_cached")


def measure(model, processor, document, *, plain=False, **settings):
    settings = Settings(**FAST | settings)
    qa_model = DocQAModel(model, processor, settings.prompt, settings.max_new_tokens)
    prober = Prober(qa_model, settings, None, plain=plain)
    return Taken(prober.layer, prober.is_cached(qa_model.encode(document))), prober(document)


def assert_same(probe, slow):
    losses, utilities, distance, gradients = slow
    assert probe.trace.losses == pytest.approx(losses, rel=1e-4)
    assert probe.trace.distance == pytest.approx(distance, rel=1e-4)
    assert sum(probe.trace.gradient_norms[: probe.trace.steps]) == pytest.approx(
        gradients, rel=1e-4
    )
    assert list(probe.utilities) == utilities


@pytest.mark.parametrize("family", ["smolvlm", "donut", "pix2struct"])
@pytest.mark.parametrize("variant", ["layer", "lora"])
def test_both_paths_equal_the_slow_loop(tiny, pages, family, variant, device):
    model, processor = tiny(family)
    model, page = model.to(device, torch.float64), pages()[0]
    slow = [
        slow_trace(family, model, processor, page.image, question, variant, LAST[family])
        for question in page.questions
    ]
    for plain in (False, True):
        taken, probes = measure(model, processor, page, variant=variant, plain=plain)
        assert taken == (LAST[family], not plain)
        for probe, expected in zip(probes, slow, strict=True):
            assert probe.trace.steps > 0
            assert_same(probe, expected)


@pytest.mark.parametrize(
    ("family", "variant", "layer", "is_cached"),
    [
        ("smolvlm", "image", None, False),
        ("donut", "image", None, False),
        ("pix2struct", "image", None, False),
        ("smolvlm2", "layer", LAST["smolvlm2"], True),
        ("llava", "layer", None, False),
        ("smolvlm", "layer", "model.text_model.layers.1.mlp.up_proj", True),
        ("smolvlm", "layer", "model.text_model.layers.1.post_attention_layernorm", True),
        ("donut", "layer", "decoder.model.decoder.layer_norm", True),
        ("smolvlm", "layer", "model.text_model.layers.0.mlp.down_proj", False),
        ("tied", "layer", "lm_head", False),
    ],
)
def test_other_choices_equal_the_slow_loop(tiny, pages, family, variant, layer, is_cached, device):
    model, processor = tiny(family)
    model, page = model.to(device, torch.float64), pages()[0]
    if family == "tied":
        assert model.lm_head.weight is model.get_input_embeddings().weight
    page = replace(page, questions=page.questions[:1])
    taken, (probe,) = measure(model, processor, page, variant=variant, layer=layer)
    assert taken.is_cached == is_cached
    layer = layer or LAST[family]
    assert_same(
        probe, slow_trace(family, model, processor, page.image, page.questions[0], variant, layer)
    )


@pytest.mark.parametrize("family", ["smolvlm", "donut", "pix2struct"])
def test_cached_answers_are_greedy_all_the_way_from_wrong_to_right(tiny, pages, family):
    model, processor = tiny(family)
    page = replace(pages()[0], questions=[Question("0?", ["a0bcde"]), Question("1?", ["aaaaab"])])
    slowly = {"learning_rate": 0.04, "tolerance": 1e-3, "max_steps": 14}
    cached, plain = (measure(model, processor, page, plain=x, **slowly)[1] for x in (False, True))
    assert [probe.utilities for probe in cached] == [probe.utilities for probe in plain]
    seen = {value for probe in cached for value in probe.utilities}
    assert {0, 1} < seen


@pytest.mark.parametrize("family", ["smolvlm", "donut", "pix2struct"])
def test_the_cached_path_decodes_what_generate_does(tiny, pages, family):
    model, processor = tiny(family)
    qa_model = DocQAModel(model.double().eval(), processor, None, 12)
    questions = [TracedQuestion(example, []) for example in qa_model.encode(pages()[0])]
    with ResidualStore(qa_model, find_final_layers(model), None).open(
        [question.example for question in questions]
    ) as path:
        guesses = [tuple(rows.argmax(dim=-1).tolist()) for rows in path.logits(questions)]
        answers = path.answers(questions, guesses, whole=True)
    assert answers == [qa_model.text(qa_model.generate(question.example)) for question in questions]
    assert max(map(len, answers)) > 3


def test_a_question_is_not_affected_by_its_mates(tiny, pages):
    model, processor = tiny()
    questions = [Question("a" * n + "?", [str(7**n % 1000)]) for n in range(1, 11)]  # Two groups.
    page = replace(pages()[0], questions=questions)
    together = measure(model.double(), processor, page)[1]
    for index in (0, 5, 9):
        (alone,) = measure(model, processor, replace(page, questions=[questions[index]]))[1]
        assert together[index].trace.losses == pytest.approx(alone.trace.losses, rel=1e-5)
        assert together[index].utilities == alone.utilities


def test_a_page_cut_into_tiles_is_cached_exactly(tiny, pages):
    model, processor = tiny()
    processor.image_processor.do_image_splitting = True
    page = pages()[0]
    assert (
        DocQAModel(model, processor, None, 9).encode(page)[0].inputs["pixel_values"].shape[1] == 5
    )
    cached, plain = (measure(model, processor, page, plain=x)[1][1] for x in (False, True))
    assert cached.trace.losses == pytest.approx(plain.trace.losses, rel=1e-4)


def test_the_loss_is_transformers_own_on_the_answer_and_its_end(tiny, pages):
    model, processor = tiny()
    page = pages()[0]
    inputs, _, prompt, target = spelt_out("smolvlm", processor, page.image, page.questions[0])
    ids, labels = torch.tensor([prompt + target]), torch.tensor([[-100] * len(prompt) + target])
    probe = measure(model, processor, page)[1][0]
    expected = model.eval()(**inputs, input_ids=ids, labels=labels).loss.item()
    assert probe.trace.losses[0] == pytest.approx(expected, rel=1e-5)
    assert -sum(probe.log_probabilities) / len(target) == pytest.approx(expected, rel=1e-5)


def test_the_first_step_of_lora_moves_only_b(tiny, pages):
    probe = measure(*tiny(), pages()[0], variant="lora", max_steps=1)[1][0]
    assert probe.trace.distance == pytest.approx(
        FAST["learning_rate"] * math.sqrt(32 * 8), rel=1e-3
    )


def test_a_peft_model_is_traced_like_its_merged_twin(tiny, pages):
    model, processor = tiny()
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(model.double(), config)
    merged = copy.deepcopy(adapted).merge_and_unload()
    ours, twin = (audit(version, processor, pages(), **FAST) for version in (adapted, merged))
    assert ours.settings.layer == LAST["smolvlm"]
    assert ours.scores["docmia"] == pytest.approx(twin.scores["docmia"], abs=1e-4)


def test_shipped_penalties_do_not_reach_the_answers(tiny, pages):
    model, processor = tiny()
    options = {"plain": True, "learning_rate": 0.05, "tolerance": 0.01}
    model.generation_config.suppress_tokens = processor.tokenizer.convert_tokens_to_ids([*"abcdef"])
    assert measure(model, processor, pages()[0], **options)[1][1].utilities[-1] == 1
    assert len(model.generation_config.suppress_tokens) == 6


def test_forced_utility_changes_no_trace_and_agrees_on_right_answers(tiny, pages):
    options = {"learning_rate": 0.05, "tolerance": 1e-3, "max_steps": 12}
    forced, generated = (
        measure(*tiny(), pages()[0], utility=utility, **options)[1][1]
        for utility in ("forced", "generated")
    )
    assert forced.trace == generated.trace
    assert [x == 1 for x in forced.utilities] == [x == 1 for x in generated.utilities]
    assert forced.utilities[-1] == 1


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 8,
    "long_factor": [8.0] * 8,
}


def test_longrope_takes_the_plain_path_beyond_its_original_context(tiny, pages):
    """In one tree, the long question would give the short one the long factors too."""
    model, processor = tiny(rope_parameters=dict(LONG_ROPE))
    short, long = Question("a?", ["12"]), Question("b" * 30 + "?", ["34"])
    for questions, is_cached in (([short], True), ([short, long], False)):
        page = replace(pages()[0], questions=questions)
        taken, probes = measure(model.double(), processor, page)
        slow = slow_trace("smolvlm", model, processor, page.image, short, "layer", LAST["smolvlm"])
        assert_same(probes[0], slow)
        assert taken.is_cached == is_cached


@pytest.mark.parametrize(("window", "is_cached"), [(16, False), (64, True)])
def test_a_sliding_window_is_cached_only_if_it_covers_the_sequence(tiny, pages, window, is_cached):
    model, processor = tiny(sliding_window=window)
    assert measure(model, processor, pages()[0], max_steps=1)[0].is_cached == is_cached


def test_a_model_that_ignores_the_trees_positions_takes_the_plain_path(tiny, pages):
    model, processor = tiny()
    model.model.text_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    assert not measure(model, processor, pages()[0], max_steps=1)[0].is_cached


def test_the_last_block_is_not_trained_from_an_inexact_cache(tiny, pages):
    black_box = BlackBox(lambda *_: "a", train="last", epochs=1)
    with pytest.raises(InputError, match=r'page-\d is longer.*Train "all"'):
        audit(*tiny(sliding_window=16), pages(2), black_box=black_box, **FAST)
