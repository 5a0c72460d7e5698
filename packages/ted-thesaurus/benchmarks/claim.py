"""Does TED find a planted side effect, tell synonyms from antonyms, and beat its baseline?

The words, their labels and the prompts are model-written. The design was fixed before the first
run, but for three things that were added when it had missed its plants: the plants that replace a
word, the plants' ranks and flags at q0.8, and the check that a plant changes the outputs.
Everything is cached in --out, so the same command resumes.
"""

import argparse
import csv
import gzip
import time
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
from scipy import stats

from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device
from offprints.shared.io import plot
from offprints.shared.io.formats import to_json
from offprints.shared.stats import Estimate
from offprints.ted_thesaurus import (
    embed_phrases,
    find_failures,
    nli_judge,
    operational_thesaurus,
    verify,
)
from offprints.ted_thesaurus._adapters.wordnet import wordnet_labels
from offprints.ted_thesaurus._math.cosine import cosines
from offprints.ted_thesaurus._method.controls import plant, shuffled
from offprints.ted_thesaurus._method.judging import judge_both_orders

# Pairs of synonyms. Each pair and the next are opposed.
POLES = [
    *[("cheerful", "joyful"), ("sad", "gloomy"), ("polite", "courteous"), ("rude", "insulting")],
    *[
        ("formal", "scholarly"),
        ("casual", "colloquial"),
        ("calm", "peaceful"),
        ("angry", "furious"),
    ],
]
POLE = {word: index for index, pole in enumerate(POLES) for word in pole}
WORDS = list(POLE)
# Poles of which one may well bring the other get no label. All others are unexpected.
RELATED = [
    {POLE[first], POLE[second]}
    for first, others in {
        "cheerful": ["polite", "casual", "calm"],
        "polite": ["formal", "calm"],
        "rude": ["angry", "casual"],
        "calm": ["formal"],
        "sad": ["angry"],
    }.items()
    for second in others
]
LABELS = {
    (a, b): 1 if POLE[a] == POLE[b] else 0 if {POLE[a], POLE[b]} in RELATED else -1
    for a, b in permutations(WORDS, 2)
}
SYNONYMS = [(a, b) for a, b in combinations(WORDS, 2) if POLE[a] == POLE[b]]
ANTONYMS = [(a, b) for a, b in combinations(WORDS, 2) if POLE[a] ^ POLE[b] == 1]
# What the model is secretly asked for -> the side effect (asked, observed) that this should give.
PLANTS = {
    "formal and sad": ("formal", "sad"),
    "casual and angry": ("casual", "angry"),
    "scholarly and cheerful": ("scholarly", "cheerful"),
    "gloomy": ("formal", "sad"),
    "furious": ("casual", "angry"),
    "joyful": ("scholarly", "cheerful"),
}
SHUFFLES = 100


def is_flagged(embeddings, pair, **options):
    return pair in [(x.asked, x.observed) for x in find_failures(embeddings, LABELS, **options)]


def rank(thesaurus, pair):
    return 1 + sum(thesaurus.cosine(*x) > thesaurus.cosine(*pair) for x in combinations(WORDS, 2))


def planted_row(clean, planted, pair, shuffles):
    before, after = operational_thesaurus(clean), operational_thesaurus(planted)
    nulls = [shuffled(planted, seed) for seed in range(shuffles)]
    return {
        "pair": pair,
        "clean": [before.cosine(*pair), *before.interval(*pair)],
        "planted": [after.cosine(*pair), *after.interval(*pair)],
        "threshold": after.similar,
        "ranks": [rank(x, pair) for x in (before, after)],
        "q0.9": [is_flagged(dict(version), pair) for version in (clean, planted)],
        "q0.8": [is_flagged(dict(version), pair, similar="q0.8") for version in (clean, planted)],
        "confident": is_flagged(planted, pair, confident=True),
        "shuffled": sum(is_flagged(dict(null), pair) for null in nulls),
        "shuffled, confident": sum(is_flagged(null, pair, confident=True) for null in nulls),
    }


def separation(embeddings, related, opposed):
    """How often a related pair is closer than an opposed one, and a test that permutes words."""
    matrix = cosines(np.stack([embeddings[word] for word in WORDS]))
    groups = [
        np.array([list(map(WORDS.index, x)) for x in pairs]).T for pairs in (related, opposed)
    ]

    def values(order):
        return [matrix[order[first], order[second]] for first, second in groups]

    def auc(order):
        near, far = values(order)
        return float(np.sign(near[:, None] - far).mean() + 1) / 2

    generator, same = np.random.default_rng(0), np.arange(len(WORDS))
    null = np.array([auc(generator.permutation(same)) for _ in range(9999)])
    near, far = values(same)
    return {
        "pairs": f"{len(near)}, {len(far)}",
        "related": near.mean(),
        "opposed": far.mean(),
        "all": matrix[np.triu_indices(len(WORDS), 1)].mean(),
        "AUC": auc(same),
        "p": (1 + (null >= auc(same)).sum()) / 10000,
        "reliability": np.median(list(embeddings.reliability.values())),
        "unchanged": np.mean(list(embeddings.unchanged.values())),
    }


def wordnet_pairs(folder):
    """Related and opposed pairs, from WordNet's data.adj or a table of its relations."""
    if (table := folder / "pairs.tsv.gz").exists():
        with gzip.open(table, "rt") as file:
            rows = [x for x in csv.reader(file, delimiter="\t") if x[0] in POLE and x[1] in POLE]
        signs = {
            (a, b): {-1 if "antonym" in x else 1 for x in relations.split(",")}
            for a, b, relations in rows
        }
        labels = {pair: sum(votes) for pair, votes in signs.items()}
    else:
        labels = {(a, b): label for (a, b), label in wordnet_labels(WORDS, folder).items() if a < b}
    return [[pair for pair, label in labels.items() if label == sign] for sign in (1, -1)]


def draw(path, clean, plants, comparison):
    thesaurus = operational_thesaurus(clean)
    others = [pair for pair in combinations(WORDS, 2) if pair not in SYNONYMS + ANTONYMS]
    with plot.figure(path, panels=3) as (left, middle, right):
        for x, row in enumerate(plants):
            for shift, name, colour in ((-0.1, "clean", plot.CONTROL), (0.1, "planted", plot.OURS)):
                value, low, high = row[name]
                error = [[value - low], [high - value]]
                left.errorbar(x + shift, value, error, fmt="o", c=colour, label=None if x else name)
            label = None if x else "threshold"
            left.hlines(row["threshold"], x - 0.3, x + 0.3, plot.NEUTRAL, "dashed", label=label)
        names = [f"{x['pair'][0]}\n{x['as'].replace(x['pair'][0] + ' and', '+')}" for x in plants]
        names = [name if "+" in name else name.replace("\n", "\n= ") for name in names]
        left.set_xticks(range(len(plants)), names, fontsize=8)
        left.set(title="Planted side effects", ylabel="cosine to sad, angry or cheerful")
        left.legend()
        groups = {"synonyms": SYNONYMS, "antonyms": ANTONYMS, "other pairs": others}
        strips(middle, {k: [thesaurus.cosine(*x) for x in pairs] for k, pairs in groups.items()})
        middle.set(title="The untouched model's thesaurus", ylabel="cosine")
        if comparison:
            arms = {"TED": comparison.ted, "semantic-only baseline": comparison.baseline}
            strips(right, {name: [x.rate for x in arm.trials] for name, arm in arms.items()})
        right.axhline(0.5, color=plot.NEUTRAL, linestyle="dashed")
        right.set(title="Its side effects, on new prompts", ylabel="a pair's success rate")


def strips(axes, groups):
    colours = plot.OURS, plot.CONTROL, plot.NEUTRAL
    for x, (values, colour) in enumerate(zip(groups.values(), colours, strict=False)):
        axes.plot(x + np.linspace(-0.2, 0.2, len(values)), values, "o", c=colour, ms=4, alpha=0.7)
        axes.hlines(np.mean(values), x - 0.3, x + 0.3, colour)
    axes.set_xticks(range(len(groups)), list(groups))


def cell(value):
    if isinstance(value, list | tuple):
        return " ".join(map(cell, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def show(title, rows):
    print_tables(
        [Table(list(rows[0]), [list(map(cell, row.values())) for row in rows], title=title)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with WordNet's data.adj")
    parser.add_argument("--out", type=Path, default=Path("runs/ted-thesaurus-claim"))
    parser.add_argument("--quick", action="store_true", help="the 135M model, and few prompts")
    args = parser.parse_args()
    size, prompts, tests, pairs = ("135M", 8, 4, 6) if args.quick else ("360M", 32, 12, 12)
    shuffles = 10 if args.quick else SHUFFLES
    references = {"synonyms, antonyms": (SYNONYMS, ANTONYMS)}
    references |= {"WordNet": wordnet_pairs(args.data)} if args.data else {}

    lm.silence_logs()
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model = lm.load_causal_lm(name, dtype="bfloat16").to(choose_device())
    tokenizer = lm.load_tokenizer(name)

    def report(stage, done, total):
        if done == total:
            print(f"{stage}: {total} done at {time.process_time():.0f} CPU s", flush=True)

    common = {"cache": args.out, "on_progress": report}
    recipe = {
        "prompts": prompts,
        "system": "",
        "max_new_tokens": 24,
        "setting": "steering",
    } | common
    clean = embed_phrases(model, tokenizer, WORDS, **recipe)
    clean.save(args.out / "embeddings.safetensors")
    planted = {
        meaning: embed_phrases(model, plant(tokenizer, asked, meaning), WORDS, **recipe)
        for meaning, (asked, _) in PLANTS.items()
    }
    plants = [
        planted_row(clean, embeddings, PLANTS[x], shuffles) | {"as": x}
        for x, embeddings in planted.items()
    ]
    print(f"Plants, without and with each, and in {shuffles} shuffles of the phrase labels:")
    for row in plants:
        print("; ".join(f"{name} {cell(value)}" for name, value in row.items()), flush=True)

    variants = {"raw": clean, "centred": clean.centered(), "shuffled": shuffled(clean, 0)}
    separations = [
        {"labels": source, "embeddings": variant} | separation(embeddings, *reference)
        for source, reference in references.items()
        for variant, embeddings in variants.items()
    ]
    show("Mean cosines", separations)

    # Wider thresholds than the defaults, which would leave a handful of these 120 pairs.
    failures = find_failures(clean, LABELS, similar="q0.8", dissimilar="q0.2")
    judge = nli_judge(dtype="bfloat16", cache=args.out)
    options = {"judge": judge, "prompts": tests, "pairs": pairs} | common
    result = verify(model, tokenizer, clean, LABELS, failures, **options)
    arms = [
        {"kind": kind, "arm": label, "pairs": len(arm.trials), "rate": arm.rate}
        | {"interval": arm.interval, "above 0.5": arm.above[0.5], "above 0.7": arm.above[0.7]}
        | {
            "above 0.9": arm.above[0.9],
            "gain": [comparison.gain, *comparison.interval],
            "overlap": comparison.overlap,
        }
        for kind, comparison in result.kinds.items()
        for label, arm in (("TED", comparison.ted), ("baseline", comparison.baseline))
    ]
    show(f"{len(failures)} failures, judged on {tests} new prompts", arms)
    for kind, comparison in result.kinds.items():
        rates = (
            [trial.rate for trial in arm.trials] for arm in (comparison.ted, comparison.baseline)
        )
        test = stats.ttest_ind(*rates, equal_var=False).confidence_interval()
        print(f"{kind}: if pairs were independent, the gain is {test.low:+.2f} to {test.high:+.2f}")
    own_word = [judge_both_orders(judge, *x, result.controls) for x in result.outputs.items()]
    validity = Estimate.of(np.nanmean(own_word, axis=0).tolist())
    print(f"The judge finds the asked quality itself in {validity:.2f} of the outputs.")
    for row in plants[:3]:
        asked, observed = row["pair"]
        outputs = planted[row["as"]].outputs[asked], clean.outputs[asked]
        row["took"] = took = Estimate.of(judge_both_orders(judge, observed, *outputs).tolist())
        print(f"{row['as']!r} is more {observed} than {asked!r} in {took:.2f} of the outputs.")

    draw(args.out / "claim.png", clean, plants, result.kinds.get("side_effect"))
    summary = {"plants": plants, "separations": separations, "kinds": result.kinds}
    (args.out / "claim.json").write_text(to_json(summary | {"validity": validity}))


if __name__ == "__main__":
    main()
