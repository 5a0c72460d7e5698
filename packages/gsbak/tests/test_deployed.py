"""Functions, ONNX files, data sets, and results that must repeat."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from offprints.gsbak import attack, attack_batch, read_images
from offprints.gsbak._cli.app import main
from offprints.shared.errors import InputError
from testkit.commands import invoke

WEIGHTS = np.random.default_rng(0).normal(size=(192, 4)).astype(np.float32) / 8
MEAN, STD = ("--mean", 0.4, 0.5, 0.6), ("--std", 0.25)
FUNCTION = """
import numpy as np, torch
weights = torch.tensor(np.load("weights.npy"))
def logits(images):
    return ((images - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.25).flatten(1) @ weights
def api(images):
    return logits(images).softmax(1).numpy().round(2)
def top_only(images):
    scores = (logits(images) / 4).softmax(1)
    return scores * (scores == scores.amax(1, keepdim=True))
def client(images):
    print("POST 200")
    return api(images).tolist()
def by_name(images):
    return [dict(zip("abcd", row)) for row in api(images)]
def binary(images):
    return logits(images)[:, :1].sigmoid()
def broken(images):
    raise ConnectionError("no answer")
"""


def logits(image):
    return ((np.asarray(image) / 255 - [0.4, 0.5, 0.6]) * 4).transpose(2, 0, 1).ravel() @ WEIGHTS


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """Three pictures, each in the folder of the class that the model gives it."""
    monkeypatch.chdir(tmp_path)
    np.save("weights.npy", WEIGHTS)
    Path("mine.py").write_text(FUNCTION)
    arrays = np.random.default_rng(1).integers(60, 200, (3, 8, 8, 3), dtype=np.uint8)
    for number, array in enumerate(arrays):
        (folder := Path("photos", str(logits(array).argmax()))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(folder / f"{number}.png")
    return [Image.fromarray(array) for array in arrays]


def save_onnx(shape, kind=TensorProto.FLOAT):
    order = [0, 3, 1, 2] if shape[-1] == 3 else [0, 1, 2, 3]
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=order),
        helper.make_node("Flatten", ["planes"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weights"], ["scores"]),
    ]
    given = [helper.make_tensor_value_info("images", kind, shape)]
    scores = [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)]
    graph = helper.make_graph(
        nodes, "", given, scores, [numpy_helper.from_array(WEIGHTS, "weights")]
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    Path("model.onnx").write_bytes(model.SerializeToString())


def run(*flags, images="photos"):
    return invoke(main, "audit", "--images", images, "--budget", 600, "--reduction", 1, *flags)


def rows(*flags, **options):
    outcome = run(*flags, "--json", **options)
    assert outcome.code == 0, outcome
    return json.loads(outcome.out)["data"]["images"]


def assert_near_the_minima(found, slack):
    assert len(found) == 3
    for row in found:
        scores = logits(Image.open(f"photos/{row['name']}"))
        top, *others = scores.argsort()[::-1]
        slopes = 4 * np.linalg.norm(WEIGHTS[:, [top]] - WEIGHTS[:, others], axis=0)
        assert row["before"][0]["class"] == top
        assert 1 <= row["norm"] / ((scores[top] - scores[others]) / slopes).min() < slack


@pytest.mark.parametrize("shape", [["n", 3, 8, 8], [1, 3, 8, 8], [4, 8, 8, 3]])
def test_an_onnx_model_of_any_layout_is_searched(shape, pictures):
    save_onnx(shape)
    assert_near_the_minima(rows("--model", "model.onnx", *MEAN, *STD), 1.05)


@pytest.mark.parametrize(("name", "slack"), [("logits", 1.05), ("api", 1.5)])
def test_a_function_is_searched_and_resumes_only_as_it_was(name, slack, pictures):
    flags = "--function", f"mine.py:{name}", "--folder-labels", "--out", "out"
    assert_near_the_minima(found := rows(*flags), slack)
    assert rows(*flags) == found
    np.save("weights.npy", -WEIGHTS)
    run(*flags).assert_refused("another model")


def test_a_client_may_print_and_return_lists(pictures):
    assert_near_the_minima(rows("--function", "mine.py:client"), 1.5)


def test_probabilities_that_add_up_to_little_are_not_taken_for_logits(pictures):
    flags = "--function", "mine.py:top_only"
    assert rows(*flags) == rows(*flags, "--scores", "probabilities")


def test_parquet_brings_its_labels(pictures):
    tops = [int(logits(picture).argmax()) for picture in pictures]
    data = datasets.Dataset.from_dict({"image": pictures, "label": [(tops[0] + 1) % 4, *tops[1:]]})
    data = data.cast_column("label", datasets.ClassLabel(names=["d", "c", "b", "a"]))
    data.to_parquet("data.parquet")
    found = rows("--function", "mine.py:logits", images="data.parquet")
    assert [row["status"] for row in found] == ["already", "budget", "budget"]
    images, labels = read_images(data)
    assert labels[1:] == ["dcba"[top] for top in tops[1:]]
    assert np.array_equal((255 * images).round().permute(0, 2, 3, 1), pictures)


def test_images_of_several_sizes_need_a_size(pictures):
    mixed = [pictures[0], pictures[1].resize((16, 8))]
    assert read_images(mixed, size=4)[0].shape == (2, 3, 4, 4)
    with pytest.raises(InputError, match=r"images\[1\].*Give `size`"):
        read_images(mixed)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "either --model or --function"),
        (("--model", "model.onnx"), "--mean and --std"),
        (("--model", "model.onnx", "--mean", 0, 0, *STD), "3 channels"),
        (("--model", "model.onnx", *MEAN, *STD, "--image-size", 9), "--image-size"),
        (("--model", "model.onnx", *MEAN, *STD, "--dtype", "float64"), "float32"),
        (("--model", "model.onnx", "--mean", 127.5, *STD), "Divide both by 255"),
        (("--model", "model.onnx", "--mean", 0, "--std", 255), "Divide both by 255"),
        (("--function", "mine.py:by_name"), "lists of numbers"),
        (("--function", "mine.py:binary"), "1 - p and p"),
        (("--function", "mine.py:logits", "--targets", "cat"), "classes have no names"),
        (("--model", "missing.onnx", *MEAN, *STD), "no ONNX model"),
        (("--function", "mine.py:logits", *STD), "for ONNX"),
        (("--function", "mine.py:broken"), "ConnectionError: no answer"),
        (("--function", "mine.py:logits", "--scores", "probabilities"), "outside [0, 1]"),
        (("--model", "resnet18", "--scores", "logits"), "Leave it out"),
    ],
)
def test_bad_flags_get_one_line(flags, words, pictures):
    save_onnx(["n", 3, 8, 8])
    run(*flags).assert_refused(words)


def test_an_onnx_model_of_bytes_is_refused(pictures):
    save_onnx(["n", 3, 8, 8], TensorProto.UINT8)
    run("--model", "model.onnx", *MEAN, *STD).assert_refused("uint8", "--function")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("eight_bit", [False, True])
def test_a_success_that_needs_a_large_batch_is_mended(linear, preset, eight_bit, seed):
    model = linear()
    image, top = (model.image * 255).round() / 255, model.ranking()[0]

    def by_batch(images):  # As another kernel rounds otherwise, but far more.
        return model(images) - 0.002 * (len(images) > 1) * (torch.arange(6) == top)

    options = {"budget": 800, "preset": preset, "reduction": 1, "eight_bit": eight_bit}
    for result in attack_batch(by_batch, [image, image], seed=seed, **options):
        assert by_batch(result.adversarial[None]).argmax() == result.after[0] != top
        assert result.norm == pytest.approx(float((result.adversarial - image).norm()))
        assert result.queries <= 800


def test_a_lucky_query_is_no_success(linear, watched, preset):
    model = linear()

    def once_wrong(images):
        scores = model(model.image.expand_as(images))
        return -scores if 30 < counter.count <= 200 else scores

    result = attack(counter := watched(once_wrong), model.image, budget=500, preset=preset)
    assert (result.status, result.success, result.adversarial) == ("unconfirmed", False, None)
