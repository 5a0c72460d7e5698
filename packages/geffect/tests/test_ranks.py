"""Two ranks with one row each must do what one process does with two. As a script, it is a rank."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from offprints.geffect._cli.app import app
from offprints.shared.cli import report
from testkit.ranks import run_two_ranks
from testkit.tiny import tiny_model

RUNS = {
    "npo": "--objective npo --regularizer kl --accumulate 2",
    "rmu": "--objective rmu --regularizer rr",
    "po": "--objective po --regularizer gd --freeze-embeddings",
    "budget": "--objective ga --regularizer none --budget 0.4 --every 9",
}


def unlearn(folder, name, ranks):
    files = [f"--{side}={folder / side}.json" for side in ("forget", "retain")]
    flags = f"--batch-size {2 // ranks} --max-steps 4 --warmup 0 --optimizer sgd {RUNS[name]}"
    out = f"--out={folder / name}-{ranks}"
    app(["unlearn", str(folder / "start"), *files, out, "--learning-rate=0.03", *flags.split()])


def test_two_ranks_match_one_process(tmp_path, tokenizer, forget, retain, monkeypatch):
    for part in (tiny_model("gpt2"), tokenizer):
        part.save_pretrained(tmp_path / "start")
    for name, rows in (("forget", forget), ("retain", retain)):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(report, "draw_figures", lambda *_, **__: None)
    run_two_ranks(__file__, tmp_path)

    start = load_file(tmp_path / "start/model.safetensors")
    for name in RUNS:
        unlearn(tmp_path, name, ranks=1)
        folders = [tmp_path / f"{name}-{ranks}" for ranks in (2, 1)]
        found, expected = (load_file(out / "model/model.safetensors") for out in folders)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
        assert max((found[key] - start[key]).abs().max() for key in found) > 1e-3
        two, one = (json.loads((out / "unlearn.json").read_text())["data"] for out in folders)
        assert two["final"] == pytest.approx(one["final"], rel=1e-4)
        assert (two["steps"], two["stopped"]) == (one["steps"], name == "budget")


if __name__ == "__main__":
    report.draw_figures = lambda *_, **__: None
    for run in RUNS:
        unlearn(Path(sys.argv[1]), run, ranks=2)
    torch.distributed.destroy_process_group()
