"""The example × layer table beside a plain loop. Run it with `python -m testkit.gpu geffect`."""

import random

import torch
from speed import sides_of

from offprints.geffect import g_effect
from offprints.geffect._method.bound_loss import RISK
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.gradients import gradient
from offprints.geffect._method.rows import read_rows
from testkit.gpu.models import random_model, random_text, word_tokenizer
from testkit.gpu.timing import comparison, median_seconds, peak_gib, release, timed


def measure(size):
    """To fit at 8B, the weights are bfloat16 and the first half of the blocks is frozen."""
    model = random_model(size, torch.bfloat16 if size == "8B" else torch.float32)
    if size == "8B":
        model.model.layers[:16].requires_grad_(False)
    tokenizer, generator = word_tokenizer(size), random.Random(0)
    rows = [
        {
            "question": random_text(size, generator.randint(10, 25), generator),
            "answer": random_text(size, generator.randint(20, 60), generator),
        }
        for _ in range(8 if size == "toy" else 32)
    ]
    examples = Encoder(model, tokenizer, "plain").encode_rows(read_rows(rows, "rows"))
    sides = sides_of(model, examples, gradient(model, RISK, examples[:1], 1)[1], 8)
    expected, found = sides["loop"](), sides["ghost"]()
    error = ((found - expected).norm() / expected.norm()).item()
    assert error < 0.05, f"The table differs from the loop's by {error:.2f} of its norm."
    seconds = [timed(sides[name])[0] for name in ("loop", "ghost")]
    yield comparison(f"table of {len(rows)} rows", "a pass a row", *seconds, error=round(error, 5))

    if size != "8B":
        one_pass = median_seconds(sides["training pass"], 1)
        del sides
        release()
        halves = rows[::2], rows[1::2]
        whole = timed(lambda: g_effect(model, tokenizer, *halves, template="plain"))[0]
        yield comparison("g_effect", "a training pass", one_pass, whole, gib=peak_gib())
