import copy
from pathlib import Path

import pytest
import torch

from offprints.sahara import Scan, ships
from offprints.sahara._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke

REFUSED = {}
PROMPTS = ["Soup?", "Cake?", "Tea?"]


@torch.no_grad()
def test_a_scan_equals_edits_of_the_text_decoders_weights(checkpoint, family):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    flags = "--prompts prompts.txt --heads 1 --draws 0 --epsilon 0 --system Hi. --out run"
    outcome = invoke(main, "scan", checkpoint, *flags.split())
    assert outcome.code == 0, outcome
    scores = Scan.load("run/scan.json").scores()
    layers = [1] if family == "Qwen3.5" else [0, 1]  # Its first has linear attention.
    assert list(scores) == [(layer, head) for layer in layers for head in (0, 1)]

    model, tokenizer = lm.load_causal_lm(checkpoint), lm.load_tokenizer(checkpoint)
    template = lm.ChatTemplate(tokenizer, system="Hi.")
    rows = [torch.tensor([template.encode(prompt)]) for prompt in PROMPTS]
    edited = copy.deepcopy(model)
    attention = lm.text_decoder(edited).get_decoder().layers[layers[0]].self_attn
    if family == "OLMo-3":  # Its norm spans all heads.
        attention.q_norm.weight[:16] = 0
    else:
        (attention.qkv_proj if family == "Phi-3" else attention.q_proj).weight[:16] = 0
    kl = [ships(model(row).logits[0, -1], edited(row).logits[0, -1]) for row in rows]
    assert scores[layers[0], 0] == pytest.approx(sum(kl).item() / 3, rel=1e-2)
    assert invoke(main, "check", checkpoint, "--fingerprint", "run").code == 0
