"""The three stages together."""

import json
import math
import os
import random
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import IterableDataset
from filelock import FileLock
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, Trainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, adapt, mix, select
from offprints.mixcpt._method import pipeline, selection
from offprints.mixcpt._method.frontier import BY_SOURCE, PLAIN, SWAP, at_equal_learning, conclude
from offprints.shared import devices, lm
from offprints.shared.trainer import resume
from testkit.tiny import tiny_model, tiny_tokenizer
from testkit.training import assert_same, build, trained

FIRST_OF_TWO = SimpleNamespace(num_processes=2, is_main_process=True)
SOURCES = {"domain": "docs", "instructions": "instructions.jsonl", "preferences": "pairs.jsonl"}
FLAGS = {"model": "model", **SOURCES, "max_length": 48, "batch_size": 4, "eval_tokens": 16}
SGD = {"optim": "sgd", "learning_rate": 0.2, "lr_scheduler_type": "constant", "max_grad_norm": 0}


class Killed(BaseException):
    """Nothing gets to tidy up after this."""


def saved(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def result(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["data"]


def test_the_stages_are_the_public_parts_and_trls_own_trainers_in_a_row(command, tmp_path):
    options = {**SGD, "max_length": 48, "per_device_train_batch_size": 4, "max_steps": 2}
    keep = {"keep_instructions": 6, "keep_preferences": 5}
    manifest = adapt(
        "model", **SOURCES, out="out", every_stage=options, eval_general="docs", **keep
    )

    def after(stage):
        return AutoModelForCausalLM.from_pretrained(f"out/{stage}")

    mixture, options["seed"] = mix(**SOURCES), 0
    wrapped = {"packing": True, "packing_strategy": "wrapped", **options}
    first = build(MixCPTTrainer, MixCPTConfig, tiny_model(), "a", data=mixture.dataset, **wrapped)
    assert_same(saved("out/cpt"), trained(first))
    tokens = {name: source["tokens"] for name, source in manifest.sources.items()}
    assert tokens == {name: s.characters + s.samples for name, s in mixture.shares.items()}

    rows = select(after("cpt"), tiny_tokenizer(), mixture.instructions, keep=6).rows
    second = build(SFTTrainer, SFTConfig, after("cpt"), "b", data=rows, **options)
    assert_same(saved("out/sft"), trained(second))

    pairs = select(after("cpt"), tiny_tokenizer(), "pairs.jsonl", keep=5)
    assert manifest.selections["preferences"]["picks"] == [vars(pick) for pick in pairs.picks]
    given = {"ref_model": after("sft")}
    third = build(DPOTrainer, DPOConfig, after("sft"), "c", data=pairs.rows, given=given, **options)
    assert_same(saved(manifest.model), trained(third))
    assert manifest.stages["dpo"]["history"][0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    ids = [torch.tensor([tiny_tokenizer().encode(row["text"])[:48]]) for row in mix("docs").dataset]
    for reading, model in (
        (manifest.stages["cpt"]["readings"][0], tiny_model()),
        (manifest.stages["dpo"]["readings"][-1], after("dpo")),
    ):
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in ids)
        mean = total / sum(row.numel() - 1 for row in ids)
        assert [reading["general"], reading["domain"]] == pytest.approx([mean] * 2, abs=1e-5)


@pytest.mark.parametrize("lora", [None, 2], ids=["full", "lora"])
def test_a_run_killed_in_every_stage_resumes_to_the_same_weights(lora, command, monkeypatch):
    tiny_model("gpt2", initializer_range=0.1).save_pretrained("model")  # It has dropout.
    Path("run.yaml").write_text("every_stage:\n  learning_rate: 1e-2\n  max_steps: 3\n")
    flags = {**FLAGS, "lora": lora, "config": "run.yaml"}
    monkeypatch.setattr(selection, "BLOCK_ROWS", 6)
    monkeypatch.setattr("offprints.mixcpt._cli.report.plot_run", lambda *_: None)
    whole = result(command("run", "--json", **flags, out="whole"))
    assert whole["stages"]["dpo"]["history"][0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    step, block, steps, blocks = Trainer.training_step, selection.Selector.score_block, [], []

    def dying_step(self, *args, **kwargs):
        steps.append((Path(self.args.output_dir).name, self.state.global_step))
        if steps[-1] == ("sft", 0):
            signal.raise_signal(signal.SIGINT)
        if steps[-1] in [("cpt", 2), ("dpo", 2)] and steps.count(steps[-1]) == 1:
            Path(self.args.output_dir, "checkpoint-3").mkdir()  # As if it died while saving.
            raise Killed
        return step(self, *args, **kwargs)

    def dying_block(*arguments):
        blocks.append(1)
        if len(blocks) == 2:
            raise Killed
        return block(*arguments)

    monkeypatch.setattr(Trainer, "training_step", dying_step)
    monkeypatch.setattr(selection.Selector, "score_block", dying_block)
    monkeypatch.setattr(resume, "CHECKPOINT_SECONDS", 0)
    for stage in ("cpt", "selection", "sft", "dpo"):
        if stage == "sft":
            assert command("run", **flags).code == 130
        else:
            with pytest.raises(Killed):
                command("run", **flags)
        assert json.loads(Path(f"out/{stage}/stage.json").read_text())["data"]["result"] is None
    resumed = result(command("run", "--json", **flags))

    assert len(steps) == 3 * 3 + 2  # Only the two steps that died were taken again.
    for stage in ("cpt", "sft", "dpo"):
        assert_same(saved(f"out/{stage}"), saved(f"whole/{stage}"), atol=0)
        assert resumed["stages"][stage]["readings"] == whole["stages"][stage]["readings"]
    assert not [*Path("out").glob("*/checkpoint-*"), *Path("out").glob("*/ref")]


def test_a_base_model_is_taught_a_template_and_only_changed_stages_are_redone(command, monkeypatch):
    Path("model/chat_template.jinja").unlink()
    flags = {**FLAGS, "max_length": 64, "preferences": None, "max_steps": 1, "keep_instructions": 4}
    outcome = command("run", **flags)
    assert outcome.code == 0, outcome.err
    assert all(
        words in outcome.out for words in ("4 of 10", "perplexity", "own samples", "out/sft")
    )
    assert "no chat template" in outcome.err and Path("out/forgetting.png").exists()
    assert "### Assistant" in AutoTokenizer.from_pretrained("out/sft").chat_template

    monkeypatch.setattr("offprints.mixcpt._cli.report.plot_run", lambda *_: None)
    stamp = Path("out/cpt/model.safetensors").stat().st_mtime_ns
    other = {**flags, "rule": "random"}
    assert (
        "out/sft was trained in another way: rule was perplexity, and is now random"
        in command("run", **other).err
    )
    redone = result(command("run", "--json", "--overwrite", **other))
    assert redone["selections"]["instructions"]["rule"] == "random"
    assert Path("out/cpt/model.safetensors").stat().st_mtime_ns == stamp

    Path("docs/0.md").write_text("changed")
    assert "out/cpt was trained in another way: the domain changed" in command("run", **other).err
    assert command("run", "--overwrite", **other | {"domain": "pairs.jsonl"}).code == 2
    assert Path("out/sft/model.safetensors").exists()
    alone = result(command("run", "--json", "--overwrite", **flags | {"instructions": None}))
    assert Path(alone["model"]) == Path("out/cpt") and not Path("out/sft").exists()


def test_only_the_papers_loss_has_the_key_of_the_first_release():
    def key(**options):
        return pipeline._pretraining_dependencies(options, is_mixed=True)

    assert key(swap=True) == {} and key(swap=True, alpha=0.3) == {"cpt's alpha": 0.3}
    assert key(alpha=1) == {"cpt's alpha": 1}
    default = {"cpt's swap": False, "cpt's general_weight": 4, "cpt's kl_direction": "forward"}
    assert key() == key(swap=False) == default


def test_only_what_can_change_the_weights_makes_a_stage_stale(command, monkeypatch):
    def endless():
        while True:
            yield {"text": "on and on"}

    def run(**cpt):
        given = {"cpt": {"max_steps": 2, "max_length": 8, **cpt}, "limit": 5, "eval_tokens": 8}
        return adapt("model", IterableDataset.from_generator(endless), out="out", **given)

    def dying_step(self, *args, **kwargs):
        if self.state.global_step == 1:
            raise Killed
        return step(self, *args, **kwargs)

    step, states = Trainer.training_step, (random.getstate(), torch.get_rng_state().tolist())
    with monkeypatch.context() as patch:
        patch.setattr(resume, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "training_step", dying_step)
        with pytest.raises(Killed):
            run(teacher_cache="cache")
        patch.setattr(pipeline, "PartialState", lambda: FIRST_OF_TWO)
        with pytest.raises(ValueError, match="the number of processes was 1, and is now 2"):
            run()
    os.utime("model/model.safetensors", (0, 0))
    manifest = run(ddp_timeout=9)
    monkeypatch.setattr(pipeline, "PartialState", lambda: FIRST_OF_TWO)
    assert run() == manifest and manifest.sources["domain"]["rows"] == 5
    assert states == (random.getstate(), torch.get_rng_state().tolist())
    with pytest.raises(ValueError, match=r"cpt's alpha was not set, and is now 0\.3"):
        run(alpha=0.3)


@pytest.mark.parametrize("more", [{}, {"reasoning_content": "so"}], ids=["plain", "reasoning"])
def test_an_unfinished_run_keeps_its_rows_only_if_none_lost_anything(more, monkeypatch):
    turns = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "yes", **more}]
    sources = {
        "domain": [{"text": "a"}],
        "instructions": [{"messages": turns}],
        "preferences": None,
    }

    def dependencies():
        return pipeline._mixture_dependencies(sources, {"limit": None}, Path("out"))

    released = {name: value for name, value in dependencies().items() if "tools" not in name}
    monkeypatch.setattr(pipeline, "unfinished_dependencies", lambda *_: released)
    assert (dependencies() == released) == (not more)


def test_an_adapter_keeps_its_bases_revision_and_its_end_token(command, monkeypatch):
    chat, loaded, load = tiny_tokenizer(), [], lm.Checkpoint.load
    chat.eos_token = "?"
    chat.save_pretrained("chat")
    monkeypatch.setattr("offprints.mixcpt._cli.report.plot_run", lambda *_: None)
    monkeypatch.setattr(
        lm.Checkpoint, "load", lambda self, **k: loaded.append(self) or load(self, **k)
    )
    Path("run.yaml").write_text(
        "model_options: {model_revision: old}\ncpt: {packing: false}\n"
        "every_stage: {max_steps: 1, logging_strategy: 'no', logging_first_step: false}"
    )
    flags = {**FLAGS, "preferences": None, "lora": 2, "config": "run.yaml", "chat_template": "chat"}
    outcome = command("run", **flags)
    assert outcome.code == 0, outcome.err
    assert [checkpoint.base_revision for checkpoint in loaded] == ["old"] * 3
    assert chat.eos_token_id in GenerationConfig.from_pretrained("out/sft").eos_token_id


def test_a_folder_that_another_run_is_using_is_refused_in_python_too(command):
    Path("out").mkdir()
    with FileLock("out/.offprints.lock"), pytest.raises(ValueError, match="in use by another run"):
        adapt("model", "docs", out="out")
    assert not Path("out/mixture").exists()


def test_the_system_message_and_dtype_reach_every_stage(command, monkeypatch):
    monkeypatch.setattr("offprints.mixcpt._cli.report.plot_run", lambda *_: None)
    step, seen = Trainer.training_step, {}

    def watched(self, model, inputs, *more, **options):
        seen[Path(self.args.output_dir).name] = tiny_tokenizer().decode(inputs["input_ids"][0])
        assert self.args.bf16 and model.dtype == torch.float32
        return step(self, model, inputs, *more, **options)

    monkeypatch.setattr(Trainer, "training_step", watched)
    Path("run.yaml").write_text("every_stage: {max_steps: 1}")
    flags = {**FLAGS, "config": "run.yaml", "system": "hi", "dtype": "bfloat16", "device": "cpu"}
    manifest = result(command("run", "--json", **flags))
    assert [text.count("s:hi<eos>") for text in seen.values()] == [0, 1, 1]
    assert manifest["selections"]["instructions"]["template"]["system"] == "hi"
    command("run", **flags | {"system": "ho"}).assert_refused("system message changed")


def test_flags_override_the_configuration(command, monkeypatch):
    monkeypatch.setattr("offprints.mixcpt._cli.report.plot_run", lambda *_: None)
    Path("run.yaml").write_text(
        "every_stage: {max_steps: 1, weight_decay: 0.3}\n"
        "cpt: {alpha: 0.9, kl_direction: forward, weight_decay: 0,\n"
        "  per_device_train_batch_size: 9}\n"
    )
    flags = {**FLAGS, "instructions": None, "config": "run.yaml", "alpha": 0.25}
    stages = result(command("run", "--json", **flags, teacher_cache="cache"))["stages"]
    names = ("alpha", "kl_direction", "per_device_train_batch_size", "weight_decay")
    assert [stages["cpt"]["settings"][name] for name in names] == [0.25, "forward", 4, 0]
    assert (list(stages), stages["dpo"]["settings"]["weight_decay"]) == (["cpt", "dpo"], 0.3)
    assert list(Path("cache").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        ({"alpha": 2}, None, ["--alpha"]),
        ({"domain": "nothing.md"}, None, ["nothing.md", "no such file"]),
        ({"instructions": "pairs.jsonl"}, None, ["pairs.jsonl, line 1", "'completion'"]),
        ({"eval_general": "pairs.jsonl"}, None, ["pairs.jsonl, line 1", "'text'"]),
        ({"model": "docs"}, None, ["Cannot load the model"]),
        ({"max_length": 9000}, None, ["max_length", "8192"]),
        ({"out": "docs/out"}, None, ["overlaps"]),
        ({"out": "pairs.jsonl"}, None, ["is a file"]),
        ({}, "alpha: 0.3", ["'alpha' is no section", "`cpt:`"]),
        ({}, "cpt: {alhpa: 0.3}", ["Did you mean 'alpha'"]),
        ({}, "sft: {learning_rate: fast}", ["sft: learning_rate", "number"]),
        ({}, "sft: {output_dir: there}", ["'output_dir' is not a supported"]),
        ({}, "dpo: {loss_type: ipo}", ["sigmoid"]),
        ({}, "model_options: {lora_r: 4}", ["use_peft"]),
        ({}, "cpt: {packing_strategy: nope}", ["nope", "wrapped"]),
        (
            {"batch_size": None},
            "dpo: {per_device_train_batch_size: 0}",
            ["batch_size` is 0", "at least 1"],
        ),
        ({"epochs": 1e9}, None, ["--epochs"]),
        ({}, "cpt: {max_steps: 1000000000000}", ["cpt: max_steps", "limit"]),
        ({"weights": "domain=1e13"}, None, ["at most 10000"]),
        ({"instructions": None, "preferences": None, "rule": "random"}, None, ["for stage 2"]),
        ({"instructions": None, "preferences": None, "system": "Hi."}, None, ["for stage 2"]),
        ({}, "dpo: {system: Hi.}", ["--system"]),
        ({"device": "auto"}, None, ["for analyses"]),
        ({"preferences": None}, "dpo: {beta: 1}", ["no preferences"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(flags, config, words, command):
    if config:
        Path("run.yaml").write_text(config)
    command("run", **FLAGS | flags, config=config and "run.yaml").assert_refused(*words)
    assert not Path("out").exists()


def test_a_run_that_could_not_finish_is_refused_before_it_trains(command, monkeypatch):
    command("run", **FLAGS | {"max_length": 8}).assert_refused("No dialogue fits")
    assert not Path("out/cpt").exists()
    Path("out/sft").mkdir()
    Path("out/sft/mine.txt").touch()
    command("run", "--overwrite", **FLAGS).assert_refused("mine.txt", "no result of this command")
    with pytest.raises(ValueError, match="in the way"):
        adapt("model", **SOURCES, out="out", overwrite=True)
    Path("out/sft/mine.txt").unlink()
    monkeypatch.setattr(devices, "free_memory", lambda *_, **__: 1000)
    command("run", **FLAGS).assert_refused("--ignore-size")
    with pytest.raises(ValueError, match="save_pretrained"):
        adapt(tiny_model(), "docs", out="out")


def test_ways_of_training_are_compared_at_equal_learning():
    def course(*points):
        return [{"domain": domain, "general": general} for domain, general in ((4, 3), *points)]

    courses = {
        PLAIN: course((3, 3.2), (1, 4.2)),
        SWAP: course((2.5, 3.5)),
        BY_SOURCE: course((2, 3.4)),
    }
    level = at_equal_learning(courses)
    assert [point["domain"] for point in level.values()] == [2.5] * 3
    assert [point["general"] for point in level.values()] == pytest.approx([3.45, 3.5, 3.3])
    assert '0.15 less than "plain training" and 0.20 less' in conclude(courses[PLAIN][0], level)
    idle = at_equal_learning({**courses, BY_SOURCE: course((5, 3))})
    assert "learnt nothing" in conclude(courses[PLAIN][0], idle)
