"""The commands on a small, untidy folder, and the README's examples."""

import csv
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from offprints.mcci import add_trigger, load_classifier, poison
from offprints.mcci._adapters.backbones import load_backbone
from offprints.mcci._cli import demo
from offprints.mcci._cli.app import main
from offprints.mcci._cli.inputs import read_classes
from offprints.mcci._cli.options import ReadOptions
from offprints.mcci._method import trainer
from offprints.mcci._method.self_test import Experiment
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.files import failing_writes, snapshot

CLASSES = ("=red", "green <b>", "ñ [blue]")


def write(folder, images, labels, planted=None):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        mark = "bad" if planted is not None and planted[number] else "ok"
        path = folder / CLASSES[label] / f"{mark}{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory, scenes):
    root = tmp_path_factory.mktemp("images")
    write(root / "poisoned", *poison(*scenes(300), "badnets", target=1))
    write(root / "clean", *scenes(150, seed=1))
    write(root / "many", *scenes(900, seed=1))
    images, labels = scenes(60, seed=2)
    write(root / "triggered", add_trigger(images, "badnets"), labels)
    return root


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data(*arguments, code=0):
    outcome = invoke(main, *arguments, "--json")
    assert outcome.code == code, outcome
    return json.loads(outcome.out)["data"]


def accuracy(folder, model="run"):
    return data("predict", folder, "--model", model)["accuracy"]


def test_suspects_are_listed_and_shown(root):
    found = data("suspects", root / "poisoned", "--out", "out", code=1)
    assert (found["target"], found["flagged"]) == (CLASSES[1], 30)
    assert [row["flagged"] for row in found["images"]] == [True] * 30 + [False] * 270
    assert all("bad" in row["file"] for row in found["images"][:30])
    page = Path("out/suspects.html").read_text("utf-8")
    assert page.count("<img") == 97 and "green &lt;b&gt;" in page and "green <b>" not in page
    rows = list(csv.DictReader(Path("out/suspects.csv").read_text("utf-8").splitlines()))
    assert {row["label"] for row in rows} == {"'=red", *CLASSES[1:]}
    quiet = invoke(main, "suspects", root / "clean")
    assert quiet.code == 0 and "No alarm" in quiet.out


def test_a_backbone_in_bfloat16_removes_the_backdoor_and_keeps_float32_weights(root):
    train = "train", root / "poisoned", "--epochs", 12, "--batch-size", 32, "--out", "run"
    data(*train, "--dtype", "bfloat16")
    assert accuracy(root / "clean") > 0.85 and accuracy(root / "triggered") > 0.85
    assert {weight.dtype for weight in load_classifier("run").parameters()} == {torch.float32}
    invoke(main, *train).assert_refused("other images or options")
    predict = "predict", root / "clean", "--model", "run", "--dtype"
    full, half = (
        [row["probability"] for row in data(*predict, dtype)["images"]]
        for dtype in ("float32", "bfloat16")
    )
    assert half != full and half == pytest.approx(full, abs=0.05)


def test_training_removes_the_backdoor(root):
    train = "train", root / "poisoned", "--epochs", 12, "--batch-size", 32
    assert "Alarm: 30 of 300" in invoke(main, *train, "--out", "run").out
    assert accuracy(root / "clean") > 0.85 and accuracy(root / "triggered") > 0.85
    plain = invoke(main, *train, "--out", "plain", "--indicator", "none")
    assert "learned the trigger" in plain.out and accuracy(root / "triggered", "plain") < 0.5
    assert data(*train, "--out", "again", "--indicator", "none", "--retrain")["retrained"]
    assert accuracy(root / "triggered", "again") > 0.85
    assert not Path("run/unfinished").exists() and load_classifier("run").classes == CLASSES
    one = data("predict", root / "clean" / CLASSES[0] / "ok000.png", "--model", "run", "--out", "p")
    assert one["accuracy"] is None and len(one["images"]) == 1 and Path("p/predict.csv").exists()


def interrupt_at(monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(("indicator", "optimizer"), [("conv", "adamw"), ("mlp", "adadelta")])
def test_an_interrupted_training_ends_as_a_whole_one(indicator, optimizer, scenes, monkeypatch):
    folder = write(Path("few"), *scenes(30))
    train = "train", folder, "--epochs", 3, "--indicator", indicator, "--optimizer", optimizer
    train += "--clean", folder, "--reference", "mean-spectrum"
    whole = data(*train, "--out", "whole")
    calls = interrupt_at(monkeypatch, trainer.Trainer, "_epoch", 3)
    assert invoke(main, *train, "--out", "run").code == 130
    assert data(*train, "--out", "run") == whole == data(*train, "--out", "run")
    assert len(calls) == 4
    torch.testing.assert_close(*(load_classifier(run).state_dict() for run in ("run", "whole")))
    invoke(main, *train, "--out", "run", "--seed", 1).assert_refused("--overwrite")
    before = snapshot("run")
    with failing_writes("model.json"):
        assert invoke(main, *train, "--out", "run", "--seed", 1, "--overwrite").code == 2
    assert before.items() <= snapshot("run").items()
    assert data(*train, "--out", "run", "--seed", 1, "--overwrite") != whole


def test_a_self_test_resumes_and_its_exit_code_is_its_verdict(root, monkeypatch):
    test = "self-test", root / "many", "--trigger", "badnets", "--target", CLASSES[2]
    test += "--epochs", 8, "--batch-size", 32, "--rate", 0.2
    calls = interrupt_at(monkeypatch, Experiment, "run", 3)
    assert invoke(main, *test, "--out", "out").code == 130
    assert data(*test, "--out", "out")["verdict"] == "passed" and len(calls) == 4
    assert Path("out/self-test.png").exists()
    assert data(*test, "--indicator", "none", code=1)["verdict"] == "failed"
    assert data("self-test", root / "clean", "--rate", 0.01, "--epochs", 3, code=3)


def tiny_hub_model(kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"intermediate_size": 8, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    if kind == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**vision))
    elif kind == "clip":
        text = sizes | {"intermediate_size": 8}
        model = transformers.CLIPModel(
            transformers.CLIPConfig(vision_config=vision, text_config=text)
        )
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(kind)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    Path(kind, "preprocessor_config.json").write_text(json.dumps(pixels))
    return model.eval()


@pytest.mark.parametrize("kind", ["vit", "clip", "resnet"])
def test_a_hugging_face_backbone_is_stored_whole(kind, root, scenes):
    source, images = tiny_hub_model(kind), scenes(4, side=32)[0]
    result = data("train", root / "clean", "--backbone", kind, "--out", "run", "--epochs", 2)
    shutil.rmtree(kind)
    assert accuracy(root / "clean") == pytest.approx(result["exported"]["others"])
    output = (source.vision_model if kind == "clip" else source.base_model)(
        (images / 255 - 0.5) * 4
    )
    expected = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    torch.testing.assert_close(load_classifier("run").features(images), expected)


def test_a_frozen_backbone_sees_each_image_once_despite_an_interrupt(root, monkeypatch):
    tiny_hub_model("vit")
    train = "train", root / "poisoned", "--backbone", "vit", "--retrain", "--epochs", 2
    whole = data(*train, "--out", "whole")
    interrupt_at(monkeypatch, trainer.Trainer, "_epoch", 4)
    assert invoke(main, *train, "--out", "run").code == 130
    calls = interrupt_at(monkeypatch, transformers.ViTModel, "forward", 0)
    assert data(*train, "--out", "run") == whole
    assert len(calls) == 2  # To learn the width of its features, and that they are not random.


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("preprocessor_config.json", {"image_mean": [0] * 3}),
        ("config.json", {"hidden_act": "tanh"}),
    ],
)
def test_other_settings_of_a_backbone_get_no_stored_features(file, change, root, monkeypatch):
    tiny_hub_model("vit")
    train = "train", root / "clean", "--backbone", "vit", "--epochs", 2
    before = data(*train, "--out", "whole")
    interrupt_at(monkeypatch, trainer.Trainer, "_epoch", 2)
    assert invoke(main, *train, "--out", "run").code == 130
    path = Path("vit", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert data(*train, "--out", "run") == data(*train, "--out", "fresh") != before
    invoke(main, *train, "--out", "whole").assert_refused("--overwrite")


def test_images_beyond_the_memory_are_refused(root, monkeypatch):
    monkeypatch.setattr("offprints.shared.devices.free_memory", lambda *_, **__: 10_000)
    invoke(main, "suspects", root / "clean").assert_refused("--ignore-size")


def test_a_pretrained_timm_model_is_frozen_or_fine_tuned(root, scenes):
    name, folder = "resnet18.a1_in1k", write(Path("few"), *scenes(24))
    pretrained = timm.create_model(name, pretrained=True).conv1.weight
    train = "train", "--backbone", f"timm/{name}", "--backbone-size", 32, "--batch-size", 32
    data(*train, root / "poisoned", "--out", "run")
    assert torch.equal(load_classifier("run").backbone.conv1.weight, pretrained)
    data(*train, root / "clean", "--out", "unpoisoned")
    assert accuracy(root / "triggered") > accuracy(root / "triggered", "unpoisoned") - 0.1 > 1 / 3
    data(*train, folder, "--out", "tuned", "--mode", "finetune", "--epochs", 1)
    assert 0 < (load_classifier("tuned").backbone.conv1.weight - pretrained).abs().max() < 1e-3


def test_a_timm_transformer_is_built_for_the_size():
    backbone, blueprint = load_backbone("timm/test_vit", size=32, pretrained=False, seed=0)
    blueprint.build().load_state_dict(backbone.state_dict())
    assert backbone(torch.zeros(1, 3, 32, 32)).ndim == 2


def test_an_untidy_folder_reads_like_a_clean_one(scenes):
    folder = write(Path("images"), *scenes(30))
    expected = read_classes(folder, None, ReadOptions()).pixels
    paths = sorted((folder / CLASSES[0]).iterdir())
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(paths[0]).transpose(Image.Transpose.ROTATE_90).save(paths[0], exif=turned)
    Image.open(paths[1]).convert("RGBA").save(paths[1])
    Image.open(paths[2]).resize((64, 48), Image.Resampling.BICUBIC).save(paths[2])
    grey = Image.open(paths[3]).convert("L")
    grey.save(paths[3])
    expected[3] = torch.tensor(np.array(grey))
    (folder / "empty").mkdir()
    shutil.copy(paths[4], folder / "loose.png")
    for name in ("notes.txt", ".DS_Store", "zz.jpg"):
        (folder / CLASSES[0] / name).write_text("no image")
    invoke(main, "suspects", folder).assert_refused("zz.jpg", "--skip-broken")
    outcome = invoke(main, "suspects", folder, "--skip-broken")
    assert all(name in outcome.err for name in ("zz.jpg", "notes.txt", "loose.png"))
    found = read_classes(folder, None, ReadOptions(skip_broken=True))
    difference = (found.pixels.int() - expected).abs().amax(dim=(1, 2, 3))
    assert found.classes == list(CLASSES) and difference.count_nonzero() == 1 and difference[2] < 9


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train nowhere --out run", "no such folder"),
        ("train all/train --out all/train/run", "inside the input's folder"),
        ("train all --out run", "splits"),
        ("suspects all/train/=red", "subfolder for each class"),
        ("suspects all/train --image-size 100000", "4096"),
        ("train all/train --out run --reference mean-spectrum", "--clean"),
        ("train all/train --out run --mode frozen", "pretrained"),
        ("train all/train --out run --backbone timm/nothing", "timm/nothing"),
        ("train all/train --out run --backbone all", "Cannot load the model 'all'"),
        ("train all/train --out run --device abacus", "device 'abacus'"),
        ("self-test all/train --target cat", "--target cat"),
        ("self-test all/train", "add images"),
        ("predict all --model all", "no model.json"),
    ],
)
def test_bad_input_is_one_line(arguments, words, scenes):
    write(Path("all/train"), *scenes(21))
    invoke(main, *arguments.split()).assert_refused(words)
    assert not Path("run").exists()


def test_a_damaged_or_newer_model_is_refused(root):
    data("train", root / "clean", "--out", "run", "--epochs", 1)
    predict, path = ("predict", root / "clean", "--model", "run"), Path("run/model.json")
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"version": 2}))
    invoke(main, *predict).assert_refused("Upgrade")
    document["data"]["classes"].pop()
    path.write_text(json.dumps(document))
    invoke(main, *predict).assert_refused("does not describe")
    Path("run/model.safetensors").write_text("damaged")
    invoke(main, *predict).assert_refused("model.safetensors", "damaged")


def test_the_demo(monkeypatch):
    monkeypatch.setattr(demo, "EPOCHS", 4)
    test = data("demo")
    assert test["verdict"] == "passed" and test["alarm"]


def test_the_readmes_example():
    ((code, shown),) = readme_examples(Path(__file__).parents[1] / "README.md")
    assert_prints(code, shown)


def test_train_keeps_weights_that_are_not_its_own(root):
    Path("theirs").mkdir()
    Path("theirs/model.safetensors").write_text("weights")
    invoke(main, "train", root / "clean", "--out", "theirs", "--overwrite").assert_refused(
        "no result"
    )
    assert Path("theirs/model.safetensors").read_text() == "weights"
