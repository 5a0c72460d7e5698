"""A run that takes the place of another."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from safetensors.torch import load_file
from transformers import Trainer

from offprints.mixcpt import adapt
from offprints.mixcpt._method import pipeline
from offprints.mixcpt._method.stage_store import StageStore
from offprints.shared.trainer.policy import PolicySource
from testkit.files import failing_writes, snapshot
from testkit.training import assert_same

pytestmark = pytest.mark.usefixtures("command")


def run(out="out", domain="docs", **more):
    options = {"max_steps": 1, "max_length": 48, "learning_rate": 0.01}
    given = {"out": out, "every_stage": options, "eval_tokens": 8, **more}
    return adapt("model", domain, "instructions.jsonl", **given)


def names(out):
    return {path.relative_to(out) for path in Path(out).rglob("*")}


@pytest.mark.parametrize(
    "changed",
    [{"limit": 5}, {"model_options": {"use_peft": True}}, {"keep_instructions": 3}],
    ids=["data", "model", "selection"],
)
def test_the_old_run_stays_whole_until_the_new_one_is(changed, monkeypatch):
    old, expected = run(), run("fresh", **changed)
    before = snapshot("out")
    with failing_writes("manifest.json"), pytest.raises(OSError, match="No space"):
        run(**changed, overwrite=True)
    assert before.items() <= snapshot("out").items()

    monkeypatch.setattr(Trainer, "train", lambda *_, **__: pytest.fail("It trained again."))
    assert run() == old
    Path("out/forgetting.png").touch()
    new = run(**changed, overwrite=True)
    assert new == run(**changed) and Path(new.model) == Path("out/sft")
    assert new.selections == expected.selections
    weights = (
        next(Path(manifest.model).glob("*model.safetensors")) for manifest in (new, expected)
    )
    assert_same(*map(load_file, weights), atol=0)
    assert {n for n in names("out") if "cache" not in n.parts} == {
        n for n in names("fresh") if "cache" not in n.parts
    }
    texts = (text for path, text in snapshot("out").items() if path.suffix in (".json", ".md"))
    assert not any(b".replacement" in text for text in texts)


def test_unreadable_new_data_changes_nothing():
    run()
    before = names("out"), snapshot("out")
    with pytest.raises(ValueError, match="'text'"):
        run(domain="pairs.jsonl", overwrite=True)
    assert (names("out"), snapshot("out")) == before


@pytest.mark.parametrize("moves", range(8))
def test_a_run_killed_while_it_moves_in_loses_no_stage(moves, monkeypatch):
    stages, worked = ("mixture", "cpt", "sft"), []

    def go(version):
        def work(folder):
            worked.append(version)
            return (folder / "weights").write_text(version)

        dependencies = {stage: {"data": version} for stage in stages}
        store = StageStore(
            Path("out"), dependencies, {stage: {} for stage in stages}, overwrite=True
        )
        for stage in stages:
            store.run(stage, work)
        store.finish(version)

    def dying(source, target):
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(rename(source, target))

    go("old")
    rename, done = Path.rename, []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        go("new")
    assert Path("out/manifest.json").exists() == (moves == 0)
    go("new")
    assert worked.count("new") == 3
    assert [Path("out", stage, "weights").read_text() for stage in stages] == ["new"] * 3
    assert {path.name for path in Path("out").iterdir()} == {*stages, "manifest.json"}


def test_a_finished_run_notices_new_data_on_the_hub_and_an_unfinished_one_resumes(monkeypatch):
    hub = SimpleNamespace(sha="first", rows=[{"text": "the first version"}])
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda _: hub)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: hub.rows)
    with failing_writes("manifest.json"), pytest.raises(OSError, match="No space"):
        run(domain="owner/name")
    hub.sha, hub.rows = "second", hub.rows * 2
    assert run(domain="owner/name").sources["domain"]["rows"] == 1
    with pytest.raises(ValueError, match="the version of the data on the Hub changed"):
        run(domain="owner/name")
    assert run(domain="owner/name", overwrite=True).sources["domain"]["rows"] == 2


def test_a_finished_run_that_may_have_dropped_tools_is_not_reported_as_this_ones(monkeypatch):
    current = pipeline._mixture_dependencies
    with monkeypatch.context() as patch:
        patch.setattr(
            pipeline,
            "_mixture_dependencies",
            lambda *given: {k: v for k, v in current(*given).items() if "tools" not in k},
        )
        run()
    with pytest.raises(ValueError, match="tools and reasoning was not recorded"):
        run()


def test_a_model_is_known_by_its_commit_on_the_hub_and_by_its_code(monkeypatch):
    Path("model/modeling.py").write_text("")
    run()
    Path("model/modeling.py").write_text("scale = 2")
    with pytest.raises(ValueError, match="the model's version changed"):
        run()
    monkeypatch.setattr(PolicySource, "names", ["owner/name"])
    monkeypatch.setattr(PolicySource, "source_key", lambda *_: "first")
    run("hub")
    monkeypatch.setattr(PolicySource, "source_key", lambda *_: "second")
    with pytest.raises(ValueError, match="the model's version changed"):
        run("hub")


@pytest.mark.parametrize("model_options", [{}, {"use_peft": True}], ids=["full", "lora"])
def test_no_absolute_path_is_stored(model_options):
    assert run(model_options=model_options).start == "model"
    here = str(Path.cwd().resolve()).encode()
    assert [path for path, content in snapshot("out").items() if here in content] == []


def test_the_mixture_of_other_documents_is_replaced_only_on_request(command):
    assert command("mix", domain="docs").code == command("mix", domain="docs").code == 0
    Path("docs/0.md").write_text("changed")
    command("mix", domain="docs").assert_refused("another run", "--overwrite")
    assert command("mix", "--overwrite", domain="docs").code == 0
