"""The spectrum, the metrics, the triggers and the alarm, each against an oracle."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, ndimage

from offprints.mcci import add_trigger, backdoor_metrics, poison, spectrum
from offprints.mcci._math.alarm import ALARM_GAP, Alarm, Group, _two_means, find_group
from offprints.mcci._math.sharpness import ORDERS, sharpness, sharpness_shape
from offprints.mcci._math.triggers import _noise
from offprints.mcci._method.matched_filter import SpectrumFilters
from offprints.shared.errors import InputError

TRIGGERS = ["badnets", "blend", "wanet", "sig"]


@pytest.mark.parametrize("shape", [(1, 1), (5, 9), (2, 3, 32, 32), (2, 224, 17), (2, 96, 128)])
def test_the_spectrum_is_scipys_and_keeps_energy(shape, device):
    images = np.random.default_rng(0).uniform(0, 255, shape)
    found = spectrum(torch.tensor(images, device=device))
    assert (found.dtype, found.device.type) == (torch.float64, device)
    np.testing.assert_allclose(
        found.cpu(), fft.dctn(images, axes=(-2, -1), norm="ortho"), atol=1e-8
    )
    assert found.square().sum().item() == pytest.approx((images**2).sum())


def test_the_fft_gives_the_matrix_products_which_keep_gradients(scenes):
    images = scenes(2, side=96)[0].float()
    with_gradient = spectrum(images.clone().requires_grad_())
    assert with_gradient.requires_grad
    torch.testing.assert_close(spectrum(images), with_gradient, atol=0.02, rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 16, 21), (3, 17, 130)])
def test_the_sharpness_is_scipys_filters(shape, device):
    image = np.random.default_rng(0).uniform(0, 255, shape)
    groups = [image] if len(image) == 1 else [image.mean(0, keepdims=True), image[::2] - image[1]]
    found = sharpness(torch.tensor(image[None], device=device))[0].cpu()
    assert found.shape == sharpness_shape(shape) and max(found.shape[1:]) <= 32
    for energy, (order, planes) in zip(found, itertools.product(ORDERS, groups), strict=True):
        for axis in [1] * order[0] + [2] * order[1]:
            planes = ndimage.convolve1d(planes, [0.25, -0.5, 0.25], axis, mode="mirror")
        first_row = (planes[:, :2, : shape[2] // 2 * 2] ** 2).mean((0, 1)).reshape(-1, 2).mean(1)
        logarithms, step = np.log(first_row + 1e-3), 1 if shape[2] <= 64 else 3
        expected = [logarithms[n : n + step].mean() for n in range(0, len(logarithms), step)]
        np.testing.assert_allclose(energy[0], expected)


def test_worked_spectra():
    torch.testing.assert_close(
        spectrum(torch.tensor([[1, 2], [3, 4]])), torch.tensor([[5.0, -1], [-2, 0]])
    )
    patch = add_trigger(torch.full((1, 1, 32, 32), 7).byte(), "badnets")[0, 0, -3:, -3:]
    expected = [[340, 0, 240.416], [0, 0, 0], [240.416, 0, 170]]
    np.testing.assert_allclose(spectrum(patch), expected, atol=1e-3)


def test_a_flip_changes_the_sign_of_odd_columns(scenes):
    images = scenes(2)[0].double()
    torch.testing.assert_close(
        spectrum(images.flip(-1)), spectrum(images) * (-1) ** torch.arange(16)
    )


def test_autocast_does_not_round_the_spectrum(scenes):
    with torch.autocast("cpu", torch.bfloat16):
        found = spectrum(scenes(2)[0])
    assert torch.equal(found, spectrum(scenes(2)[0]))


def test_both_rates_leave_out_the_target_whichever_it_is():
    rates = backdoor_metrics([0, 1, 2, 1], [0, 0, 2, 2], target=0)
    assert (rates.asr, rates.arr, rates.count) == (1 / 3, 1 / 3, 3)
    rates = backdoor_metrics(np.array([0, 1, 2, 1]), torch.tensor([1, 1, 1, 1]), target=1)
    assert (rates.asr, rates.arr, rates.count) == (1, 0, 2)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))), st.integers(1, 3))
def test_the_rates_are_counts(pairs, target):
    pairs = [*pairs, (0, 0)]
    rates = backdoor_metrics(*zip(*pairs, strict=True), target=target)
    kept = [(truth, guess) for truth, guess in pairs if truth != target]
    assert rates.asr == np.mean([guess == target for _, guess in kept])
    assert rates.arr == np.mean([guess == truth for truth, guess in kept])
    assert rates.asr + rates.arr <= 1 + 1e-12


@pytest.mark.parametrize(
    ("labels", "predictions", "words"),
    [
        ([0, 0], [0, 0], "No label differs"),
        ([0, 1], [0], r"shape \(2,\)"),
        ([0, 1], [[0.2, 0.8], [0.5, 0.5]], "one class number"),
        ([-1, 1], [0, 0], "holds -1"),
        (["cat", "dog"], [0, 0], "makes no tensor"),
    ],
)
def test_bad_metrics_input(labels, predictions, words):
    with pytest.raises(InputError, match=words):
        backdoor_metrics(labels, predictions, target=0)


def test_blend_and_sig_follow_their_formulas(scenes):
    images = scenes(3, side=32)[0]
    blended = 0.8 * spectrum(images) + 0.2 * spectrum(255 * _noise(3, 32, 32))
    assert (spectrum(add_trigger(images, "blend")) - blended).std() < 0.3  # Rounding gives 0.29.
    stripes = images.numpy() + 20 * np.sin(2 * np.pi * 6 * np.arange(32) / 32)
    np.testing.assert_allclose(add_trigger(images, "sig"), stripes.clip(0, 255), atol=0.501)


def test_wanet_is_scipys_bilinear_warp():
    # At side 8 the field has one vector, so the warp is a shift.
    image = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
    field = 2 * _noise(2).numpy() - 1
    right, down = 0.5 * field / np.abs(field).mean() / 8 * 3.5
    expected = ndimage.shift(image.astype(float), (-down, -right), order=1, mode="nearest")
    np.testing.assert_allclose(add_trigger(image[None, None], "wanet")[0, 0], expected, atol=0.501)


def test_a_large_image_gets_a_patch_of_a_tenth_of_its_side():
    changed = add_trigger(torch.zeros(1, 3, 100, 120), "badnets").sum(dim=(0, 1)).nonzero()
    assert (changed.min(dim=0).values.tolist(), len(changed)) == ([90, 110], 100)


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_poison_changes_exactly_its_share_of_a_copy(trigger, scenes, device):
    images, labels = scenes(100)
    given_images = images.to(device).clone()
    new, relabelled, mask = poison(given_images, labels, trigger, target=2, rate=0.29)
    assert torch.equal(given_images.cpu(), images) and torch.equal(labels, scenes(100)[1])
    assert mask.sum() == 29 and torch.equal((new.cpu() != images).flatten(1).any(dim=1), mask)
    assert torch.equal(relabelled, labels.masked_fill(mask, 2))
    floats = poison(given_images / 255, labels, trigger, target=2, rate=0.29)[0]
    torch.testing.assert_close(floats, new / 255)


@given(st.lists(st.floats(-9, 9), min_size=7, max_size=30))
def test_the_split_leaves_the_least_variance(values):
    values = np.sort(values)

    def within(size):
        return sum(len(part) * part.var() for part in np.split(values, [size]))

    best = min(map(within, range(2, len(values) - 4)))
    assert within(_two_means(torch.tensor(values))) == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize(
    ("shift", "spread", "planted", "gap"),
    [(0, 1, 20, 20), (10, 1, 20, 20), (10, 2, 20, 10), (-10, 1, 20, 10)],
)
def test_a_gap_is_measured_from_the_higher_and_wider_background(shift, spread, planted, gap):
    responses = torch.randn(6000, generator=torch.Generator().manual_seed(0))
    responses[:3000] = shift + spread * responses[:3000]
    responses[:300] += planted
    assert find_group(responses, torch.arange(6000) < 3000).gap == pytest.approx(gap, rel=0.08)


def test_a_handful_of_outliers_is_no_group_of_twenty():
    responses = torch.randn(600, generator=torch.Generator().manual_seed(0))
    responses[:6] += 9
    in_class = torch.arange(600) < 60
    assert (
        find_group(responses, in_class).gap
        > 6
        > 2 * find_group(responses, in_class, Alarm(size=20)).gap
    )


def test_a_faint_copy_of_a_strong_trigger_is_in_its_group():
    assert [Group(0, 1, gap).cut for gap in (6, 12, 40)] == [3, 4, 6]


@pytest.mark.parametrize("spread", [1, 10])
def test_a_class_that_is_only_easy_raises_no_alarm(spread):
    responses = torch.randn(600, generator=torch.Generator().manual_seed(0))
    responses[:300] = 100 + spread * responses[:300]
    assert find_group(responses, torch.arange(600) < 300).gap < ALARM_GAP / 2


@pytest.mark.parametrize(("trigger", "frequencies"), [("blend", 3072), ("sig", 16)])
def test_the_responses_are_a_loop_that_leaves_each_image_out(trigger, frequencies, scenes):
    images, labels, _ = poison(*scenes(401, side=32), trigger, target=1)  # Three batches.
    filters, every = SpectrumFilters((3, 32, 32), 3).double(), labels >= 0
    found = filters.responses(filters.fit_whitening(images), labels, every, every)[:, 1]
    spectra = fft.dctn(images.double().numpy(), axes=(2, 3), norm="ortho").reshape(401, -1)
    spectra -= np.median(spectra, axis=0)
    white = spectra / (1.4826 * np.median(np.abs(spectra), axis=0) + 12**-0.5)
    white /= np.linalg.norm(white, axis=1, keepdims=True)
    members = np.flatnonzero(labels == 1)
    white = white[:, np.argsort(-np.abs(white[members].sum(axis=0)))[:frequencies]]
    expected = [white[i] @ white[members[members != i]].sum(axis=0) for i in range(401)]
    np.testing.assert_allclose(found, expected, atol=1e-8)
