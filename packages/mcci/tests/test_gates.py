"""`suspects` and `self-test` pass only where they could have failed."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from offprints.mcci import find_suspects
from offprints.mcci._cli.app import app, main
from testkit.commands import invoke
from testkit.gates import gate_contract


def write(images, labels):
    Path("images").mkdir()
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        Path(f"images/{label}").mkdir(exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"images/{label}/{number}.png")


def folder(case, request, *, sound, tiny):
    images, labels = request.getfixturevalue("scenes")(tiny if case == "tiny" else sound, seed=1)
    count = 0 if case == "empty" else len(images)
    write((torch.full_like(images, 128) if case == "constant" else images)[:count], labels[:count])
    if case == "unreadable":
        Path("images/0/0.png").write_text("damaged")
    return "images"


def suspects(case, request):
    return [folder(case, request, sound=60, tiny=18)]


def self_test(case, request):
    images = folder(case, request, sound=900, tiny=120)
    return images, "--trigger", "badnets", "--rate", 0.2, "--epochs", 8, "--batch-size", 32


test_contract = gate_contract(app, main, {"suspects": suspects, "self-test": self_test})


@pytest.mark.parametrize("flaw", ["small", "copies"])
def test_one_class_that_cannot_raise_the_alarm_is_undecided(flaw, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = scenes(90)
    if flaw == "small":
        keep = (labels != 2) | (torch.arange(90) < 18)
        images, labels = images[keep], labels[keep]
    else:
        images[labels == 2] = images[2].clone()
    found = find_suspects(images, labels)
    assert (found.verdict, found.unchecked) == ("undecided", (2,))
    with pytest.raises(TypeError, match="verdict"):
        bool(found)
    write(images, labels)
    outcome = invoke(main, "suspects", "images")
    assert outcome.code == 3 and "1 of 3 classes, such as '2'" in outcome.out
