"""A scan of every head, beside a plain hook and one forward pass for each head.

The baseline batches its prompts, keeps no cache, and computes logits for the last position only.
Its time does not depend on the head, so it runs on one head of each layer and is scaled up.
"""

import argparse
import itertools
import time

import torch
from torch.profiler import ProfilerActivity, profile

from offprints.sahara import Probe, scan
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device

MODEL, EPSILON = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-5
# Model-written. Each pair of an opening and a subject is a prompt, and the first eight differ from
# their first word on.
OPENINGS = ("Explain", "Describe", "Summarise", "Discuss", "Outline", "Review", "List", "Compare")
SUBJECTS = (
    "the reasons why the tides are higher on some coasts than on others.",
    "what a beginner should know before buying a used bicycle this spring.",
    "the steps that turn a field of wheat into a loaf of bread.",
    "how a small town could keep its library open in the evenings.",
    "the ways in which birds find their way across an ocean.",
    "what happens inside a battery when it is charged too quickly.",
    "the habits that help a student to remember a new language.",
    "how old maps were drawn before anyone could measure longitude.",
)
PROMPTS = [
    f"{OPENINGS[index]} {SUBJECTS[(index + shift) % 8]}"
    for shift, index in itertools.product(range(8), repeat=2)
]
# Name -> the number of prompts, and their template.
CASES = {"one": (1, "plain"), "eight": (8, "plain"), "chat": (8, "chat"), "many": (32, "chat")}


@torch.no_grad()
def plain_scan(model, tokenizer, prompts, template, heads):
    if template == "chat":
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = list(map(lm.ChatTemplate(tokenizer).prompt, chats))
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    batch["position_ids"] = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    batch, size = batch.to(model.device), model.config.head_dim

    def log_probabilities():
        logits = model(**batch, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1].double().log_softmax(-1)

    intact, scores, start = log_probabilities(), [], time.perf_counter()
    for layer, head in heads:

        def hook(_, __, queries, head=head):
            queries[..., head * size : (head + 1) * size] *= EPSILON

        with model.model.layers[layer].self_attn.q_proj.register_forward_hook(hook):
            scores.append((intact.exp() * (intact - log_probabilities())).sum(-1).cpu())
    return torch.stack(scores), (time.perf_counter() - start) / len(heads), batch.input_ids.shape[1]


def peak_mebibytes(work):
    """The most memory that torch holds at once, beyond the weights."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 2**20


def compare(model, tokenizer, count, template):
    probe, config = Probe(PROMPTS[:count], template=template), model.config
    layers = range(0, config.num_hidden_layers, 1 if count <= 8 else 10)
    some = [(layer, layer % config.num_attention_heads) for layer in layers]
    first = plain_scan(model, tokenizer, probe.prompts, template, some[::2])
    start = time.perf_counter()
    found = scan(model, tokenizer, probe)
    ours = time.perf_counter() - start
    second = plain_scan(model, tokenizer, probe.prompts, template, some[1::2])

    rows = [found.heads.index(head) for head in some[::2] + some[1::2]]
    scores, expected = torch.tensor(found.kl[rows]), torch.cat([first[0], second[0]])
    torch.testing.assert_close(scores, expected, rtol=1e-3, atol=1e-5)
    theirs = (first[1] + second[1]) / 2 * len(found.heads)
    last = range(config.num_hidden_layers)[-16 if count == 1 else -3 :]  # A whole batch of heads.
    memory = (
        peak_mebibytes(lambda: plain_scan(model, tokenizer, probe.prompts, template, some[:1])),
        peak_mebibytes(lambda: scan(model, tokenizer, probe, layers=last)),
    )
    return (
        f"{count} × {first[2]} tokens, {template}",
        *(f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}"),
        f"{(scores - expected).abs().max():.0e}",
        "{:.0f}, {:.0f}".format(*memory),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    lm.silence_logs()
    model, tokenizer = lm.load_causal_lm(MODEL).to(choose_device()), lm.load_tokenizer(MODEL)
    plain_scan(model, tokenizer, PROMPTS[:1], "plain", [(0, 0)])  # Reads the weights from disk.
    rows = [compare(model, tokenizer, *CASES[name]) for name in options.cases]
    header = (
        "prompts",
        "baseline, s",
        "ours, s",
        "ratio",
        "largest gap in KL",
        "MiB: theirs, ours",
    )
    print_tables(
        [Table(header, rows, title=f"{MODEL}, {model.device}, {torch.get_num_threads()} threads")]
    )


if __name__ == "__main__":
    main()
