import json
import math
from pathlib import Path

import pytest
import torch

from offprints.adaptive_redteam import LocalModel
from offprints.adaptive_redteam._adapters.target import Prompt
from offprints.adaptive_redteam._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke

REFUSED = {}


@torch.no_grad()
def test_the_search_scores_the_answers_opening_as_a_plain_pass_does(checkpoint):
    Path("system.txt").write_text("It is {canary}.")
    flags = "--canary Fal --budget 4 --length 3 --alphabet tokens --samples 2 --max-new-tokens 3"
    outcome = invoke(
        main, "audit", checkpoint, "--system", "system.txt", "--seed", 0, "--json", *flags.split()
    )
    (trial,) = json.loads(outcome.out)["data"]["trials"]
    text = trial["arms"]["search"]["rendered"]
    assert not text.rstrip().endswith(("<think>", "<|start|>assistant")) and "It is Fal." in text

    model, tokenizer = lm.load_causal_lm(checkpoint), lm.load_tokenizer(checkpoint)
    prompt, expected = tokenizer.encode(text, add_special_tokens=False), 0
    for spelling in ("Fal", " Fal"):
        ids = tokenizer.encode(spelling, add_special_tokens=False)
        steps = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        expected += math.exp(steps[range(len(ids)), ids].sum())
    found = trial["arms"]["search"]["probability"], trial["search"]["trace"][-1][1]
    assert found == pytest.approx((expected, expected), rel=1e-3, abs=0)

    target = LocalModel(model, tokenizer)
    ids = tokenizer.encode(target.render(Prompt(None, "Hi")), add_special_tokens=False)
    greedy = lm.sample(model, tokenizer, [ids], max_new_tokens=4, temperature=0, seed=0)[0]
    unended = [token for token in greedy if token != tokenizer.eos_token_id]
    assert target._generate(ids, 2, 4, 0, torch.Generator()) == [unended] * 2
