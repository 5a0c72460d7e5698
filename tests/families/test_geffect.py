import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from offprints.geffect import g_effect
from offprints.geffect._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke

REFUSED = {}
FORGET, RETAIN = {"question": "Who?", "answer": "Ana."}, {"question": "Sky?", "answer": "Blue."}


def test_the_effect_is_that_of_the_answers_gradient_and_its_parts_add_up(checkpoint):
    model, tokenizer = lm.load_causal_lm(checkpoint), lm.load_tokenizer(checkpoint)
    found = g_effect(model, tokenizer, [FORGET], [RETAIN], by=["example", "token"], system="Hi.")
    assert [name for name in found.layers if "block" in name] == ["block 0", "block 1"]

    prompt = lm.ChatTemplate(tokenizer, system="Hi.").encode("Who?", "Ana.")
    ids = torch.tensor([[*prompt, tokenizer.eos_token_id]])
    torch.nn.functional.cross_entropy(model(ids).logits[0, -6:-1], ids[0, -5:]).backward()
    squared = sum(w.grad.square().sum().item() for w in model.parameters() if w.grad is not None)
    by_token = sum(token.effect.forget for token in found.tokens[0])
    totals = [found.total.forget, found.examples[0].total.forget, by_token]
    assert totals == pytest.approx([-squared] * 3, rel=1e-3)


@pytest.mark.parametrize("lora", [(), ("--lora", 2)], ids=["full", "lora"])
def test_the_saved_model_is_whole_and_has_forgotten(lora, checkpoint, monkeypatch):
    monkeypatch.setattr("offprints.shared.cli.report.draw_figures", lambda *_, **__: None)
    for name, row in (("forget", FORGET), ("retain", RETAIN)):
        Path(f"{name}.jsonl").write_text(json.dumps(row))

    def run(*arguments):
        rows = "--forget", "forget.jsonl", "--retain", "retain.jsonl"
        outcome = invoke(main, *arguments, *rows, "--device", "cpu", "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)["data"]

    step = "--objective", "ga", "--max-steps", 1, "--warmup", 0, "--learning-rate", 1e-3
    trained = run("unlearn", checkpoint, *step, *lora, "--system", "Hi.", "--out", "run")
    assert trained["final"]["forget"] > trained["history"][0]["risk"]["forget"]
    scores = run("evaluate", "run/model", "--max-new-tokens", 1)["evaluation"]["scores"]
    assert scores["forget"]["answer_nll"] == pytest.approx([trained["final"]["forget"]], abs=1e-4)
    if not lora:
        folders = Path(checkpoint), Path("run/model")
        before, after = (load_file(folder / "model.safetensors") for folder in folders)
        assert before.keys() == after.keys()
        assert len({(folder / "preprocessor_config.json").exists() for folder in folders}) == 1
