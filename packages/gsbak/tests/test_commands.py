import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image

from offprints.gsbak._adapters.load import load_classifier
from offprints.gsbak._cli import commands
from offprints.gsbak._cli.app import main
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.files import failing_writes, snapshot


def data(outcome):
    assert outcome.code == 0, outcome
    return json.loads(outcome.out)["data"]


@pytest.mark.parametrize("puts_blue_first", [False, True])
def test_saved_pictures_fool_the_model_through_its_own_processor(puts_blue_first, audit):
    if puts_blue_first:
        sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
        transformers.MobileViTImageProcessor(**sizes).save_pretrained("model")
    summary = data(audit("--eight-bit", "--reduction", 1, "--out", "out", "--json", budget=600))
    model = transformers.AutoModelForImageClassification.from_pretrained("model")
    processor = transformers.AutoImageProcessor.from_pretrained("model")
    for row in summary["images"]:
        pictures = [Image.open(f"photos/{row['name']}")]
        pictures.append(Image.open(f"out/adversarial/{row['name']}.png"))
        before, after = model(**processor(pictures, return_tensors="pt")).logits.argmax(1).tolist()
        assert row["before"][0]["class"] == before != after == row["after"][0]["class"]
    norms = sorted(row["norm"] for row in summary["images"])
    assert summary["medians"][-1] == {"queries": 600, "norm": norms[1]}
    for cell in summary["success"][3::4]:
        assert cell["hits"] == sum(norm <= cell["radius"] for norm in norms)
    assert json.loads(Path("out/audit.json").read_text())["data"] == summary
    assert Path("out/report.html").read_text("utf-8").count("<img") == 10


def test_the_model_is_queried_in_the_dtype_that_was_asked_for(audit):
    seen = set()

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Conv2d):
            seen.update((inputs[0].dtype, layer.weight.dtype))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        summary = data(audit("--dtype", "float64", "--device", "cpu", "--json"))
    assert seen == {torch.float64} and any(row["success"] for row in summary["images"])


def test_rounded_scores_do_not_change_the_label_or_pass_the_gate(audit):
    labels = [row["before"][0]["class"] for row in data(audit("--json", budget=1))["images"]]
    outcome = audit("--decimals", 0, "--radius", 5, "--json")
    assert outcome.code in (1, 3)
    for label, row in zip(labels, json.loads(outcome.out)["data"]["images"], strict=True):
        assert not row["success"] or row["after"][0]["class"] != label


def test_a_model_that_is_mostly_wrong_does_not_pass(audit):
    rows = data(audit("--json", budget=1))["images"]
    lines = [f"{r['name']},{(r['before'][0]['class'] + min(n, 1)) % 4}" for n, r in enumerate(rows)]
    Path("labels.csv").write_text("\n".join(["file,label", *lines]))
    assert audit("--labels", "labels.csv", "--radius", 1e-6).code == 3


def test_overwrite_removes_only_what_is_stale_and_ours(audit):
    Path("out/adversarial").mkdir(parents=True)
    Path("out/adversarial/mine.png").touch()
    Path("out/run.json").write_text('{"lr": 1}')
    flags = ("--out", "out", "--overwrite", "--eight-bit", "--json")
    audit(*flags).assert_refused("run.json")
    Path("out/run.json").unlink()
    data(audit(*flags))
    (kept := Path(f"out/searches/{'0' * 32}.safetensors")).touch()
    assert data(audit(*flags)) and kept.exists()
    assert data(audit(*flags, "--seed", 1, budget=1)) and not kept.exists()
    assert [path.name for path in Path("out/adversarial").rglob("*.png")] == ["mine.png"]


@pytest.mark.parametrize(("flags", "budget"), [(("--seed", 1), 200), ((), 150)])
def test_an_old_audit_stays_whole_until_the_new_one_is_saved(flags, budget, audit, monkeypatch):
    Path("photos/a.png").rename("photos/[a].png")
    data(audit("--out", "out", "--eight-bit", "--json"))
    before, flags = snapshot("out"), (*flags, "--eight-bit", "--overwrite", "--json")
    assert Path("out/adversarial/[a].png.png") in before
    Path("photos/[a].png").unlink()
    expected = data(audit(*flags, "--out", "fresh", budget=budget))
    audit(*flags, "--out", "out", "--max-hours", 1e-9, budget=budget).assert_refused("hours")
    assert snapshot("out") == before
    with failing_writes("audit.json"):
        audit(*flags, "--out", "out", budget=budget).assert_refused("No space")
    assert before.items() <= snapshot("out").items()

    scores, seen = commands.Audit._scores, []
    monkeypatch.setattr(commands.Audit, "_scores", lambda *a: seen.extend(a[1]) or scores(*a))
    outcome = audit(*flags, "--out", "out", budget=budget)
    assert data(outcome) == expected and str(Path("out/report.html")) in outcome.err
    assert len(seen) <= 9  # Only the checks of the model: it did not search again.
    first, second = ({p.relative_to(out) for p in snapshot(out)} for out in ("out", "fresh"))
    assert first == second


def test_other_settings_of_the_same_weights_are_another_model(audit, save_model):
    first = data(audit("--out", "out", "--json"))
    save_model("model", hidden_act="tanh")
    audit("--out", "out").assert_refused("another model", "--overwrite")
    assert data(audit("--out", "out", "--overwrite", "--json")) == data(audit("--json")) != first


def test_images_may_be_added_but_none_is_dropped_unasked(audit):
    Path("photos/a.png").rename("a.png")
    data(audit("--out", "out", "--json", budget=20))
    Path("a.png").rename("photos/a.png")
    assert data(audit("--out", "out", "--json", budget=20))["counted"] == 3
    Path("photos/b.jpg").unlink()
    audit("--out", "out", budget=20).assert_refused("b.jpg", "--overwrite")


def test_a_stopped_replacement_can_be_made_with_a_lower_budget(audit):
    data(audit("--out", "out", "--json", budget=10))
    flags = ("--out", "out", "--seed", 1, "--overwrite", "--json")
    with failing_writes("audit.json"):
        assert audit(*flags, budget=100).code == 2
    assert data(audit(*flags, budget=50)) == data(audit("--seed", 1, "--json", budget=50))


def test_targets_go_by_name_or_number_and_names_stay_text(audit):
    flags = ["--k", 2, "--targets", "Feline", 1, "--reduction", 1, "--out", "out", "--json"]
    for row in data(audit(*flags, budget=600))["images"]:
        assert {top["class"] for top in row["after"]} == {0, 1}
    page = Path("out/report.html").read_text("utf-8")
    assert "&lt;b&gt;dog" in page and "<b>" not in page


def test_the_gate_passes_fails_or_is_undecided(audit):
    least, middle, _ = sorted(row["norm"] for row in data(audit("--json", budget=800))["images"])
    between = (least + middle) / 2
    assert audit("--radius", least / 2).code == 0
    assert audit("--radius", between, budget=800).code == 1
    assert audit("--radius", between, "--max-share", 0.34, budget=800).code == 0
    starved = audit("--radius", least / 2, "--out", "out", budget=2)
    assert starved.code == 3
    assert "found for 0 of 3" in starved.out and "raise --budget" in starved.out


def test_an_interrupted_audit_resumes_to_the_same_result(audit, save_model, monkeypatch):
    expected, scores, seen = data(audit("--json", "--batch-size", 1)), commands.Audit._scores, []

    def interrupted(self, images):
        seen.append(len(images))
        if len(seen) == 400:
            raise KeyboardInterrupt
        return scores(self, images)

    monkeypatch.setattr(commands.Audit, "_scores", interrupted)
    flags = ["--json", "--batch-size", 1, "--out", "out"]
    assert audit(*flags).code == 130
    assert data(audit(*flags)) == expected
    assert len(seen) < 750
    assert {row["queries"] for row in data(audit(*flags, budget=260))["images"]} == {260}
    audit(*flags).assert_refused("260", "--overwrite")
    audit(*flags, "--k", 2, budget=300).assert_refused("other options")
    save_model("model", seed=1)
    audit(*flags, budget=300).assert_refused("another model")
    assert data(audit(*flags, "--overwrite", budget=30))["budget"] == 30


def test_a_multi_label_model_takes_a_table_and_rounded_scores(audit, save_model):
    save_model("multi", problem_type="multi_label_classification")
    audit(model="multi").assert_refused("--labels")
    tops = [row["before"][0]["class"] for row in data(audit("--json", budget=1))["images"]]
    truth = {"a.png": [tops[0], (tops[0] + 1) % 4], "b.jpg": [(tops[1] + 1) % 4]}
    truth["more\\c.png"] = [tops[2]]
    rows = [f"{file};{label}" for file, labels in truth.items() for label in labels]
    Path("labels.csv").write_text("\r\n".join(["File;Label", *rows]), "utf-16")
    flags = ["--labels", "labels.csv", "--decimals", 3, "--json"]
    summary = data(audit(*flags, model="multi", budget=400))
    assert [row["status"] for row in summary["images"]] == ["budget", "already", "budget"]
    assert summary["counted"] == 2
    assert summary["images"][0]["after"][0]["class"] not in truth["a.png"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--k", 4], ["--k is 4", "3 other"]),
        (["--targets", "owl", "eel"], ["--k 2"]),
        (["--targets", "owl", 2, "--k", 2], ["twice"]),
        (["--targets", "bat"], ["'bat'", "0 to 3"]),
        (["--max-share", 0.1], ["--radius"]),
        (["--radius", "inf"], ["--radius"]),
        (["--radius", 0.003, "--eight-bit"], ["could not fail"]),
        (["--image-size", 24], ["--image-size"]),
        (["--device", "abacus"], ["device", "abacus"]),
        (["--dtype", "bfloat16"], ["--dtype", "float32"]),
        (["--max-hours", 1e-9], ["600 queries", "--max-hours"]),
        (["--labels", "short.csv"], ["b.jpg has no label"]),
        (["--labels", "wrong.csv"], ["line 2", "z.png"]),
    ],
)
def test_bad_flags_get_one_line_and_write_nothing(audit, flags, words):
    Path("short.csv").write_text("file,label\na.png,owl\n")
    Path("wrong.csv").write_text("file,label\nz.png,owl\n")
    audit(*flags, "--out", "out").assert_refused(*words)
    assert not Path("out").exists()


def test_bad_paths_get_one_line(audit, save_model):
    audit(images="nowhere").assert_refused("no such folder")
    audit(model="photos").assert_refused("Cannot load")
    audit("--out", "photos/out").assert_refused("inside the input's folder")
    transformers.AutoModel.from_pretrained("model").save_pretrained("model")
    audit().assert_refused("no weights for classifier")
    save_model("model")
    Path("photos/broken.png").write_text("text")
    audit().assert_refused("broken.png")


def test_a_timm_folder_gives_the_logits_of_timms_own_pipeline(audit):
    from timm.models._hub import save_for_hf

    network = timm.create_model("test_resnet").eval()
    save_for_hf(network, "timm-model", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    classifier, picture = load_classifier("timm-model", None, "cpu"), Image.open("photos/a.png")
    ours = classifier(classifier.pixels(picture)[None] / 255)
    torch.testing.assert_close(ours, network(transform(picture)[None]))


def test_the_demo_runs_on_a_real_network(tmp_path):
    summary = data(invoke(main, "demo", "--budget", 150, "--out", tmp_path, "--json"))
    fast, _, noise = summary["arms"]
    assert fast["before"] != fast["after"] and fast["norm"] < noise["norm"] / 3
    assert (
        f"{noise['norm'] / min(arm['norm'] or 1e9 for arm in summary['arms']):.3g} times"
        in (summary["conclusion"])
    )
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("page", ["README.md", "MANUAL.md"])
def test_the_examples_print_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = readme_examples(Path(__file__).parents[1] / page)
    assert examples
    for code, shown in examples:
        assert_prints(code, shown)


def test_help_does_not_import_torch():
    code = "import sys, offprints.gsbak._cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
