"""Which embedding finds 20 planted side effects, and how many other pairs does it flag?

A plant asks the model for "formal and sad" wherever "formal" was meant. Plants are drawn at random,
and one counts as effective if an NLI judge sees the added quality in 8 of 12 outputs. Both words
are masked, so a plant is never found by an echo of its word. The words, labels and prompts are
model-written. The test was designed on other plants and prompts. It resumes in --out.
"""

import argparse
import random
import time
from dataclasses import replace
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np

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
from offprints.ted_thesaurus._method.config import ENCODER
from offprints.ted_thesaurus._method.controls import shuffled
from offprints.ted_thesaurus._method.embed import encode_outputs
from offprints.ted_thesaurus._method.judging import judge_both_orders
from offprints.ted_thesaurus._method.prompts import choose_prompts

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
SYNONYMS = [pair for pair, label in LABELS.items() if label == 1]
UNEXPECTED = [pair for pair, label in LABELS.items() if label == -1]
ANTONYMS = [(a, b) for a, b in UNEXPECTED if POLE[a] ^ POLE[b] == 1]
SEED, JUDGED, FEW, SHUFFLES = 7000, 12, 24, 100
# The test was designed on the first 30 plants and 24 prompts, and `verify` takes 12 held-out ones.
DESIGN_PLANTS = 30
PROMPTS = [
    *choose_prompts(50, "steering", held_out=False)[24:],
    *choose_prompts(50, "steering", held_out=True)[JUDGED : JUDGED + 24],
]
joined = " and ".join


def effective_plants(embed, judge, clean, count):
    """The first `count` effective plants, and the judge's rate for each one that was tried."""
    candidates = [pair for pair in UNEXPECTED if pair not in ANTONYMS]
    random.Random(SEED).shuffle(candidates)
    rates = {}
    for batch in batches(candidates[DESIGN_PLANTS:], 5):
        outputs = embed(list(map(joined, batch)), prompts=PROMPTS[:JUDGED]).outputs
        for asked, observed in batch:
            texts = outputs[joined((asked, observed))], clean.outputs[asked][:JUDGED]
            rates[asked, observed] = judge_both_orders(judge, observed, *texts).mean()
        effective = [pair for pair, rate in rates.items() if rate >= 8 / 12]
        note(f"{len(effective)} of {len(rates)} plants are effective.")
        if len(effective) >= count:
            break
    return effective[:count], rates


def first_prompts(embeddings, count):
    prompts = embeddings.prompts[:count]
    return embeddings._with_vectors(embeddings.vectors[:, :count], prompts=prompts)


def with_plant(clean, asked, row):
    vectors = clean.vectors.copy()
    vectors[WORDS.index(asked)] = row[: len(clean.prompts)]
    return clean._with_vectors(vectors)


def top_tenth(embeddings):
    return operational_thesaurus(dict(embeddings))


def centred_top_tenth(embeddings):
    return top_tenth(embeddings.centered())


def strength(thesaurus, pair):
    shift, q_value = thesaurus.shift(*pair)
    return np.sign(shift) * (1 - q_value) if thesaurus.is_tested else thesaurus.cosine(*pair)


def measure(clean, rows, thesaurus_of=operational_thesaurus):
    """What one way of flagging says of the untouched model, of each plant, and of shuffles."""

    def flags(thesaurus, pairs):
        return sum(thesaurus.opinion(*pair) == 1 for pair in pairs)

    before = thesaurus_of(clean)
    after = {pair: thesaurus_of(with_plant(clean, pair[0], row)) for pair, row in rows.items()}
    nulls = [thesaurus_of(shuffled(clean, SEED + n)) for n in range(SHUFFLES)]
    limit = np.quantile([strength(before, pair) for pair in UNEXPECTED], 0.95, method="higher")
    return {
        "found": sum(flags(thesaurus, [pair]) for pair, thesaurus in after.items()),
        "found at 5%": sum(bool(strength(x, pair) > limit) for pair, x in after.items()),
        "flagged unplanted": flags(before, rows),
        "unexpected": flags(before, UNEXPECTED),
        "antonyms": flags(before, ANTONYMS),
        "synonyms": flags(before, SYNONYMS),
        "shuffles with a flag": sum(bool(null.opinions.any()) for null in nulls),
        "cosine, synonyms": np.mean([before.cosine(*pair) for pair in SYNONYMS]),
        "cosine, antonyms": np.mean([before.cosine(*pair) for pair in ANTONYMS]),
    }


def report(arms, plants, out):
    rows = [
        [name, *(f"{value:.2f}" if "cosine" in key else value for key, value in arm.items())]
        for name, arm in arms.items()
    ]
    title = (
        f"Of {plants} plants; {len(UNEXPECTED)} unexpected pairs, {len(ANTONYMS)} of them "
        f"antonyms; {len(SYNONYMS)} pairs of synonyms; and {SHUFFLES} shuffles"
    )
    print_tables([Table(["", *next(iter(arms.values()))], rows, title)])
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
    parser.add_argument("--quick", action="store_true", help="the 135M model, and two plants")
    args = parser.parse_args()
    size, prompts, count = ("135M", PROMPTS[:FEW], 2) if args.quick else ("360M", PROMPTS, 20)
    lm.silence_logs()
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model = lm.load_causal_lm(name, dtype="bfloat16").to(choose_device())
    tokenizer, judge = lm.load_tokenizer(name), nli_judge(dtype="bfloat16", cache=args.out)
    recipe = {"system": "", "max_new_tokens": 24, "setting": "steering", "cache": args.out}
    embed = partial(embed_phrases, model, tokenizer, **recipe)

    clean = embed(WORDS, prompts=prompts)
    clean.save(args.out / "embeddings.safetensors")
    plants, rates = effective_plants(embed, judge, clean, count)
    written = embed(list(map(joined, plants)), prompts=prompts).outputs
    encode, rows = SentenceEncoder(ENCODER, None, Cache(args.out)), {}
    for asked, observed in plants:
        texts = [mask_phrase(text, observed) for text in written[joined((asked, observed))]]
        (rows[asked, observed],) = encode_outputs(encode, {asked: texts}, clean.controls, None)
    arms = {
        f"outputs, signed test, {len(prompts)} prompts": measure(clean, rows),
        f"outputs, signed test, {FEW} prompts": measure(few := first_prompts(clean, FEW), rows),
        f"outputs, centred, top tenth, {FEW} prompts": measure(few, rows, centred_top_tenth),
    }
    report(arms, len(plants), args.out)
    for pair, row in rows.items():
        shift, q_value = operational_thesaurus(with_plant(clean, pair[0], row)).shift(*pair)
        print(f"{joined(pair)}: judged {rates[pair]:.2f}, shift {shift:+.3f}, q {q_value:.2g}")

    both = embed([*WORDS, *map(joined, plants)], prompts=prompts[:FEW], method="gradients")
    gradients = replace(both, phrases=tuple(WORDS), gradients=both.gradients[: len(WORDS)])
    rows = dict(zip(plants, both.gradients[len(WORDS) :], strict=True))
    arms[f"gradients, top tenth, {FEW} prompts"] = measure(gradients, rows, top_tenth)
    name = f"gradients, centred, top tenth, {FEW} prompts"
    arms[name] = measure(gradients, rows, centred_top_tenth)
    report(arms, len(plants), args.out)

    # A flag with no plant may be a true side effect, so the judge tests those on new prompts.
    judged = {}
    for method, embeddings in (("outputs", clean), ("gradients", gradients)):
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
