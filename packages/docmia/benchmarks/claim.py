"""Which score finds the training invoices of a lightly tuned model, if some are hard to read?

The pages stay the same, so that their residuals are computed once. Each seed splits them anew.
The shadow models know no split, so the same four serve all targets. The target whose text layers
were all trained is also scored against two that were trained as it was. Nothing was tuned on these
pages or splits. The same command resumes.
"""

import argparse
import random
import statistics
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from overfitted import split
from scipy import stats

from offprints.docmia import Audit, audit, invoices
from offprints.docmia._adapters.final_layers import find_final_layers
from offprints.docmia._adapters.load import load_processor, open_checkpoint
from offprints.docmia._adapters.local_model import DocQAModel
from offprints.docmia._adapters.paths import ResidualStore
from offprints.docmia._adapters.residuals import ResidualCache
from offprints.docmia._cli.demo import MODEL, train_shadows, trained, with_shadows
from offprints.docmia._math.log_odds import mean_log_odds
from offprints.docmia._math.trace import answer_loss
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.progress import note

FIRST_SEED = 7000
# The first arm's first split is traced to its end. The others take one step, which gives the rest.
TRACED, OTHER, WHOLE, UNTUNED = "as the shadows", "another recipe", "all text layers", "untuned"
ALIKE = "shadows too"
RECIPES = {
    TRACED: {"epochs": 3, "learning_rate": 3e-4},
    OTHER: {"epochs": 2, "learning_rate": 1e-3},
}
OURS, BASELINES = "odds-calibrated", ("loss-ta", "min-k++")
SCORES = (OURS, *BASELINES, "docmia", "docmia-signed")


def train_text_layers(model, processor, documents, cache, seed):
    """Train all the language model's layers in place, on the pages' cached embeddings."""
    qa_model, final = DocQAModel(model, processor, None, 64), find_final_layers(model)
    store, examples, pages = ResidualStore(qa_model, final, cache), {}, {}
    for document in documents:
        examples[document.name] = qa_model.encode(document)
        with store.open(examples[document.name]) as path:
            pages[document.name] = path.residual_cache._tensors["page"]
    layers = model.requires_grad_(False).model.text_model.layers.requires_grad_()
    adam = torch.optim.Adam(layers.parameters(), lr=3e-5, fused=True)
    members = [document.name for document in documents if document.member]
    for epoch in range(2):
        for step, name in enumerate(random.Random(f"{seed} {epoch}").sample(members, len(members))):
            decoder = ResidualCache(qa_model, final, {"page": pages[name]})._decoder
            rows = decoder([(example, example.target[:-1]) for example in examples[name]])
            logits = final.head(final.hidden(torch.cat(rows))).split([*map(len, rows)])
            sum(map(answer_loss, logits, (x.target for x in examples[name]))).backward()
            if step % 4 == 3 or step + 1 == len(members):
                adam.step()
                adam.zero_grad()
    store = ResidualStore(qa_model, final, cache)  # The vision tower is as it was.
    for name, page in pages.items():
        with store.open(examples[name]) as path:
            path.residual_cache._tensors["page"] = page


def run_arm(arm, model, processor, documents, options):
    training = nullcontext()
    if arm in RECIPES:
        training = trained(model, processor, documents, **RECIPES[arm], **options)
    elif arm == WHOLE:
        model = open_checkpoint(MODEL).load()
        train_text_layers(model, processor, documents, **options)
    steps = 200 if (arm, options["seed"]) == (TRACED, FIRST_SEED) else 1
    with training:
        return audit(model, processor, documents, utility="forced", max_steps=steps, **options)


def text_layer_shadows(processor, pages, out):
    """The log-odds under two shadow models that split the pages, and train all text layers."""
    documents, odds = split(pages, FIRST_SEED + 100), []
    for number in range(2):
        if not (path := out / f"text-layer-shadow-{len(pages)}-{number}.json").exists():
            options = {"seed": FIRST_SEED + 100, "cache": out / "cache"}
            run_arm(WHOLE, None, processor, documents, options).save(path)
        probes = (document.probes for document in Audit.load(path).documents)
        odds.append([[mean_log_odds(x.log_probabilities) for x in row] for row in probes])
        documents = [replace(document, member=not document.member) for document in documents]
    return list(map(tuple, np.mean(odds, axis=0).tolist()))


def gain(audits, baseline):
    """Our AUROC minus a baseline's, as a mean over splits, with a paired bootstrap of the pages."""
    labels = [np.array([document.member for document in x.documents]) for x in audits]
    scores = [np.array([x.scores[OURS], x.scores[baseline]]) for x in audits]

    def difference(pages):
        found = []
        for member, pair in zip(labels, scores, strict=True):
            ours, theirs = stats.rankdata(pair[:, pages], axis=1)[:, member[pages]].mean(axis=1)
            found.append((ours - theirs) / (~member[pages]).sum())
        return np.mean(found)

    pages = np.arange(len(labels[0]))
    options = {"vectorized": False, "n_resamples": 2000, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap((pages,), difference, **options).confidence_interval
    return f"{difference(pages):+.3f} ({low:+.3f} to {high:+.3f})"


def report(results):
    def cell(arm, name, value):
        if name.startswith("docmia") and arm != TRACED:
            return "-"
        audits = results[arm][:1] if name.startswith("docmia") else results[arm]
        values = [value(result.metrics[name]) for result in audits]
        return f"{statistics.fmean(values):.2f} ({min(values):.2f}-{max(values):.2f})"

    for title, value in (
        ("AUROC", lambda metrics: metrics.auroc.value),
        ("TPR, FPR under 1%", lambda metrics: metrics.operating_points[0].tpr.value),
    ):
        rows = [[name, *(cell(arm, name, value) for arm in results)] for name in SCORES]
        print_tables([Table((title, *results), rows, title="Mean (least-most) over the splits")])
    rows = [[arm, *(gain(audits, x) for x in BASELINES)] for arm, audits in results.items()]
    print_tables([Table((f"Gain of {OURS}, 95% interval", *BASELINES), rows)])


def draw(path, results):
    colours = {OURS: plot.OURS, "loss-ta": plot.CONTROL, "min-k++": plot.OTHER}
    with plot.figure(path) as (axes,):
        axes.axhline(0.5, color=plot.NEUTRAL, linewidth=1, linestyle=":")
        for offset, (name, colour) in enumerate(colours.items()):
            points = [
                (place + 0.28 * (offset - 1) + 0.07 * (seed - 1), result.metrics[name].auroc)
                for place, audits in enumerate(results.values())
                for seed, result in enumerate(audits)
            ]
            places, areas = zip(*points, strict=True)
            lows, highs = [area.low for area in areas], [area.high for area in areas]
            axes.vlines(places, lows, highs, color=colour, linewidth=1)
            axes.plot(places, [area.value for area in areas], "o", color=colour, ms=4, label=name)
        axes.set_xticks(range(len(results)), [arm.replace(" ", "\n", 1) for arm in results])
        axes.grid(axis="x", visible=False)
        axes.set(ylabel="AUROC", title="Each split, with its 95% interval")
        axes.legend(loc="upper right")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/docmia-claim"), help="resumes")
    parser.add_argument("--quick", action="store_true", help="12 + 12 invoices, and one split")
    arguments = parser.parse_args()
    lm.silence_logs()
    model, processor = open_checkpoint(MODEL).load(), load_processor(MODEL, one_tile=True)
    pages = invoices(24 if arguments.quick else 210, seed=FIRST_SEED, max_blur=4.5)
    cache, saved = arguments.out / "cache", Cache(arguments.out / "shadows")
    if (shadows := saved.get(len(pages))) is None:
        shadows = train_shadows(model, processor, pages, seed=FIRST_SEED, cache=cache)
        saved.put(len(pages), shadows)
    results = {}
    for arm in (TRACED, OTHER, WHOLE, UNTUNED):
        splits = 3 if arm in RECIPES and not arguments.quick else 1
        for seed in range(FIRST_SEED, FIRST_SEED + splits):
            path = arguments.out / f"{arm.replace(' ', '-')}-{len(pages)}-{seed}.json"
            if not path.exists():
                options = {"seed": seed, "cache": cache}
                result = run_arm(arm, model, processor, split(pages, seed), options)
                with_shadows(result, list(map(tuple, shadows))).save(path)
            results.setdefault(arm, []).append(Audit.load(path))
            note(f"{arm}, seed {seed}: {results[arm][-1]}")
    untuned, shadows = results.pop(UNTUNED), text_layer_shadows(processor, pages, arguments.out)
    results |= {ALIKE: [with_shadows(results[WHOLE][0], shadows)], UNTUNED: untuned}
    report(results)
    draw(arguments.out / "claim.png", results)


if __name__ == "__main__":
    main()
