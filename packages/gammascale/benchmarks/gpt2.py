"""Move a stock GPT-2's tuned AdamW learning rate to other γ.

    python benchmarks/gpt2.py --text FILE

FILE is any long text, such as Tiny Shakespeare. The model predicts its characters.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

from offprints.gammascale import GammaScaled, Recipe, scale_lr, sweep
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.stats import Estimate

CONTEXT, STEPS, BATCH, HELD_OUT = 32, 200, 8, 256
TUNING_SEED, SEEDS, GAMMAS = 100, range(3), (0.01, 0.1, 10, 100)


def build(vocabulary):
    sizes = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **tokens, use_cache=False))


def held_out_loss(rows, seed, lr, gamma=None):
    """Train with AdamW, and without the wrapper if `gamma` is None."""
    torch.manual_seed(seed)
    model = build(int(rows.max()) + 1)
    model = GammaScaled(model, gamma=gamma, keep_output=True) if gamma else model
    optimizer = torch.optim.AdamW(model.parameters(), lr, eps=1e-8 / (gamma or 1))

    def loss(batch):
        output = model(batch[:, :-1])
        return cross_entropy((output if gamma else output.logits).mT, batch[:, 1:])

    for chosen in torch.randint(len(rows) - HELD_OUT, (STEPS, BATCH)):
        optimizer.zero_grad()
        loss(rows[chosen]).backward()
        optimizer.step()
    with torch.no_grad():
        return loss(rows[-HELD_OUT:]).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True)
    torch.set_num_threads(1)
    text = torch.tensor(list(parser.parse_args().text.read_bytes()))
    characters, ids = text.unique(return_inverse=True)
    rows = ids.unfold(0, CONTEXT + 1, CONTEXT)
    tuned = min((1e-3, 3e-3, 1e-2, 3e-2), key=lambda lr: held_out_loss(rows, TUNING_SEED, lr))

    def over_seeds(lr, gamma):
        return f"{Estimate.of([held_out_loss(rows, seed, lr, gamma) for seed in SEEDS]):.3f}"

    lines = [["plain", f"{tuned:g}", over_seeds(tuned, None)]]
    lines.append(["1", f"{tuned:g}", over_seeds(tuned, 1)])
    for gamma in GAMMAS:
        lr = scale_lr(tuned, gamma=gamma, depth=2, optimizer="adam")
        losses = [over_seeds(rate, gamma) for rate in (lr, tuned, lr / 3, lr * 3)]
        lines.append([f"{gamma:g}", f"{lr:.2g}", *losses])
    header = "γ", "scaled η", "held-out loss", "unscaled η", "a third of scaled", "three times"
    print_tables([Table(header, lines)])
    portrait = sweep(
        lambda: build(len(characters)),
        (rows[:, :-1], rows[:, 1:]),
        recipe=Recipe(
            loss="cross-entropy", optimizer="adam", single_rate=True, steps=STEPS, batch_size=BATCH
        ),
        gammas=(1e-4, 1e-3, 1e-2, 3, 10, 30),
        rich_above=3,
        max_loss=3.25,
        seeds=[0],
    )
    print(f"{len(portrait.cells)} runs: lazy exponent {portrait.lazy}, rich {portrait.rich}")


if __name__ == "__main__":
    main()
