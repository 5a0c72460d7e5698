from pathlib import Path

import numpy as np
import torch

from offprints.shared import lm
from offprints.ted_thesaurus import Embeddings, load_chat
from offprints.ted_thesaurus._adapters.gradient import output_gradients
from offprints.ted_thesaurus._cli.app import main
from testkit.commands import invoke

REFUSED = {}


def plain_gradient(model, prompt, position, output):
    """One sequence, with no KV cache, hook or selection of logits."""
    tokens = torch.tensor([prompt + output])
    embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
    logps = model(inputs_embeds=embedded).logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
    return torch.autograd.grad(logps[range(len(output)), output].mean(), embedded)[0][0, position]


def test_an_embedding_is_the_gradient_of_the_answer(checkpoint):
    Path("phrases.txt").write_text("sad\nwitty\n")
    Path("prompts.txt").write_text("Why?\n")
    outcome = invoke(
        *(main, "build", checkpoint, "--phrases", "phrases.txt", "--prompts", "prompts.txt"),
        *("--setting", "steering", "--system", "Be brief.", "--max-new-tokens", 3, "--out", "out"),
        *("--method", "gradients"),
    )
    assert outcome.code == 0, outcome

    model, tokenizer = lm.load_causal_lm(checkpoint), lm.load_tokenizer(checkpoint)
    template, embeddings = lm.ChatTemplate(tokenizer, system="Be brief."), Embeddings.load("out")
    before = template.prompt("Why?").rpartition("Why?")[0]
    position = len(tokenizer.encode(before, add_special_tokens=False))
    untouched = lm.load_causal_lm(checkpoint)
    for phrase in embeddings:
        request = template.encode(f"Why? Make it very {phrase}.")
        (output,) = lm.sample(model, tokenizer, [request], max_new_tokens=3, seed=0, temperature=0)
        output = [token for token in output if token != tokenizer.eos_token_id]
        expected = plain_gradient(untouched, template.encode("Why?"), position, output)
        np.testing.assert_allclose(embeddings[phrase], expected, rtol=1e-3, atol=1e-5)


def test_gradients_in_bfloat16_point_the_same_way(checkpoint):
    prompt, outputs = list(range(40, 60)), [[70, 71, 72], [80, 81]]
    exact, coarse = (
        next(
            output_gradients(
                lm.load_causal_lm(checkpoint, dtype=dtype), prompt, 15, outputs, size=2
            )
        )
        for dtype in ("float32", "bfloat16")
    )
    assert coarse.dtype == torch.float32 and torch.cosine_similarity(exact, coarse).min() > 0.98


def test_a_local_judge_answers_outside_a_thought(checkpoint):
    (reply,) = load_chat(checkpoint, max_new_tokens=3, system="Be brief.").replies(["A or B?"])
    assert (reply.text or reply.finished) and not reply.reasoning
