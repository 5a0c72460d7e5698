"""The demo: a small Llama learns English from the manual that comes with Python."""

from pydoc_data.topics import topics

from offprints.shared.progress import note, tracker

from ._pretraining import ADAM_MINI, ADAMW, Recipe, Run, pretrain

RECIPE = Recipe(width=128, layers=2, steps=600)
RATE = 1e-3  # The best for both optimisers in benchmarks/claim.py.


def compare(seed: int) -> list[Run]:
    """One run for each optimiser, from the same weights, on the same batches, at the same rate."""
    # The topics repeat one another, and a held-out line must not have been trained on.
    lines = (" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())
    text, runs = "\n".join(dict.fromkeys(lines)), []
    for name in (ADAMW, ADAM_MINI):
        note(f"Training with {name}.")
        with tracker(name) as progress:
            runs.append(pretrain(text, RECIPE, name, lr=RATE, seed=seed, progress=progress))
    return runs
