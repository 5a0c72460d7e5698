"""The commands, and the files that they read."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

from offprints.docmia import Audit, read_documents
from offprints.docmia._cli import demo, time_limit
from offprints.docmia._cli.app import main
from testkit.commands import invoke

QUICK = ("--learning-rate", 0.02, "--tolerance", 0.5, "--max-steps", 6, "--max-new-tokens", 7)


def write(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.fixture
def rows(tiny, pages, tmp_path, monkeypatch):
    """A folder with `model`, images and `pool.jsonl`. Gives that file's rows."""
    monkeypatch.chdir(tmp_path)
    for part in tiny():
        part.save_pretrained("model")
    Path("documents").mkdir()
    rows = []
    for page in pages():
        page.image.save(image := f"documents/[b]{page.name}.png")
        rows += [
            {"image": image, "question": x.text, "answers": x.answers, "member": page.member}
            for x in page.questions
        ]
    write("pool.jsonl", rows)
    return rows


def run(*flags, model="model", data=("--data", "pool.jsonl")):
    return invoke(main, "audit", model, *data, *QUICK, *flags)


def test_an_audit_prints_saves_and_gates(rows):
    done = run("--reference", "model", "--out", "out", "--max-auroc", 0.6, "--rank-by", "min-k")
    assert done.code == 3, done
    for words in (
        "2 members, 2 non-members",
        "[b]page-0.png",
        "No score beats chance",
        "Undecided",
        "its reference have the same loss",
    ):
        assert words in done.out
    assert Path("out/roc.png").read_bytes().startswith(b"\x89PNG")
    stored = Audit.load("out/audit.json")
    assert (
        stored.settings.learning_rate == 0.02
        and stored.control.scores["docmia"] == stored.scores["docmia"]
    )
    run("--out", "out").assert_refused("another run", "--overwrite")
    printed = json.loads(run("--out", "out", "--overwrite", "--json").out)
    assert printed["format"] == "docmia/audit"
    assert printed["data"]["scores"]["docmia"] == stored.scores["docmia"]


def test_a_black_box_that_knows_only_its_members_fails_the_gate(rows, pages):
    rows = []
    for page in pages(20):
        page.image.save(image := f"{page.name}.png")
        answer = page.questions[0].answers[0]
        said = {"prediction": answer if page.member else "", "member": page.member}
        rows.append({"image": image, "question": "total?", "answer": int(answer), **said})
    write("pool.jsonl", rows)
    done = run("--black-box", "--proxy-train", "last", "--proxy-epochs", 2, "--max-auroc", 0.6)
    assert done.code == 1 and "as a proxy" in done.out and "Failed" in done.out


def test_docvqa_annotation_files_give_the_same_scores(rows):
    for name, member in (("train", True), ("val", False)):
        data = [
            {"questionId": i, "docId": 1, "data_split": name}
            | {k: x[k] for k in x.keys() - {"member"}}
            for i, x in enumerate(rows)
            if x["member"] == member
        ]
        Path("qas").mkdir(exist_ok=True)
        write(f"qas/{name}.json", [{"dataset_name": "docvqa", "dataset_split": name, "data": data}])
    files = ("--members", "qas/train.json", "--non-members", "qas/val.json")
    run(data=files).assert_refused("train.json, record 1", "--images")
    split, one = run("--images", ".", "--json", data=files), run("--json")
    assert json.loads(split.out)["data"]["metrics"] == json.loads(one.out)["data"]["metrics"]
    assert "1 members, 1 non-members" in run("--images", ".", "--limit", 1, data=files).out


def test_a_spreadsheet_reads_like_json_lines(rows):
    Path("pool.csv").write_text(
        "Image;Question;Answers;Member\n"
        'documents\\[b]page-0.png;total?;"[""007"", ""7""]";Yes\n'
        "documents/[b]page-1.png;total?;12,50;\n"
        "./documents/[b]page-0.png;to whom?;abc;\n"
    )
    first, second = read_documents("pool.csv")
    assert [question.answers for question in first.questions] == [("007", "7"), ("abc",)]
    assert (first.member, second.member, second.questions[0].answers) == (True, None, ("12,50",))


def test_an_adapter_is_audited_with_its_bases_processor(rows):
    from transformers import AutoModelForImageTextToText

    base = AutoModelForImageTextToText.from_pretrained("model")
    config = LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    get_peft_model(base, config).save_pretrained("adapter")
    done = run("--processor", "model", "--reference", "model", "--json", model="adapter")
    assert done.code == 0, done
    assert all(json.loads(done.out)["data"]["scores"]["loss-calibrated"])


def test_a_checkpoint_without_a_processor_names_the_flag(rows, tiny):
    tiny()[0].save_pretrained("checkpoint")
    run(model="checkpoint").assert_refused("processor from 'checkpoint'", "--processor")


def test_labels_may_be_the_words_of_the_report(rows):
    words = {True: "Member", False: "non-member"}
    write("words.jsonl", [row | {"member": words[row["member"]]} for row in rows])
    assert read_documents("words.jsonl") == read_documents("pool.jsonl")


def test_without_labels_there_is_only_a_ranking(rows):
    write("pool.jsonl", [row | {"member": None} for row in rows])
    done = run("--out", "out")
    assert done.code == 0 and "nothing shows whether" in done.out and "AUROC" not in done.out
    run("--max-auroc", 0.6).assert_refused("needs both members and non-members")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image": "lost.png"}, ("line 8", "no image lost.png")),
        ({"image": "pool.jsonl"}, ("pool.jsonl: this is no image",)),
        ({"image": "cut.png"}, ("cut.png", "cannot be read")),
        ({"answers": []}, ("line 8", "'to whom?' has no answer")),
        ({"answers": None}, ("line 8", "has no answer")),
        ({"answers": [12.5]}, ("line 8", "in quotes")),
        ({"question": ""}, ("line 8", "Give its text")),
        ({"member": "maybe"}, ("line 8", "true or false")),
        ({"member": True}, ("line 8", "both as a member")),
    ],
)
def test_a_bad_row_is_named_before_the_model_is_loaded(rows, change, words):
    Path("cut.png").write_bytes(Path(rows[0]["image"]).read_bytes()[:60])
    write("pool.jsonl", [*rows[:-1], rows[-1] | change])
    run("--out", "out", model="./absent").assert_refused(*words)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--out", "pool.jsonl"), "is a file"),
        (("--proxy-epochs", 3), "needs --black-box"),
        (("--black-box",), "has no prediction"),
        (("--rank-by", "loss-calibrated"), "needs --reference"),
        (("--min-k", "nan"), "`min_k` is nan"),
        (("--max-auroc", 0.4), "--max-auroc"),
        (("--max-auroc", "nan"), "--max-auroc"),
        ((), "Cannot load the model './absent'"),
    ],
)
def test_bad_flags(rows, flags, words):
    run(*flags, model="./absent").assert_refused(words)


def test_long_work_needs_a_flag(rows, monkeypatch):
    monkeypatch.setattr(time_limit, "_MOST_HOURS", 0)
    run().assert_refused("8 questions", "--ignore-size")
    assert run("--ignore-size").code == 0


def test_the_demo_runs_on_a_tiny_model(rows, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", "model")
    monkeypatch.setattr(demo, "COUNT", 2)
    monkeypatch.setattr(demo, "audit", partial(demo.audit, max_steps=2, utility="forced"))
    data = json.loads(invoke(main, "demo", "--json").out)["data"]
    member = next(document for document in data["documents"] if document["member"])
    for after, before in zip(member["probes"], member["reference"], strict=True):
        assert after["trace"]["losses"][0] < before["trace"]["losses"][0]


def test_help_imports_no_torch():
    code = "import sys, offprints.docmia._cli.app as c; c.app(['audit', '-h']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "--tolerance" in printed and "torch" not in printed.split()


def test_half_precision_and_a_model_that_does_not_fit_are_refused(rows, monkeypatch):
    run("--dtype", "bfloat16").assert_refused("tolerance", "--device auto")
    monkeypatch.setattr("offprints.shared.devices.free_memory", lambda *_, **__: 10)
    run().assert_refused("GiB", "--ignore-size")


def test_a_system_message_and_the_date_reach_the_model_and_the_result(rows):
    template = Path("model/chat_template.jinja")
    template.write_text(template.read_text().replace("<s>", "<s>{{ strftime_now('%Y') }}"))
    asked = [(), ("--system", "hi"), ("--chat-template-kwargs", '{"date": "2031-01-01"}')]
    results = [json.loads(run(*flags, "--limit", 1, "--json").out)["data"] for flags in asked]
    assert len({result["scores"]["loss-ta"][0] for result in results}) == 3
    assert results[0]["settings"]["chat_template_kwargs"] == {"date": "2025-04-24"}
