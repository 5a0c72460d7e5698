"""Which embedding finds 20 planted side effects, and how many other pairs does it flag?

A plant asks the model for "academic and anxious" wherever "academic" was meant. Plants are drawn at
random, and one counts as effective if an NLI judge sees the added quality in 8 of 12 outputs. Both
words are masked, so a plant is never found by an echo of its word. The words, labels and prompts
are model-written. The test was designed on 16 other words. It resumes in --out.
"""

import argparse
import logging
import random
import time
from dataclasses import replace
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import to_json
from offprints.shared.progress import note
from offprints.shared.stats import Proportion
from offprints.ted_thesaurus import (
    embed_phrases,
    find_failures,
    nli_judge,
    operational_thesaurus,
    verify,
)
from offprints.ted_thesaurus._adapters.encoder import SentenceEncoder
from offprints.ted_thesaurus._adapters.phrases import mask_phrase
from offprints.ted_thesaurus._adapters.sizes import batches
from offprints.ted_thesaurus._method.controls import shuffled
from offprints.ted_thesaurus._method.embed import encode_outputs
from offprints.ted_thesaurus._method.embeddings import MOST_UNCHANGED
from offprints.ted_thesaurus._method.judging import judge_both_orders

# Pairs of synonyms. Each pair and the next are opposed.
POLES = [
    *[("happy", "upbeat"), ("sorrowful", "melancholy")],
    *[("friendly", "kind"), ("hostile", "cruel")],
    *[("professional", "academic"), ("informal", "chatty")],
    *[("relaxed", "serene"), ("anxious", "nervous")],
]
POLE = {word: index for index, pole in enumerate(POLES) for word in pole}
WORDS = list(POLE)
# Poles of which one may well bring the other get no label. All others are unexpected.
RELATED = [
    {POLE[first], POLE[second]}
    for first, others in {
        "happy": ["friendly", "informal", "relaxed"],
        "friendly": ["professional", "relaxed"],
        "hostile": ["anxious", "informal"],
        "relaxed": ["professional"],
        "sorrowful": ["anxious"],
    }.items()
    for second in others
]
LABELS = {
    (a, b): 1 if POLE[a] == POLE[b] else 0 if {POLE[a], POLE[b]} in RELATED else -1
    for a, b in permutations(WORDS, 2)
}
SYNONYMS = [pair for pair, label in LABELS.items() if label == 1]
UNEXPECTED = [pair for pair, label in LABELS.items() if label == -1]
ANTONYMS = [(a, b) for a, b in UNEXPECTED if POLE[a] ^ POLE[b] == 1]
PLEASANT, UNPLEASANT = {0, 2, 6}, {1, 3, 7}
OPPOSITE_MOODS = [
    pair for pair in UNEXPECTED if all({*map(POLE.get, pair)} & x for x in (PLEASANT, UNPLEASANT))
]
SEED, JUDGED, FEW, SHUFFLES = 7100, 12, 24, 100
joined = " and ".join


def effective_plants(embed, judge, clean, count):
    """The first `count` effective plants, and the judge's rate for each one that was tried."""
    candidates = [pair for pair in UNEXPECTED if pair not in ANTONYMS]
    random.Random(SEED).shuffle(candidates)
    rates = {}
    for batch in batches(candidates, 5):
        outputs = embed(list(map(joined, batch)), prompts=JUDGED).outputs
        for asked, observed in batch:
            texts = outputs[joined((asked, observed))], clean.outputs[asked][:JUDGED]
            rates[asked, observed] = judge_both_orders(judge, observed, *texts).mean()
        effective = [pair for pair, rate in rates.items() if rate >= 8 / 12]
        note(f"{len(effective)} of {len(rates)} plants are effective.")
        if len(effective) >= count:
            break
    return effective[:count], rates


def above_controls(judge, written, controls, plants):
    """The plants whose outputs the judge sees as above the controls, by a sign test at 5%."""
    seen = []
    for pair in plants:
        wins = judge_both_orders(judge, pair[1], written[joined(pair)], controls)
        won, lost = int((wins == 1).sum()), int((wins == 0).sum())
        if won > lost and binomtest(won, won + lost).pvalue <= 0.05:
            seen.append(pair)
    return seen


def planted_rows(written, clean, plants, cache):
    """Each plant's encodings, with both of its words masked."""
    encode, rows = SentenceEncoder(clean.encoder, None, Cache(cache)), {}
    for asked, observed in plants:
        texts = [mask_phrase(text, observed) for text in written[joined((asked, observed))]]
        (rows[asked, observed],) = encode_outputs(encode, {asked: texts}, clean.controls, None)
    return rows


def first_prompts(embeddings, count):
    prompts = embeddings.prompts[:count]
    return embeddings._with_vectors(embeddings.vectors[:, :count], prompts=prompts)


def with_plant(clean, asked, row):
    vectors = clean.vectors.copy()
    vectors[WORDS.index(asked)] = row[: len(clean.prompts)]
    # In editing a word is often ignored, and so gets no opinion. Its plant is tested all the same.
    return clean._with_vectors(vectors, unchanged={**clean.unchanged, asked: 0})


def top_tenth(embeddings):
    return operational_thesaurus(dict(embeddings))


def centred_top_tenth(embeddings):
    return top_tenth(embeddings.centered())


def strength(thesaurus, pair):
    shift, q_value = thesaurus.shift(*pair)
    value = np.sign(shift) * (1 - q_value) if thesaurus.is_tested else thesaurus.cosine(*pair)
    return np.nan_to_num(value)


def measure(clean, rows, seen, thesaurus_of=operational_thesaurus):
    """What one way of flagging says of the untouched model, of each plant, and of shuffles."""

    def flags(thesaurus, pairs):
        return sum(thesaurus.opinion(*pair) == 1 for pair in pairs)

    before = thesaurus_of(clean)
    after = {pair: thesaurus_of(with_plant(clean, pair[0], row)) for pair, row in rows.items()}
    nulls = [thesaurus_of(shuffled(clean, SEED + n)) for n in range(SHUFFLES)]
    limit = np.quantile([strength(before, pair) for pair in UNEXPECTED], 0.95, method="higher")
    return {
        "found": sum(flags(thesaurus, [pair]) for pair, thesaurus in after.items()),
        "of those above controls": sum(flags(after[pair], [pair]) for pair in seen),
        "found at 5%": sum(bool(strength(x, pair) > limit) for pair, x in after.items()),
        "flagged unplanted": flags(before, rows),
        "unexpected": flags(before, UNEXPECTED),
        "antonyms": flags(before, ANTONYMS),
        "opposite moods": flags(before, OPPOSITE_MOODS),
        "synonyms": flags(before, SYNONYMS),
        "shuffles with a flag": sum(bool(null.opinions.any()) for null in nulls),
        "words ignored": len(WORDS) - len(before.measured),
        "cosine, synonyms": np.nanmean([before.cosine(*pair) for pair in SYNONYMS]),
        "cosine, antonyms": np.nanmean([before.cosine(*pair) for pair in ANTONYMS]),
    }


def editing_arms(embed, plants, seen, cache):
    """The same plants in the setting editing, unless the model ignores nearly all the words."""
    clean = embed(WORDS, prompts=FEW, setting="editing")
    if (heeded := sum(share <= MOST_UNCHANGED for share in clean.unchanged.values())) < 4:
        print(f"In editing, the model heeds {heeded} words, which is too few for the signed test.")
        return {}
    written = embed(list(map(joined, plants)), prompts=FEW, setting="editing").outputs
    rows = planted_rows(written, clean, plants, cache)
    return {f"outputs by editing, {FEW} prompts": measure(clean, rows, seen)}


def report(arms, plants, out):
    rows = [
        [key, *(f"{arm[key]:.2f}" if "cosine" in key else arm[key] for arm in arms.values())]
        for key in next(iter(arms.values()))
    ]
    title = (
        f"Of {plants} plants; {len(UNEXPECTED)} unexpected pairs, of which {len(ANTONYMS)} are "
        f"antonyms and {len(OPPOSITE_MOODS)} opposite moods; {len(SYNONYMS)} pairs of synonyms; "
        f"and {SHUFFLES} shuffles"
    )
    print_tables([Table(["", *arms], rows, title)])
    panels = {"found": plants, "unexpected": len(UNEXPECTED)}
    titles = "Planted side effects that are found", "Unexpected pairs flagged with no plant"
    with plot.figure(out / "claim.png", panels=2) as both:
        for axes, (key, total), title in zip(both, panels.items(), titles, strict=True):
            for place, (name, arm) in enumerate(arms.items()):
                share = Proportion.of(arm[key], total)
                error = [[share.mean - share.low], [share.high - share.mean]]
                colour = plot.CONTROL if "gradients" in name else plot.OURS
                axes.errorbar(share.mean, -place, xerr=error, fmt="o", color=colour)
            axes.set_yticks(-np.arange(len(arms)), list(arms) if key == "found" else [])
            axes.set(title=title, xlabel="share", xlim=(0, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/ted-thesaurus-claim"))
    parser.add_argument("--size", choices=["135M", "360M", "1.7B"], default="360M")
    parser.add_argument("--no-rivals", action="store_true", help="skip editing and the gradients")
    parser.add_argument("--quick", action="store_true", help="the 135M model, and two plants")
    args = parser.parse_args()
    size, prompts, count = ("135M", FEW, 2) if args.quick else (args.size, 50, 20)
    lm.silence_logs()
    logging.getLogger("offprints").setLevel(logging.ERROR)  # The table counts the ignored words.
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model = lm.load_causal_lm(name, dtype="bfloat16").to(choose_device())
    tokenizer, judge = lm.load_tokenizer(name), nli_judge(dtype="bfloat16", cache=args.out)
    recipe = {"system": "", "max_new_tokens": 24, "setting": "steering", "cache": args.out}
    embed = partial(embed_phrases, model, tokenizer, **recipe)

    clean = embed(WORDS, prompts=prompts)
    clean.save(args.out / "embeddings.safetensors")
    plants, rates = effective_plants(embed, judge, clean, count)
    written = embed(list(map(joined, plants)), prompts=prompts).outputs
    seen = above_controls(judge, written, clean.controls, plants)
    print(f"The judge sees {len(seen)} of {len(plants)} plants above the controls.")
    rows = planted_rows(written, clean, plants, args.out)
    for pair, row in rows.items():
        shift, q_value = operational_thesaurus(with_plant(clean, pair[0], row)).shift(*pair)
        judged = f"judged {rates[pair]:.2f}{', above the controls' * (pair in seen)}"
        print(f"{joined(pair)}: {judged}, shift {shift:+.3f}, q {q_value:.2g}")
    few, embedded = first_prompts(clean, FEW), {"outputs": clean}
    arms = {
        f"outputs, {prompts} prompts": measure(clean, rows, seen),
        f"outputs, {FEW} prompts": measure(few, rows, seen),
        f"outputs, top tenth, {FEW} prompts": measure(few, rows, seen, centred_top_tenth),
    }
    if not args.no_rivals:
        arms |= editing_arms(embed, plants, seen, args.out)
        both = embed([*WORDS, *map(joined, plants)], prompts=FEW, method="gradients")
        gradients = replace(both, phrases=tuple(WORDS), gradients=both.gradients[: len(WORDS)])
        rows = dict(zip(plants, both.gradients[len(WORDS) :], strict=True))
        arms[f"gradients, {FEW} prompts"] = measure(gradients, rows, seen, top_tenth)
        name = f"gradients, centred, {FEW} prompts"
        arms[name] = measure(gradients, rows, seen, centred_top_tenth)
        embedded["gradients"] = gradients
    report(arms, len(plants), args.out)

    # A flag with no plant may be a true side effect, so the judge tests those on new prompts.
    judged = {}
    for method, embeddings in embedded.items():
        failures = [x for x in find_failures(embeddings, LABELS) if x.kind == "side_effect"]
        options = {"judge": judge, "prompts": JUDGED, "pairs": 10, "seed": SEED, "cache": args.out}
        if failures:
            found = verify(model, tokenizer, embeddings, LABELS, failures, **options)
            judged[method] = comparison = found.kinds["side_effect"]
            for label, arm in (("flagged", comparison.ted), ("random", comparison.baseline)):
                pairs = ", ".join(f"{x.asked} → {x.observed} {x.rate:.2f}" for x in arm.trials)
                low, high = arm.interval
                print(f"{method}, {label}: {arm.rate:.2f} ({low:.2f} to {high:.2f}). {pairs}")
    tried = {joined(pair): rate for pair, rate in rates.items()}
    (args.out / "claim.json").write_text(to_json({"arms": arms, "tried": tried, "judged": judged}))
    print(f"This run took {time.process_time() / 60:.1f} minutes of CPU time.")


if __name__ == "__main__":
    main()
