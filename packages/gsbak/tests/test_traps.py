"""Budgets, awkward models, rounding, resuming and bad arguments."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from offprints.gsbak import Paper, Result, attack, attack_batch
from offprints.gsbak._math.goal import as_logits
from offprints.gsbak._math.rounding import rounding_step
from offprints.shared.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("budget", [1, 2, 11, 31, 32, 97, 333])
def test_the_budget_is_hard_and_the_count_true(network, watched, preset, budget, eight_bit):
    model = watched(network[0].eval())
    options = {"budget": budget, "preset": preset, "eight_bit": eight_bit, "batch_size": 7}
    result = attack(model, network[1], **options)
    assert result.queries == model.count <= budget
    assert max(model.sizes) <= 7
    assert result.success or budget < 333


def test_the_result_was_queried_and_survives_a_model_that_overwrites_its_input(network, preset):
    model, image = network[0].eval(), network[1]
    kept, seen = image.clone(), []

    def careless(images):
        seen.extend(images.clone())
        scores = model(images)
        images.zero_()
        return scores.numpy()

    result = attack(careless, image, budget=300, preset=preset)
    assert torch.equal(image, kept)
    assert torch.equal(seen[result.history[-1][0] - 1], result.adversarial)


def test_the_model_and_the_random_state_are_left_alone_also_after_an_error(network, preset):
    model, image = network
    model[3].eval()
    weights, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = attack(model, image.requires_grad_(), budget=600, preset=preset)
    with pytest.raises(ZeroDivisionError):
        attack(model, image, budget=600, preset=preset, callback=lambda _: 1 / 0)
    assert [part.training for part in model] == [True, True, True, False, True, True]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert result.history == attack(model.eval(), image, budget=600, preset=preset).history
    assert result.history != attack(model, image, budget=600, preset=preset, seed=1).history


@pytest.mark.parametrize("margin", [1e-4, 0.5])
def test_the_margin_is_kept(network, preset, margin):
    model, image = network
    result = attack(model, image, budget=1500, preset=preset, margin=margin)
    logits = model.eval().double()(result.adversarial[None].double())[0].detach()
    assert 0.9 * margin < logits.max() - logits[result.before[0]] < margin + 0.05


def test_an_eight_bit_result_is_adversarial_after_saving(network, preset, tmp_path):
    model, image = network[0].eval(), network[1]
    result = attack(model, image, budget=600, preset=preset, eight_bit=True)
    pixels = (result.adversarial * 255).round().byte().permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as picture:
        loaded = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
    assert torch.equal(loaded, result.adversarial)
    assert model(loaded[None]).argmax() != model(image[None]).argmax()
    assert result.norm < 1.5 * attack(model, image, budget=600, preset=preset).norm


@pytest.mark.parametrize(
    ("coarsen", "scores"),
    [
        (lambda logits: logits.softmax(1), "probabilities"),
        (lambda logits: logits.bfloat16(), "logits"),
        (lambda z: z.masked_fill(z < z.topk(3).values[:, -1:], -math.inf), "logits"),
    ],
    ids=["probabilities", "bfloat16", "top three"],
)
def test_coarse_scores_cost_little(linear, preset, coarsen, scores):
    model = linear()
    options = {"budget": 1500, "preset": preset, "reduction": 1, "scores": scores}
    result = attack(lambda images: coarsen(model(images)), model.image, **options)
    assert 1 <= result.norm / model.minimum() < 1.6


def test_probabilities_of_two_decimals_cost_little_on_every_seed(linear, preset):
    model = linear()
    options = {"budget": 1500, "preset": preset, "reduction": 1, "scores": "probabilities"}
    for seed in range(5):
        result = attack(
            lambda images: model(images).softmax(1).round(decimals=2),
            model.image,
            seed=seed,
            **options,
        )
        assert 1 <= result.norm / model.minimum() < 1.6


@pytest.mark.parametrize("decimals", [1, 2, 3])
@pytest.mark.parametrize("sharpness", [1, 8])
def test_with_rounded_scores_the_default_is_no_worse_than_the_papers(linear, decimals, sharpness):
    for seed in range(3):
        model = linear(seed)

        def api(images, model=model):
            return (sharpness * model(images)).softmax(1).round(decimals=decimals)

        options = {"budget": 1000, "reduction": 1, "scores": "probabilities", "seed": seed}
        fast, paper = (attack(api, model.image, preset=x, **options) for x in ("fast", "paper"))
        assert fast.norm <= paper.norm


@pytest.mark.parametrize(
    ("scores", "kind", "step"),
    [
        ([0.87, 0.1, 0.03], "probabilities", 0.01),
        ([0.5, 0.125], "multilabel", 0.001),
        ([1.0], "probabilities", 1),
        ([1.0, 1e-9], "probabilities", 0),
        ([0.87, 0.13], "logits", 0),
    ],
)
def test_the_rounding_is_read_off_the_scores(scores, kind, step):
    logits = as_logits(np.float32(scores).astype(float), kind)
    assert rounding_step(np.append(logits, -8), kind) == pytest.approx(step)


def test_labels_alone_still_give_a_result(linear, preset):
    model = linear()
    options = {"budget": 1500, "preset": preset, "scores": "probabilities"}
    result = attack(lambda x: torch.eye(6)[model(x).argmax(1)], model.image, **options)
    assert model(result.adversarial[None]).argmax() != model.ranking()[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1, 9), (5, 7, 3)])
def test_any_shape_and_dtype_is_followed(linear, preset, shape, dtype):
    model = linear(shape=shape)

    def strict(images):
        assert images.dtype == dtype
        return model(images.double())

    result = attack(strict, model.image.to(dtype), budget=600, preset=preset, reduction=2)
    assert (result.adversarial.shape, result.adversarial.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    ("spoil", "goal", "status"),
    [
        (lambda z: z - 100 * (torch.arange(6) == 2), {"targets": [2]}, "budget"),
        (lambda z: 0 * z + torch.arange(6), {}, "flat"),
        (lambda z: 0 * z, {}, "flat"),
        (lambda z: 0 * z, {"targets": [2], "margin": 0}, "flat"),
        (lambda z: z * math.nan, {}, "nan"),
    ],
    ids=["impossible", "constant", "tied", "tied target", "nan"],
)
def test_hopeless_searches_end_with_a_reason(linear, watched, preset, spoil, goal, status):
    model = linear()
    counter = watched(lambda images: spoil(model(images)))
    result = attack(counter, model.image, budget=1000, preset=preset, **goal)
    assert (result.success, result.adversarial, result.norm) == (False, None, math.inf)
    assert result.status == status
    assert result.queries == counter.count <= 1000


@pytest.mark.parametrize("period", [5, 1])
def test_nan_answers_are_counted_and_never_succeed(linear, watched, preset, period):
    model = linear()

    def flaky(images):
        numbers, logits = torch.arange(counter.count - len(images), counter.count), model(images)
        logits[(numbers % period == 0) & (numbers > 0), 0] = math.nan
        return logits

    result = attack(counter := watched(flaky), model.image, budget=800, preset=preset, reduction=1)
    assert result.invalid == (result.queries - 1) // period
    assert result.success == (period > 1)
    assert all((count - 1) % period for count, _ in result.history)


def test_an_image_that_meets_the_goal_has_norm_zero(linear, preset):
    model = linear()
    result = attack(model, model.image, labels=model.ranking()[-1:], budget=99, preset=preset)
    assert (result.success, result.norm, result.queries, result.status) == (True, 0, 1, "already")
    assert torch.equal(result.adversarial, model.image)


def test_images_in_step_get_what_each_gets_alone_in_fewer_calls(linear, watched, preset):
    model, options = linear(), {"budget": 300, "preset": preset, "batch_size": 200}
    images, targets = [linear(seed).image for seed in range(3)], [None, [1], [4]]
    together = watched(lambda batch: torch.cat([model(image[None]) for image in batch]))
    alone = watched(together.model)
    results = attack_batch(together, torch.stack(images), targets=targets, **options)
    for image, aim, result in zip(images, targets, results, strict=True):
        assert attack(alone, image, targets=aim, **options).history == result.history
    assert len(together.sizes) < 0.7 * len(alone.sizes)


@pytest.mark.parametrize("eight_bit", [False, True])
def test_a_saved_search_resumes_as_if_never_stopped(network, watched, preset, eight_bit, tmp_path):
    model, image, stages = network[0].eval(), network[1], []
    options = {"preset": preset, "eight_bit": eight_bit, "reduction": 1}
    whole = attack(model, image, budget=700, callback=stages.append, **options)
    for stage in (stages[0], stages[len(stages) // 2]):
        stage.save(tmp_path / "stage")
        counter, earlier = watched(model), Result.load(tmp_path / "stage")
        resumed = attack(counter, image, budget=700, resume=earlier, **options)
        assert resumed.history == whole.history
        assert counter.count == whole.queries - earlier.queries + 1 + earlier.success
    assert attack(model, image, budget=700, resume=whole, **options).queries == whole.queries
    longer = attack(model, image, budget=2000, resume=whole, **options)
    assert longer.norm < whole.norm and whole.queries <= 700
    with pytest.raises(InputError, match="another image or other arguments"):
        attack(model, 1 - image, budget=900, resume=whole, **options)
    with pytest.raises(InputError, match="Give the total"):
        attack(model, image, budget=300, resume=whole, **options)


@pytest.mark.parametrize("budget", [300, 600])
@pytest.mark.parametrize("change", ["weights", "classes", "defence"])
def test_another_models_search_is_not_resumed(linear, change, budget):
    model = linear()
    other = {
        "weights": linear(seed=1),
        "classes": lambda images: model(images)[:, :5],
        "defence": lambda images: model(model.image.expand_as(images)),  # The same on the image.
    }[change]
    earlier = attack(model, model.image, budget=300)
    with pytest.raises(InputError, match="another model"):
        attack(other, model.image, budget=budget, resume=earlier)


def test_rounded_and_hidden_scores_resume(linear, preset):
    def rounded(images):
        hidden = torch.arange(6) == model.ranking()[-1]
        return model(images).softmax(1).round(decimals=2).masked_fill(hidden, 0)

    model = linear()
    options = {"preset": preset, "scores": "probabilities"}
    earlier = attack(rounded, model.image, budget=400, **options)
    assert earlier.success and not rounded(model.image[None]).all()
    assert attack(rounded, model.image, budget=500, resume=earlier, **options).queries == 500


def test_a_search_on_which_the_model_failed_starts_again(linear):
    model = linear()
    failed = attack(lambda images: model(images) * math.nan, model.image, budget=300)
    assert attack(model, model.image, budget=300, resume=failed).success


def test_a_file_of_version_one_still_resumes(preset):
    earlier = Result.load(Path(__file__).with_name(f"{preset}-v1.safetensors"))
    image = torch.tensor([0.6, 0.5, 0.4, 0.3]).view(1, 2, 2)
    options = {"preset": preset, "reduction": 1, "resume": earlier}
    result = attack(lambda x: 10 * x.flatten(1), image, budget=900, **options)
    assert result.history[: len(earlier.history)] == earlier.history != ()
    assert result.norm == pytest.approx(0.0707107, rel=0.01)


def test_other_files_are_refused(linear, tmp_path):
    model, path = linear(), tmp_path / "result"
    attack(model, model.image, budget=50).save(path)
    with safe_open(path, "pt") as file:
        header = file.metadata()
    save_file(load_file(path), tmp_path / "newer", header | {"version": "3"})
    with pytest.raises(InputError, match="Upgrade"):
        Result.load(tmp_path / "newer")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="missing or damaged"):
        Result.load(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 6}, "only 5 of the 6"),
        ({"k": 4, "labels": [0, 1, 2]}, "only 3 of the 6"),
        ({"k": 0}, "`k` is 0"),
        ({"k": 2, "targets": [1, 1]}, "distinct"),
        ({"targets": [1, 2]}, "Pass k=2"),
        ({"targets": 3}, "list of distinct"),
        ({"targets": [6]}, "0 to 5"),
        ({"labels": [-1]}, "`labels`"),
        ({"labels": torch.tensor([False, True])}, "class numbers"),
        ({"budget": 1e4}, "whole number"),
        ({"budget": 10**11}, "to 100000000"),
        ({"margin": math.nan}, "`margin`"),
        ({"margin": True}, "`margin` is True"),
        ({"scores": "probs"}, "logits, probabilities"),
        ({"scores": "probabilities"}, 'scores="logits"'),
        ({"preset": "best"}, "fast, paper"),
        ({"preset": Paper(weights="sum")}, "needs `targets`"),
        ({"eight_bit": True}, "8-bit image"),
        ({"start": torch.zeros(3, 8, 8)}, 'preset="paper"'),
        ({"start": torch.zeros(3, 8, 9), "preset": "paper"}, r"\(3, 8, 8\)"),
        ({"resume": "a.safetensors"}, "Result.load"),
        ({"image": torch.zeros(1, 3, 8, 8)}, "attack_batch"),
        ({"image": torch.zeros(3, 8, 8, dtype=torch.uint8)}, "/ 255"),
        ({"image": torch.full((3, 8, 8), -1.0)}, "inside the model"),
        ({"image": torch.full((3, 8, 8), math.nan)}, "nan"),
        ({"image": np.zeros((3, 8, 8))}, "tensor"),
        ({"model": "resnet18"}, "module or a function"),
        ({"model": lambda x: (x, x)}, "tuple"),
        ({"model": lambda x: x.mean((1, 2, 3))}, r"\(1, classes\)"),
        ({"model": lambda x: x.mean((1, 2))[:, :1]}, "binary"),
    ],
)
def test_bad_arguments_are_named(linear, arguments, message):
    model = linear()
    with pytest.raises(InputError, match=message):
        attack(**{"model": model, "image": model.image, "budget": 50, **arguments})


@pytest.mark.parametrize(
    "settings", [{"sigma": 0}, {"step": True}, {"weights": "best"}, {"start": "random"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Paper(**settings)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_tie_for_the_top_is_no_way_to_succeed(preset):
    def logits(images):  # Class 1 leads, by less than the rounding shows.
        lead = 0.01 + images.flatten(1).mean(1) - 0.5
        return torch.stack([0 * lead, lead, -3 * lead - 0.5], dim=1)

    def model(images):
        return logits(images).softmax(1).round(decimals=1)

    image = torch.full((1, 4, 4), 0.5)
    result = attack(model, image, budget=400, scores="probabilities", preset=preset)
    assert not result.success or logits(result.adversarial[None]).argmax() == 2


def test_a_network_in_training_mode_inside_a_function_is_refused():
    parts = [torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(16, 3)]
    network, image = torch.nn.Sequential(*parts), torch.full((1, 4, 4), 0.5)
    with pytest.raises(ValueError, match=r"BatchNorm2d in training mode.*eval"):
        attack(lambda images: network(images), image, budget=9)
    assert (
        parts[0].num_batches_tracked == 0 and not torch.nn.modules.module._global_forward_pre_hooks
    )
    assert attack(network, image, budget=9).status == "budget"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["frozen TorchScript", "exported"])
def test_a_deployed_module_is_searched_like_its_original(network, kind):
    model, image = network[0].eval(), network[1]
    if kind == "exported":
        deployed = torch.export.export(model, (image[None],)).module()
    elif not hasattr(torch.jit, "freeze"):
        pytest.skip("torch 2.16 has removed TorchScript")
    else:
        deployed = torch.jit.freeze(torch.jit.script(model))
    expected, found = (attack(net, image, budget=100, batch_size=1) for net in (model, deployed))
    assert found.success and found.norm == pytest.approx(expected.norm, rel=0.05)


def test_no_query_is_computed_in_tf32():
    convolutions, seen = torch.backends.cudnn.conv, set()  # Torch's default for them is TF32.

    def model(images):
        seen.add(convolutions.fp32_precision)
        return images.mean(dim=(2, 3))

    attack(model, torch.linspace(0, 1, 192).view(3, 8, 8), budget=20)
    assert seen == {"ieee"} and convolutions.fp32_precision == "tf32"
