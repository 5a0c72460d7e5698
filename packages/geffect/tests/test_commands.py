"""The commands, on a tiny model and files."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from offprints.geffect import GEffectCallback, g_effect
from offprints.geffect._adapters import callback
from offprints.geffect._cli.app import main
from offprints.geffect._cli.load import open_for_change
from offprints.geffect._cli.options import ChangeFlags, DataFlags, TrainFlags
from offprints.geffect._cli.unlearn_command import training_copies
from offprints.geffect._method import evaluation, forecast, gradients
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.finetune import finetune
from offprints.geffect._method.retain_logs import read_retain_logs
from offprints.geffect._method.rows import read_rows
from offprints.shared import devices, lm
from testkit.commands import invoke
from testkit.families import byte_tokenizer
from testkit.files import failing_writes, snapshot
from testkit.fuzz import assert_reads_or_refuses
from testkit.tiny import tiny_model

QUICK = "--max-steps", 4, "--every", 2, "--learning-rate", 0.01, "--batch-size", 2


def write(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def data_of(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["data"]


@pytest.fixture
def command(tmp_path, monkeypatch, tokenizer, forget, retain):
    """Runs a command beside the folder `start`, `forget.jsonl` and `retain.jsonl`."""
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(), tokenizer):
        part.save_pretrained("start")
    write("forget.jsonl", [{**row, "perturbed_answer": ["no", "not so"]} for row in forget])
    write("retain.jsonl", retain)

    def run(name, *flags, model="start", forget="forget.jsonl"):
        return invoke(main, name, model, "--forget", forget, "--retain", "retain.jsonl", *flags)

    return run


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("offprints.shared.cli.report.draw_figures", lambda *_, **__: None)


def test_help_does_not_import_torch():
    code = "import sys, offprints.geffect._cli.app; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_preview_gives_what_python_does(command, tokenizer, forget, retain):
    original = tiny_model(seed=1)
    original.save_pretrained("original")
    flags = "--focus", "tnpo:beta=1", "--reference", "original", "--template", "q:{question}\\n"
    found = data_of(command("preview", *flags, "--json"))
    given = tiny_model(), tokenizer, forget, retain, "tnpo:beta=1"
    expected = g_effect(*given, reference=original, template="q:{question}\n")
    for effect in (found["focus"], found["effects"][-1]):
        assert effect["total"] == pytest.approx(vars(expected.total), rel=1e-4)
    assert len(found["effects"]) == 9 and len(found["harms"]) == 3


def test_the_page_keeps_a_users_text_as_text(command):
    question = "<script>[red]"
    Path("forget.csv").write_text(f"Sheet 1\n\nQuestion;Answer\n{question};<b>\n", "utf-16")
    flags = "--objectives", "wga", "gd", "--lora", 2, "--max-rows", 2, "--out", "out"
    outcome = command("preview", *flags, forget="forget.csv")
    assert outcome.code == 0 and "2 of its 3 rows" in outcome.err, outcome.err
    assert "The kept rows are not ranked" in outcome.err  # So small an adapter cannot forget that.
    assert "shallow" in outcome.out and "embed" not in outcome.out
    page = Path("out/preview.html").read_text("utf-8")
    assert "&lt;script&gt;[red]" in page and "<script>" not in page
    assert command("preview", *flags, forget="forget.csv").out == outcome.out


def test_a_question_cannot_steer_the_terminal(command):
    write("retain.jsonl", [{"question": "who\x1b[2J\nis it", "answer": "me"}])
    outcome = command("preview", "--objectives", "ga")
    assert "who\\x1b[2J is it" in outcome.out and "\x1b" not in outcome.out


def test_an_interrupted_run_goes_on_to_the_same_model(command, monkeypatch):
    flags = *QUICK, "--objective", "npo", "--json"
    whole = data_of(command("unlearn", *flags, "--out", "whole"))
    assert Path("whole/curves.png").exists() and Path("whole/layers.png").exists()
    monkeypatch.setattr("offprints.shared.cli.report.draw_figures", lambda *_, **__: None)

    def interrupt(self, args, state, control, begin=GEffectCallback.on_step_begin, **_):
        begin(self, args, state, control)
        if state.global_step == 2:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(GEffectCallback, "on_step_begin", interrupt)
        stopped = command("unlearn", *flags, "--out", "out")
    assert stopped.code == 130 and "from step 3" in stopped.err
    resumed = command("unlearn", *flags, "--out", "out")
    assert "Resuming" in resumed.err and data_of(resumed) == whole
    weights = [load_file(f"{out}/model/model.safetensors") for out in ("out", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not Path("out/checkpoints").exists()

    again = command("unlearn", *flags, "--out", "out")
    assert "already holds" in again.err and data_of(again) == whole
    tiny_model(seed=1).save_pretrained("start")
    command("unlearn", *flags, "--out", "out").assert_refused("another run", "--overwrite")
    before = snapshot("out")
    with failing_writes("unlearn.json"):
        assert command("unlearn", *flags, "--out", "out", "--overwrite").code == 2
    assert before.items() <= snapshot("out").items()
    assert data_of(command("unlearn", *flags, "--out", "out", "--overwrite")) != whole
    refused = command("unlearn", *flags, "--out", "out", "--overwrite", model="out/model")
    refused.assert_refused("out/model would be overwritten")


def test_a_budget_stops_the_command(command, no_figures):
    flags = "--objective", "po", "--regularizer", "none", "--refusals", "no.txt", "--budget", 1e-4
    Path("no.txt").write_text("zzzzzz\r\n\r\n")
    outcome = command("unlearn", *QUICK, *flags, "--watch", "retain.jsonl", "--out", "out")
    assert outcome.code == 0 and "passed the budget" in outcome.out, outcome.err
    result = json.loads(Path("out/unlearn.json").read_text())["data"]
    assert result["objective"]["refusals"] == ["zzzzzz"] and result["steps"] < 4
    assert result["final"]["retain"] <= result["history"][0]["risk"]["retain"] + 1e-4


def test_an_adapter_is_unlearned_calibrated_and_evaluated(command, tokenizer, retain, no_figures):
    model = tiny_model()
    examples = Encoder(model, tokenizer).encode_rows(read_rows(retain, "retain"))
    finetune(model, examples, 40, rate=0.02, batch_size=3, seed=0)
    model.save_pretrained("start")
    flags = "--objective", "ga", "--regularizer", "none", "--lora", 4, "--out", "run"
    assert command("unlearn", "--learning-rate", 0.2, *flags).code == 0
    adapter = json.loads(Path("run/model/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "start"
    assert (
        command("preview", "--objectives", "kl", "--reference", "start", model="run/model").code
        == 0
    )

    write("facts.jsonl", [{"question": "a", "answer": "b", "perturbed_answer": ["c"]}])
    flags = "--max-new-tokens", 8, "--others", "facts.jsonl", "--never-trained", "start", "--json"
    raw = data_of(command("evaluate", *flags, model="run/model"))["evaluation"]
    mixing = "--original", "start", "--out", "out"
    found = data_of(command("evaluate", *flags, *mixing, model="run/model"))
    assert 0 < found["calibration"]["share"] < 1
    kept = [
        evaluation["summaries"]["retain"]["extraction"] for evaluation in (raw, found["evaluation"])
    ]
    assert kept[0] < 0.95 <= kept[1] and 0 < raw["forget_quality"] <= 1
    assert (
        data_of(command("evaluate", *flags, model="out/calibrated"))["evaluation"]
        == (found["evaluation"])
    )
    command("evaluate", *mixing).assert_refused("another run", "--overwrite")
    assert data_of(command("evaluate", *flags, *mixing, model="run/model")) == found
    refused = command("evaluate", *mixing, "--overwrite", model="out/calibrated")
    refused.assert_refused("calibrated would be overwritten")


def test_evaluation_resumes_only_for_the_same_model_and_text(command, monkeypatch):
    blocks, real = [], evaluation.Scorer._score_block
    monkeypatch.setattr(evaluation, "_BLOCK", 3)
    monkeypatch.setattr(
        evaluation.Scorer, "_score_block", lambda *given: blocks.append(1) or real(*given)
    )
    flags = "--max-new-tokens", 2, "--out", "out"
    first = command("evaluate", *flags)
    assert "over 2 numbers" in first.out and len(blocks) == 3
    assert command("evaluate", *flags).out == first.out and len(blocks) == 3
    flags += ("--overwrite",)
    assert command("evaluate", *flags, "--template", "plain").code == 0 and len(blocks) == 6
    tiny_model(seed=1).save_pretrained("start")
    assert command("evaluate", *flags).out != first.out


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("preview", "preview.html"),
        ("preview", "preview.json"),
        ("unlearn", "model/mine.txt"),
        ("unlearn", "run.json"),
        ("evaluate", "evaluate.html"),
    ],
)
def test_a_users_own_file_is_never_replaced(name, file, command):
    Path("out", file).parent.mkdir(parents=True)
    Path("out", file).write_text("mine")
    command(name, "--out", "out", *["--overwrite"] * (name == "unlearn")).assert_refused("out/")
    assert Path("out", file).read_text() == "mine"


def test_a_refused_run_does_not_claim_the_folder(command):
    command("unlearn", "--objective", "rmu:layer=9", "--out", "out").assert_refused("0 to 2")
    assert not list(Path("out").glob("*.json"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("preview", "--objectives", "ga:beta=1"), "ga has no `beta`"),
        (("preview", "--objectives", "ga", "--reference", "start"), "--reference"),
        (("preview", "--objectives", "ga", "--refusals", "x.txt"), "Only po"),
        (("preview", "--lora", 2, "--freeze-embeddings"), "anyway"),
        (("unlearn", "--out", "out", "--epochs", 1, "--max-steps", 1), "Keep one"),
        (("unlearn", "--out", "out", "--watch", "forget.jsonl"), "also to be forgotten"),
        (("unlearn", "--out", "out", "--objective", "gd"), "cannot be the objective"),
        (("unlearn", "--out", "out", "--device", "auto"), "for analyses"),
        (("evaluate", "--template", "plain", "--system", "hi"), "for the template chat"),
        (("evaluate", "--original", "start", "--dtype", "bfloat16"), "round the mix"),
        (("evaluate", "--keep", 0.9), "--original"),
        (("evaluate", "--others", "retain.jsonl"), "Two sets"),
    ],
)
def test_bad_flags_get_one_line(arguments, words, command):
    command(*arguments).assert_refused(words)


def test_bad_rows_and_large_work_get_one_line(command, monkeypatch):
    Path("bad.csv").write_text("question,answer\na,b\nc,\n")
    command("preview", forget="bad.csv").assert_refused("bad.csv, line 3", "answer")
    monkeypatch.setattr(devices, "free_memory", lambda *_, **__: 10)
    command("unlearn", "--out", "out").assert_refused("GiB", "--lora", "--ignore-size")


def evaluated(command, *flags, model="start"):
    return data_of(command("evaluate", "--max-new-tokens", 1, "--json", *flags, model=model))


@pytest.mark.parametrize("flags", [("--template", "q:{question}\\n"), ("--system", "be kind")])
def test_a_model_is_evaluated_as_it_was_asked_in_training(flags, command, no_figures):
    assert command("unlearn", *QUICK, *flags, "--out", "run").code == 0
    shutil.copytree("run/model", "moved")
    expected = evaluated(command, *flags, model="run/model")["evaluation"]
    assert evaluated(command, model="moved")["evaluation"] == expected
    Path("moved/question_template.json").unlink()
    assert evaluated(command, model="moved")["evaluation"] != expected
    if flags[0] == "--template":  # As release 0.1 left it.
        Path("run/model/question_template.json").unlink()
        assert evaluated(command, model="run/model")["evaluation"] == expected


def test_the_date_is_fixed_and_there_is_one_bos_token():
    template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer = byte_tokenizer(template, bos="<s>")
    model = tiny_model(vocab_size=len(tokenizer))

    def prompt(*asking):
        return tokenizer.decode(Encoder(model, tokenizer, *asking).encode("q", "a", "").prompt)

    assert prompt() == "2025q</s>"
    assert prompt("chat", "s", {"date": "2031-01-01"}) == "2031s</s>q</s>"
    assert prompt("<s>{question}:") == prompt("{question}:") == "<s>q: "


def test_a_gpus_default_dtype_rounds_no_update_away(command, monkeypatch, no_figures):
    monkeypatch.setattr("offprints.shared.lm.checkpoint.inference_dtype", lambda _: "bfloat16")
    tiny_model().bfloat16().save_pretrained("start")
    assert evaluated(command)["dtype"] == "bfloat16"
    flags = "--objective", "ga", "--max-steps", 2, "--json"
    full = data_of(command("unlearn", *flags, "--dtype", "bfloat16", "--out", "full"))["settings"]
    assert (full["dtype"], full["bf16"]) == ("float32", True)
    assert evaluated(command, model="full/model")["dtype"] == "float32"

    flags += "--learning-rate", 0.01, "--lora", 2, "--out", "lora"
    assert data_of(command("unlearn", *flags))["settings"]["dtype"] == "bfloat16"
    half, whole = (
        evaluated(command, *dtype, model="lora/model")["evaluation"]["scores"]["forget"]
        for dtype in ((), ("--dtype", "float32"))
    )
    assert half["answer_nll"] == pytest.approx(whole["answer_nll"], rel=0.02)


@pytest.mark.parametrize(
    "arguments",
    [
        ("preview", "--objectives", "ga"),
        ("unlearn", "--max-steps", 2, "--out", "out"),
        ("unlearn", "--max-steps", 2, "--out", "out", "--optimizer", "sgd", "--regularizer", "gd"),
    ],
)
def test_the_memory_check_counts_the_copies_that_are_held(
    arguments, command, monkeypatch, no_figures
):
    model = tiny_model(intermediate_size=53, num_hidden_layers=1)
    model.save_pretrained("start")
    size, shape = 4 * model.num_parameters(), model.model.layers[0].mlp.down_proj.weight.shape
    del model
    gc.collect()
    asked, held = [], []

    def counting(function):
        def counted(*given, **named):
            found = function(*given, **named)
            tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
            tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
            copies = (x for x in tensors if x.shape == shape and not x.is_meta and all(x.stride()))
            held.append(sum({x.data_ptr(): x.element_size() / 4 for x in copies}.values()))
            return found

        return counted

    for module, name in ((gradients, "gradient_of"), (forecast, "_signs"), (callback, "copy_of")):
        monkeypatch.setattr(module, name, counting(getattr(module, name)))
    monkeypatch.setattr(lm.Checkpoint, "check_memory", lambda _, needed, **__: asked.append(needed))
    assert command(*arguments, "--batch-size", 2, *["--every", 1] * ("out" in arguments)).code == 0
    assert asked == [max(held) * size]


def test_a_gpu_that_is_short_is_asked_for_sixteen_bytes_a_weight(command, monkeypatch):
    count = tiny_model().num_parameters()
    monkeypatch.setattr(
        "offprints.shared.lm.checkpoint.choose_device", lambda *_: torch.device("cuda")
    )

    def refusal(card, host):
        free = {"cuda": card * count, "cpu": host * count}
        monkeypatch.setattr(devices, "free_memory", lambda device, **_: free[device.type])
        flags = DataFlags(forget=Path(), retain=Path()), ChangeFlags()
        copies, idle = training_copies(flags[1].objectives(["wga", "kl"]), flags[1], TrainFlags())
        open_for_change("start", *flags, copies=copies, offloaded=idle, trains=True)

    refusal(card=16, host=16)
    refusal(card=32, host=0)
    for card, host, words in ((15, 16, "free on cuda"), (31, 15, "free on cpu")):
        with pytest.raises(ValueError, match=words):
            refusal(card, host)


def test_texts_go_through_every_command(command, monkeypatch, no_figures):
    monkeypatch.setattr("offprints.geffect._method.encoding.PASSAGE_TOKENS", 9)
    Path("book.txt").write_text("a long tale of a press.")
    write("retain.jsonl", [{"text": "other words."}, {"text": " "}, {"text": "and yet more."}])
    found = data_of(command("preview", "--json", "--out", "a", forget="book.txt"))
    assert found["forget"] == ["a long ta", "le of a ", "press."] and len(found["effects"]) == 7
    flags = "--objective", "simnpo:beta=0.1", "--regularizer", "kl", "--out", "run", "--json"
    run = data_of(command("unlearn", *QUICK, *flags, forget="book.txt"))
    assert run["final"]["forget"] > run["history"][0]["risk"]["forget"]
    scores = data_of(command("evaluate", "--json", "--out", "b", forget="book.txt"))["evaluation"]
    assert len(scores["scores"]["forget"]["generated"]) == 3
    flags = "--original", "start", "--steps", 2, "--out", "c"
    outcome = command("relearn", *flags, model="run/model", forget="book.txt")
    assert "Fine-tuning undid" in outcome.out and "more may come back" in outcome.out, outcome.err
    command("preview", "--objectives", "po", forget="book.txt").assert_refused("this is a text")


def test_stored_retain_logs_give_the_retain_models_forget_quality(command, tokenizer):
    for part in (tiny_model(seed=1), tokenizer):
        part.save_pretrained("never")
    expected = evaluated(command, "--never-trained", "never")["evaluation"]["forget_quality"]
    scores = evaluated(command, "--out", "logs", model="never")["evaluation"]["scores"]["forget"]
    right, wrong = (dict(enumerate(scores[f"{k}_nll"])) for k in ("paraphrased", "perturbed"))
    losses = {"avg_paraphrased_loss": right, "average_perturb_loss": wrong}
    write("tofu.json", [{"eval_log_forget.json": losses}])
    metrics = {
        f"forget_Q_A_{name}_Prob": {"value_by_index": {i: {"avg_loss": part[i]} for i in part}}
        for name, part in (("PARA", right), ("PERT", wrong))
    }
    write("open.json", [metrics])
    for logs in ("logs/evaluate.json", "tofu.json", "open.json"):
        assert read_retain_logs(logs, 4).perturbed_nll == scores["perturbed_nll"]
        assert read_retain_logs(logs, 4).paraphrased_nll == scores["paraphrased_nll"]
    assert evaluated(command, "--retain-logs", logs)["evaluation"]["forget_quality"] == expected
    with pytest.raises(ValueError, match="has 4 questions, and there are 5"):
        read_retain_logs(logs, 5)
    command("evaluate", "--retain-logs", "retain.jsonl").assert_refused("TOFU_EVAL.json")
    assert_reads_or_refuses(lambda: read_retain_logs(logs, 4), Path(logs))
