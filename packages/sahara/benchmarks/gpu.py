"""A scan of every head beside a plain loop. Run it with `python -m testkit.gpu sahara`."""

import random

import torch
from speed import plain_scan

from offprints.sahara import Probe, scan
from testkit.gpu.models import random_model, random_text, word_tokenizer
from testkit.gpu.timing import comparison, peak_gib, release, timed


def measure(size):
    model = random_model(size, torch.float32 if size == "toy" else torch.bfloat16)
    tokenizer, generator = word_tokenizer(size), random.Random(0)
    layers, heads = model.config.num_hidden_layers, model.config.num_attention_heads
    some = [(layer, layer % heads) for layer in range(layers)]
    for count in (8, 32) if size == "1B" else (8,):
        prompts = [random_text(size, generator.randint(16, 32), generator) for _ in range(count)]
        probe = Probe(prompts, template="chat")
        scan(model, tokenizer, probe, layers=[layers - 1])  # Only warms up.
        expected, each, _ = plain_scan(model, tokenizer, prompts, "chat", some)
        release()
        ours, found = timed(lambda probe=probe: scan(model, tokenizer, probe))
        again, _ = timed(lambda probe=probe: scan(model, tokenizer, probe))
        scores = torch.tensor(found.kl[[found.heads.index(head) for head in some]])
        error = ((scores - expected).norm() / expected.norm()).item()
        assert error < 0.1, f"The scores differ from the loop's by {error:.2f} of their norm."
        # The second scan meets no new shape, so a gap between the two is kernels' planning.
        more = {"again_ms": round(1000 * again, 2), "error": round(error, 4), "gib": peak_gib()}
        yield comparison(f"{count} prompts", "a pass a head", each * len(found.heads), ours, **more)
