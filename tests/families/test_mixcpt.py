import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from offprints.mixcpt import adapt
from offprints.shared import lm

REFUSED = {}
DOCUMENTS = [{"text": "The pump runs at 40 bar."}]
PAIRS = [{"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."}]
STEP = {"max_steps": 1, "max_length": 1024, "learning_rate": 0.01, "use_cpu": True}
QUICK = {"every_stage": STEP, "eval_general": DOCUMENTS, "eval_tokens": 8, "out": "out"}
QUICK["system"] = "Be brief."


def test_a_run_selects_by_the_answer_and_saves_the_whole_model(checkpoint):
    rows = [{"prompt": "Sky?", "completion": "Blue."}]
    manifest = adapt(checkpoint, DOCUMENTS, rows, **QUICK)
    first, last = manifest.stages["cpt"]["readings"]
    assert last["domain"] < first["domain"]

    model, tokenizer = lm.load_causal_lm("out/cpt"), lm.load_tokenizer("out/cpt")
    template = lm.ChatTemplate(tokenizer, system="Be brief.")
    ids = torch.tensor([template.encode("Sky?", "Blue.")])
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, -6:-1], ids[0, -5:])
    (pick,) = manifest.selections["instructions"]["picks"]
    assert pick["score"] == pytest.approx(loss.exp().item(), rel=1e-4)

    folders = Path(checkpoint), Path(manifest.model)
    before, after = (load_file(folder / "model.safetensors") for folder in folders)
    assert before.keys() == after.keys()
    assert all(before[name].equal(after[name]) for name in before if "vis" in name)
    assert len({(folder / "preprocessor_config.json").exists() for folder in folders}) == 1


def test_an_adapter_goes_through_the_stages(checkpoint):
    lora = {"use_peft": True, "lora_r": 2}
    manifest = adapt(checkpoint, DOCUMENTS, None, PAIRS, model_options=lora, **QUICK)
    first, last = manifest.stages["cpt"]["readings"]
    assert last["domain"] < first["domain"]
    assert manifest.stages["dpo"]["history"][0]["rewards/margins"] == pytest.approx(0, abs=1e-4)
    stored = json.loads(Path(manifest.model, "adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == checkpoint
