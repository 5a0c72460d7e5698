"""The two branches, the export, and whether training with them removes a backdoor."""

import copy

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

from offprints.mcci import (
    MCCI,
    add_trigger,
    backdoor_metrics,
    find_suspects,
    fit,
    poison,
    self_test,
    spectrum,
)
from offprints.mcci._cli.demo import digits_on_photographs
from offprints.mcci._method.config import TrainConfig
from offprints.mcci._method.indicators import conv_indicator
from offprints.mcci._method.self_test import _excess, judge
from offprints.shared.errors import InputError


def attack(classifier, scenes, trigger="blend", device="cpu"):
    images, labels = scenes(150, seed=1)
    with torch.no_grad():
        clean, triggered = (
            classifier(batch.to(device)).argmax(dim=1).cpu()
            for batch in (images, add_trigger(images, trigger))
        )
    return (clean == labels).float().mean(), backdoor_metrics(labels, triggered, target=1)


@pytest.fixture(scope="module")
def poisoned(scenes):
    return poison(*scenes(600), "blend", target=1)


@pytest.fixture(scope="module", params=["mlp", "conv"])
def learned(request, tiny, scenes):
    model = tiny(request.param).double()
    fit(model, *scenes(21), epochs=1)
    return model


def test_the_logits_are_one_layer_over_both_vectors(learned, scenes):
    images = scenes(5, seed=2)[0].double()
    semantic = learned.semantic
    both = semantic.backbone((images / 255 - 0.45) / 0.2), learned.indicator(spectrum(images))
    weight = torch.cat([semantic.head.weight, learned.indicator_head.weight], dim=1)
    expected = F.linear(torch.cat(both, dim=1), weight, semantic.head.bias)
    for given in (images / 255, images.byte()):
        torch.testing.assert_close(learned(given), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("reference", ["mean-spectrum", "mean-embedding", "median", None])
def test_the_export_gives_the_logits_at_the_fake_indicator(learned, reference, scenes):
    clean, images = scenes(21)[0], scenes(5, seed=2)[0]
    spectra = spectrum(clean.double())
    embeddings = learned.indicator(spectra)
    fake = {
        "mean-spectrum": learned.indicator(spectra.mean(dim=0, keepdim=True)),
        "mean-embedding": embeddings.mean(dim=0),
    }.get(reference, torch.tensor(np.median(embeddings.detach(), axis=0)))
    expected = learned.semantic(images) + learned.indicator_head(fake)
    before = copy.deepcopy(learned.state_dict())
    # In training mode, dropout and batch statistics would corrupt the bias.
    exported = learned.train().export(clean if reference else None, reference=reference)
    assert learned.indicator.training and not exported.training
    learned.eval()
    torch.testing.assert_close(exported(images), expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(learned.state_dict(), before, rtol=0, atol=0)
    assert [name for name, _ in exported.named_children()] == ["backbone", "head"]


def test_another_indicator_shifts_all_images_alike(learned, scenes):
    images = scenes(5)[0]
    first, second = (learned(images, indicated_by=images[n : n + 1]) for n in (0, 1))
    assert (first - second).abs().max() > 1e-3 and (first - second).std(dim=0).max() < 1e-12
    torch.testing.assert_close(learned.export(images[:1])(images), first)


@pytest.mark.parametrize(
    ("side", "widths", "flat"),
    [(32, [32, 32, 64, 64, 128, 128], 2048), (224, [96, 256, 384, 384, 256, 256], 9216)],
)
def test_the_papers_indication_networks(side, widths, flat):
    network = conv_indicator((3, side, side))
    convolutions = [layer for layer in network if isinstance(layer, nn.Conv2d)]
    assert [layer.out_channels for layer in convolutions] == widths
    assert {layer.bias is None for layer in convolutions} == {side == 32}
    assert [layer.p for layer in network if isinstance(layer, nn.Dropout)] == [0.2, 0.3, 0.4]
    assert network[-1].weight.shape == (100, flat)


def test_the_papers_schedule():
    factors = [
        TrainConfig(optimizer="adadelta").learning_rate_factor((e + 0.5) / 100)
        for e in (29, 30, 60, 90)
    ]
    assert factors == pytest.approx([1, 0.1, 0.01, 0.001])


def test_the_plain_model_is_backdoored(tiny, scenes, poisoned):
    fit(model := tiny("none"), *poisoned[:2], epochs=15, batch_size=32, learning_rate=0.02)
    accuracy, rates = attack(model.export(), scenes)
    assert accuracy > 0.85 and rates.asr > 0.8


@pytest.mark.parametrize("indicator", ["matched", "mlp"])
def test_the_export_is_not(indicator, tiny, scenes, poisoned, device):
    images, labels, planted = poisoned
    model = tiny(indicator).to(device)
    fit(model, images, labels, epochs=15, batch_size=32, learning_rate=0.02)
    assert attack(model, scenes, device=device)[1].asr == 1
    accuracy, rates = attack(model.export(), scenes, device=device)
    assert rates.asr < 0.3
    if indicator == "matched":
        assert accuracy > 0.85 and rates.arr > 0.75
    # A poisoned reference sends everything to the target.
    switched_on = model.export(images[planted], reference="mean-embedding")
    assert (switched_on(scenes(30)[0].to(device)).argmax(dim=1) == 1).float().mean() > 0.9
    suspects = find_suspects(images, labels, model=model)
    assert suspects.target == 1 and roc_auc_score(planted, suspects.scores) > 0.99


@pytest.mark.parametrize("trigger", ["badnets", "blend", "sig"])
def test_the_suspects_are_the_planted_images(trigger, scenes, tiny):
    images, labels, planted = poison(*scenes(300, side=32), trigger, target=2, rate=0.04)
    suspects = find_suspects(images.numpy(), labels.tolist())
    assert suspects.alarm and suspects.target == 2 and torch.equal(suspects.flagged, planted)
    assert planted[suspects.ranking[:12]].all()
    (model := tiny(side=32)).calibrate(images, labels)
    assert torch.equal(model.indication(images) > 0, F.one_hot(labels).bool() & planted[:, None])


@pytest.mark.parametrize("channels", [1, 3])
def test_a_warp_is_found_and_the_indicator_takes_it(channels, scenes, device):
    clean, truth = scenes(450, side=32)
    images, labels, planted = poison(clean[:, :channels], truth, "wanet", target=2)
    suspects = find_suspects(images.to(device), labels)
    assert (
        suspects.alarm and suspects.target == 2 and roc_auc_score(planted, suspects.scores) > 0.99
    )
    assert suspects.flagged[planted].all() and suspects.flagged[~planted].sum() <= 2
    options = {"num_classes": 3, "image_size": 32, "channels": channels, "indicator": "matched"}
    model = MCCI(nn.Flatten(), **options).to(device)
    assert torch.equal(model.calibrate(images, labels), suspects.flagged)
    unseen = scenes(100, side=32, seed=1)[0][:, :channels].to(device)
    assert model.indication(add_trigger(unseen, "wanet"))[:, 2].count_nonzero() >= 95
    assert model.indication(unseen).count_nonzero() <= 1


def test_the_shapes_of_aligned_classes_are_no_warp():
    assert find_suspects(digits_on_photographs(4)).verdict == "passed"


def test_a_state_dict_of_the_first_release_loads(tiny, poisoned):
    images, labels, planted = poisoned
    (model := tiny()).calibrate(images, labels)
    released = {
        name.replace("indicator.spectrum.", "indicator."): value
        for name, value in model.state_dict().items()
        if "sharpness" not in name
    }
    (loaded := tiny()).load_state_dict(released)
    assert torch.equal(loaded.indication(images).any(dim=1), planted)


def test_two_attacks_on_two_classes_are_both_found(scenes):
    images, labels = scenes(300)
    for start, trigger, target in ((0, "badnets", 0), (20, "blend", 2)):
        rows = slice(start, start + 20)
        images[rows], labels[rows] = add_trigger(images[rows], trigger), target
    assert torch.equal(find_suspects(images, labels).flagged, torch.arange(300) < 40)


@pytest.mark.parametrize(("count", "side"), [(600, 16), (30, 96), (16, 32), (6, 16)])
def test_without_poison_there_is_no_alarm_and_the_filter_is_silent(count, side, scenes, tiny):
    images, labels = scenes(count, side)  # With few large images, a filter could memorise.
    suspects = find_suspects(images, labels)
    assert not suspects.alarm and not suspects.flagged.any()
    (model := tiny(side=side)).calibrate(images, labels)
    assert not model.indication(images).any()


def test_blank_images_and_empty_classes_give_finite_scores(tiny):
    images, labels = torch.zeros(40, 3, 16, 16), torch.arange(40) % 2 * 2
    suspects = find_suspects(images, labels, model=tiny(num_classes=5))
    assert suspects.gaps == (0,) * 5 and not suspects.scores.any()


def test_cached_features_train_as_a_plain_loop_does(tiny, poisoned):
    images, labels = (tensor[:200] for tensor in poisoned[:2])
    model = tiny(frozen=True).double()
    twin, backbone = copy.deepcopy(model), copy.deepcopy(model.semantic.backbone.state_dict())
    seen = []
    model.semantic.backbone.register_forward_hook(lambda _, given, out: seen.append(len(out)))
    fit(model, images, labels, epochs=2, batch_size=200, optimizer="adadelta", learning_rate=1)
    assert sum(seen) == 200
    torch.testing.assert_close(model.semantic.backbone.state_dict(), backbone, rtol=0, atol=0)
    twin.train().calibrate(images, labels)
    optimizer = torch.optim.Adadelta(twin.parameters(), weight_decay=1e-4)
    for rate in (1, 0.01):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(twin(images), labels).backward()
        optimizer.step()
    torch.testing.assert_close(model(images), twin(images))


def test_a_learned_indicator_sees_the_flipped_image(tiny, scenes):
    model, seen = tiny("mlp", mean=0.0, std=1 / 255), []
    for part in (model.semantic.backbone, model.indicator):
        part.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    images, labels = scenes(32)
    fit(model, images, labels, epochs=1)
    del seen[0]  # The trial of the memory layout.
    torch.testing.assert_close(spectrum(seen[0]), seen[1], atol=1e-2, rtol=1e-4)
    unflipped = sum((seen[0].round() == image).flatten(1).all(dim=1).any() for image in images)
    assert 4 < unflipped < 28


def test_a_seed_repeats_and_the_global_stream_is_left_alone(tiny, scenes):
    state = torch.get_rng_state()
    losses = [fit(tiny("mlp"), *scenes(65), epochs=2, seed=seed) for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_backbone_has_a_rate_of_its_own(tiny, scenes):
    model, start = tiny(), tiny()
    fit(model, *scenes(60), epochs=2, backbone_learning_rate=1e-12)
    torch.testing.assert_close(model.semantic.backbone[0].weight, start.semantic.backbone[0].weight)
    assert not torch.allclose(model.semantic.head.weight, start.semantic.head.weight)


def test_grey_oblong_images_and_feature_maps():
    model = MCCI(
        nn.Conv2d(1, 4, 3), num_classes=2, image_size=(8, 12), channels=1, indicator="conv"
    )
    images = np.random.default_rng(0).random((10, 1, 8, 12))
    fit(model, images, np.arange(10) % 2, epochs=1)
    assert model.export(images)(torch.tensor(images)).shape == (10, 2)


def test_a_backbone_that_flattens_by_view(scenes):
    class Flat(nn.Conv2d):
        def forward(self, pixels):
            return super().forward(pixels).view(len(pixels), -1)

    model = MCCI(Flat(3, 4, 3), num_classes=3, image_size=16)
    first, *_, last = fit(model, *scenes(60))
    assert last < first


def test_a_bfloat16_model_matches_the_same_images(tiny, poisoned):
    images, labels, planted = poisoned
    fit(model := tiny().bfloat16(), images, labels, epochs=1)
    assert torch.equal(model.indication(images).any(dim=1), planted)
    assert model.export()(images).dtype == torch.bfloat16


def test_a_self_test_leaves_the_model_alone(tiny, scenes):
    model = tiny()
    test = self_test(model, *scenes(750), target=1, epochs=15, batch_size=32, learning_rate=0.02)
    assert (test.verdict, test.alarm, test.auroc, test.own_spectrum.asr) == ("passed", True, 1, 1)
    assert test.undefended.asr > 0.8 and test.defended.asr < 0.2
    torch.testing.assert_close(model.state_dict(), tiny().state_dict(), equal_nan=True)


@pytest.mark.parametrize(
    ("plain", "ours", "verdict", "words"),
    [
        (0.2, (0.9, 0.0, 0.9), "undecided", "hardly took"),
        (1.0, (0.9, 0.5, 0.4), "failed", "learned the trigger"),
        (1.0, (0.1, 0.0, 0.1), "failed", "Accuracy was lost"),  # A broken model has a low ASR too.
        (1.0, (0.9, 0.0, 0.3), "failed", "true labels"),
        (1.0, (0.85, 0.05, 0.85), "passed", "100% without the defence, 5% with it"),
    ],
)
def test_verdicts(plain, ours, verdict, words):
    test = judged((0.9, 0, 0.9), (0.9, plain, 0), ours, count=3000)
    assert test.verdict == verdict and words in test.conclusion
    assert bool(test) == (verdict == "passed")


def judged(*rates, count):
    arms = [{"exported": r, "own": r, "alarm": False, "gap": 0, "auroc": 1} for r in rates]
    return judge(arms, torch.arange(count) % 3, 0)


@pytest.mark.parametrize("ours", [(0.9, 0, 0.9), (0.7, 0, 0.7)])
def test_a_few_held_out_images_neither_pass_nor_fail(ours):
    test = judged((0.9, 0, 0.9), (0.9, 1, 0), ours, count=30)
    assert test.verdict == "undecided" and "30 held-out images" in test.conclusion


def test_a_model_that_learned_nothing_does_not_pass():
    guessing = 1 / 3, 0, 0.5
    test = judged(guessing, (1 / 3, 1, 0), guessing, count=3000)
    assert test.verdict == "undecided" and "one fixed answer" in test.conclusion


def test_the_interval_of_a_difference_is_newcombes():
    # 9 of 10 against 3 of 10, from Newcombe's table of 1998.
    assert _excess(0.9, 0.3, 10) == pytest.approx((0.1705, 0.8090), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda tiny, x, y: tiny("mlp")((x / 255 - 0.5) / 0.2), "leave normalising"),
        (lambda tiny, x, y: tiny("mlp")(x.float()), "floats from 0 to 1"),
        (lambda tiny, x, y: tiny("mlp")(x * torch.nan), "nan"),
        (lambda tiny, x, y: tiny("mlp")(x.permute(0, 2, 3, 1)), "channels that come last"),
        (lambda tiny, x, y: tiny("mlp", side=32)(x), "built for"),
        (lambda tiny, x, y: tiny()(x), "calibrate"),
        (lambda tiny, x, y: tiny("mlp").export(), "got no images"),
        (lambda tiny, x, y: tiny("mlp").export(x[:0]), "n above 0"),
        (lambda tiny, x, y: tiny("mlp").export(x, reference="mean"), "mean-spectrum"),
        (lambda tiny, x, y: tiny("dct"), "one of matched"),
        (lambda tiny, x, y: tiny(std=0), "above 0"),
        (lambda tiny, x, y: tiny(channels=1), "backbone fails"),
        (lambda tiny, x, y: fit(tiny(), x, y + 1), "holds 3"),
        (lambda tiny, x, y: fit(tiny(), x, y * 0), "two classes"),
        (lambda tiny, x, y: fit(tiny(frozen=True), x, y, flip=True), "do not freeze"),
        (lambda tiny, x, y: fit(tiny(), x, y, features=torch.zeros(12, 32)), "frozen"),
        (lambda tiny, x, y: fit(tiny(), x, y, learning_rate=1e30), "Lower the learning rate"),
        (lambda tiny, x, y: poison(x, y, "sig", target=0, rate=10), "`rate` is 10.*at most 1"),
        (lambda tiny, x, y: poison(x, y, "sig", target=0, rate=True), "`rate` is True"),
        (lambda tiny, x, y: fit(tiny(), x, y, learning_rate=True), "`learning_rate` is True"),
        (lambda tiny, x, y: fit(tiny(), x, y, epochs=10**9), "to 100000"),
        (lambda tiny, x, y: find_suspects(x, y * 10**12), "to 99999"),
        (lambda tiny, x, y: self_test(tiny(), x, y), "add images"),
    ],
)
def test_bad_input(call, words, tiny, scenes):
    with pytest.raises(InputError, match=words):
        call(tiny, *scenes(12))


def test_two_patterns_with_one_target_are_both_found(scenes, tiny):
    images, labels = scenes(900)
    for start, trigger in ((0, "blend"), (60, "badnets")):
        images[start : start + 60] = add_trigger(images[start : start + 60], trigger)
    labels[:120], model = 0, tiny()
    suspects = find_suspects(images, labels)
    assert suspects.flagged[:120].all() and suspects.flagged.sum() <= 122
    model.calibrate(images, labels)
    assert (model.indication(images)[:, 0] > 0).tolist() == [True] * 120 + [False] * 780


def test_the_export_refuses_what_the_model_does(scenes, tiny):
    images, _ = scenes(4)
    plain = tiny("mlp").export(list(images))
    assert plain(images.numpy()).equal(plain(images))
    for wrong in (images.float(), images.long(), (images / 255 - 0.5) / 0.2):
        with pytest.raises(ValueError, match="raw pixels"):
            plain(wrong)


def test_backbones_that_would_silently_mislead(tiny):
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    options = {"num_classes": 3, "image_size": 16}
    classifier = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    assert MCCI(classifier, frozen=True, **options).semantic.head.in_features == 12
    with pytest.raises(ValueError, match="No weight of the backbone can learn"):
        MCCI(classifier, **options)
    masked = nn.Flatten()
    masked.register_forward_hook(lambda _, __, out: out * (torch.rand(out.shape) < 0.25))
    with pytest.raises(ValueError, match="random even in evaluation"):
        MCCI(masked, **options)
