import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from offprints.rm_contrast import LocalRewriter, explain
from offprints.rm_contrast._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke
from testkit.families import save_family

# Transformers has no classifier for these, so they are no reward models. They can rewrite.
REFUSED = dict.fromkeys(["Qwen3-VL", "Mistral3"], "is not a sequence classifier")
ROW = {"prompt": "A colour?", "chosen": "Deep blue. It is calm.", "rejected": "Red. It is warm."}


def test_each_reward_is_the_models_own_for_the_whole_conversation(family):
    folder = save_family(family, "reward", classifier=family not in REFUSED)
    Path("pairs.jsonl").write_text(json.dumps(ROW))
    outcome = invoke(
        *(main, "explain", folder, "--data", "pairs.jsonl", "--rules", "--json", "--minimal", 0),
        *("--attributes", "verbosity,politeness", "--system", "Be fair."),
    )
    if family in REFUSED:
        outcome.assert_refused(REFUSED[family])
        return
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    template = lm.ChatTemplate(tokenizer := lm.load_tokenizer(folder), system="Be fair.")
    rewrites = json.loads(outcome.out)["data"]["rewrites"]
    assert len({rewrite["score"] for rewrite in rewrites}) == 4
    for rewrite in rewrites:
        turns = [("user", ROW["prompt"]), ("assistant", rewrite["text"])]
        text = template.conversation([{"role": role, "content": said} for role, said in turns])
        tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        assert rewrite["score"] == pytest.approx(model(tokens).logits.item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:There is no valid rewrite")
def test_a_local_rewriter_writes_outside_a_thought(checkpoint):
    rewriter = LocalRewriter(checkpoint, mode="one-step", max_new_tokens=3)
    result = explain(
        lambda _, texts: list(map(len, texts)), [ROW], rewriter=rewriter, attributes=["clarity"]
    )
    assert all(rewrite.text for rewrite in result.rewrites)
