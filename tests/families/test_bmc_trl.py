import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from offprints.bmc_trl import BMCConfig, BMCTrainer, LocalEditor
from offprints.bmc_trl._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke
from testkit.tiny import tiny_pairs
from testkit.training import assert_same, build, trained

REFUSED = {}


@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
def test_the_fast_path_trains_to_the_slow_ones_weights(checkpoint, has_lora):
    def weights(fast_path):
        model = lm.load_causal_lm(checkpoint)
        given = {
            "processing_class": lm.load_tokenizer(checkpoint),
            "peft_config": LoraConfig(r=2, **lm.lora_options(model)) if has_lora else None,
        }
        options = {
            "max_steps": 2,
            "learning_rate": 0.02,
            "fast_path": fast_path,
        }
        pairs = tiny_pairs(2)  # Shorter than the sliding windows, so that prompts are shared.
        return trained(
            build(BMCTrainer, BMCConfig, model, "out", data=pairs, given=given, **options)
        )

    assert_same(weights(True), weights(False), atol=1e-4)


def test_inspect_scores_the_answers_after_the_system_message(checkpoint):
    Path("pairs.json").write_text('[{"prompt": "Two?", "chosen": "ab2c", "rejected": "ab3c"}]')
    outcome = invoke(
        *(main, "inspect", "--model", checkpoint, "--data", "pairs.json", "--chat", "--json"),
        *("--system", "Be brief.", "--delta", 0),
    )
    found = json.loads(outcome.out)["data"]

    model, tokenizer = lm.load_causal_lm(checkpoint), lm.load_tokenizer(checkpoint)
    template, surprises = lm.ChatTemplate(tokenizer, system="Be brief."), []
    for digit in "23":
        turns = [("user", "Two?"), ("assistant", f"ab{digit}c")]
        text = template.conversation([{"role": role, "content": said} for role, said in turns])
        *before, marked = tokenizer.encode(text[: text.rindex("ab") + 3], add_special_tokens=False)
        logits = model(torch.tensor([before])).logits[0, -1]
        surprises.append(-logits.log_softmax(dim=-1)[marked].item())
    assert found["first_surprise"] == pytest.approx(sum(surprises) / 2, abs=1e-4)


def test_a_local_editor_answers_outside_a_thought(checkpoint):
    (reply,) = LocalEditor(checkpoint, max_new_tokens=3, system="Be brief.")._ask(["Fix it."], 0)
    assert (reply.text or reply.finished) and not reply.reasoning
