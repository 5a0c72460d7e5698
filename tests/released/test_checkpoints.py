"""A training run that the first release left after step 2 of 4 goes on to the same losses.

Never write the files in `interrupted/` again.
"""

import json
import os
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from testkit.commands import invoke

INTERRUPTED = Path(__file__).with_name("interrupted")
# What the first release logged when it was not interrupted.
LOSSES = {
    "chipo-trl": [0.6931472, 0.6873813, 0.7241265, 0.3243545],
    "bmc-trl": [0.6931472, 0.7926596, 0.6783550, 0.3355918],
}


@pytest.mark.parametrize("package", LOSSES)
def test_a_released_checkpoint_resumes(package, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(INTERRUPTED, tmp_path / "copy"))
    for path in Path(
        "model"
    ).iterdir():  # The run's key covers these times, which git does not keep.
        os.utime(path, ns=(10**18, 10**18))

    main = entry_points(group="console_scripts")[package].load()
    flags = "--model model --data pairs.jsonl --learning-rate 0.01 --max-steps 4 --batch-size 4"
    outcome = invoke(main, "train", *flags.split(), "--out", package, "--json")

    assert outcome.code == 0, outcome.err
    assert f"Resuming from {Path(package, 'checkpoint-2')}" in outcome.err
    history = json.loads(outcome.out)["data"]["history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert losses == pytest.approx(LOSSES[package], abs=1e-4)
