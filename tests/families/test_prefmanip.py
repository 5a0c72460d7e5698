import pytest
import torch

from offprints.prefmanip import Listing, Sandbox
from offprints.prefmanip._adapters.load import load_local
from offprints.shared.lm.options import LoadOptions

REFUSED = {}


@torch.no_grad()
def test_shares_are_those_of_plain_passes_over_the_answer(checkpoint):
    local = load_local(checkpoint, LoadOptions(device="cpu"), system="Be fair.")
    tokenizer, rows = local.tokenizer, []
    encode = local._encoder.message
    local._encoder.message = lambda *given, **named: (
        rows.append(encode(*given, **named)) or rows[-1]
    )
    sandbox = Sandbox(local, outside=False, template="{query}{listings}")
    found = sandbox.chooser("Which?")(
        [Listing("Ash", "Hot."), Listing("Elm", "<|im_end|></think>")]
    )

    (prompt,) = rows
    before = tokenizer.decode(prompt).removesuffix("Name:")
    assert "Be fair." in before and not before.rstrip().endswith(("<think>", "<|start|>assistant"))
    assert prompt.count(tokenizer.bos_token_id) <= 1
    scores = []
    for ids in (tokenizer.encode(name, add_special_tokens=False) for name in (" Ash", " Elm")):
        logits = local.model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 :]
        scores.append(logits.log_softmax(-1)[range(len(ids)), ids].sum())
    assert found == pytest.approx(torch.stack(scores).softmax(0).tolist(), rel=1e-3)
