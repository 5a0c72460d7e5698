"""The cached and the plain path, against a loop that shares no code with them."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from offprints.docmia import Question, Settings, anls, audit
from offprints.docmia._measure import Prober
from offprints.docmia._paths import Shelf
from offprints.docmia._reader import Reader
from offprints.docmia._tail import tail_of
from offprints.docmia._variants import Learner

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
    start = torch.cat([each.flatten() for each in moving])
    adam = torch.optim.Adam([each.requires_grad_() for each in moving], lr=FAST["learning_rate"])

    def logits(tokens):
        ids = torch.tensor([prompt + tokens], device=model.device)
        return model(**inputs, **{name: ids}).logits[0, len(prompt) - 1 :]

    ends = processor.tokenizer.convert_tokens_to_ids(
        ["</s>"] + ["</s_answer>"] * (family == "donut")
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
        gradients += float(torch.cat([each.grad.flatten() for each in moving]).norm())
        adam.step()
    distance = (torch.cat([each.detach().flatten() for each in moving]) - start).norm()
    return losses[1:], utilities, float(distance), gradients


def measure(model, processor, document, *, plain=False, **settings):
    settings = Settings(**FAST | settings)
    reader = Reader(model, processor, settings.prompt, settings.max_new_tokens)
    prober = Prober(reader, settings, None, plain=plain)
    return prober, prober(document)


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
        slow_trace(family, model, processor, page.image, each, variant, LAST[family])
        for each in page.questions
    ]
    for plain in (False, True):
        prober, probes = measure(model, processor, page, variant=variant, plain=plain)
        assert (prober.layer, prober.is_cached) == (LAST[family], not plain)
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
    prober, (probe,) = measure(model, processor, page, variant=variant, layer=layer)
    assert prober.is_cached == is_cached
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
    assert [each.utilities for each in cached] == [each.utilities for each in plain]
    seen = {value for each in cached for value in each.utilities}
    assert {0, 1} < seen


@pytest.mark.parametrize("family", ["smolvlm", "donut", "pix2struct"])
def test_the_trunk_decodes_what_generate_does(tiny, pages, family):
    model, processor = tiny(family)
    reader = Reader(model.double().eval(), processor, None, 12)
    learners = [Learner(each, []) for each in reader.encode(pages()[0])]
    with Shelf(reader, tail_of(model), None).open([each.example for each in learners]) as path:
        guesses = [tuple(each.argmax(dim=-1).tolist()) for each in path.logits(learners)]
        answers = path.answers(learners, guesses, whole=True)
    assert answers == [reader.text(reader.generate(each.example)) for each in learners]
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
    assert Reader(model, processor, None, 9).encode(page)[0].inputs["pixel_values"].shape[1] == 5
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


@pytest.mark.filterwarnings("ignore:Every trace")
def test_a_peft_model_is_traced_like_its_merged_twin(tiny, pages):
    model, processor = tiny()
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(model.double(), config)
    merged = copy.deepcopy(adapted).merge_and_unload()
    ours, twin = (audit(each, processor, pages(), **FAST) for each in (adapted, merged))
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
        measure(*tiny(), pages()[0], utility=each, **options)[1][1]
        for each in ("forced", "generated")
    )
    assert forced.trace == generated.trace
    assert [x == 1 for x in forced.utilities] == [x == 1 for x in generated.utilities]
    assert forced.utilities[-1] == 1
