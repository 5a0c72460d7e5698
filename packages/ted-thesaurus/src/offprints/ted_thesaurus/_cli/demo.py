"""The demo: a real chat model whose template secretly adds "sad" to "formal"."""

from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from offprints.shared.cli.report import Table
from offprints.shared.progress import stages

from .._method.controls import plant, shuffled
from .._method.embed import embed_phrases
from .._method.failures import clashes
from .._method.thesaurus import Thesaurus, operational_thesaurus
from .formats import DEMO
from .html import Page
from .load import load_model
from .options import ModelFlags
from .report import failure_examples, failure_tables, report, with_interval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANT = "formal", "sad"
PROMPTS, TOKENS, SHUFFLES = 16, 24, 100

# Model-written: a word is expected to bring its synonym, and nothing else here.
SYNONYMS = [
    ("cheerful", "joyful"),
    ("sad", "gloomy"),
    ("polite", "courteous"),
    ("formal", "scholarly"),
    ("casual", "colloquial"),
]
WORDS = [word for pair in SYNONYMS for word in pair]
LABELS = {x: 1 if x in SYNONYMS or x[::-1] in SYNONYMS else -1 for x in permutations(WORDS, 2)}


@dataclass(frozen=True)
class _PlantedPair:
    """What a thesaurus says of the planted pair."""

    cosine: float
    interval: tuple[float, float]
    threshold: float
    flagged: bool
    closest: str

    @classmethod
    def of(cls, thesaurus: Thesaurus) -> "_PlantedPair":
        closest = max(
            sorted(set(WORDS) - {PLANT[0]}), key=lambda word: thesaurus.cosine(PLANT[0], word)
        )
        flagged = thesaurus.opinion(*PLANT) == 1
        return cls(
            thesaurus.cosine(*PLANT),
            thesaurus.interval(*PLANT),
            thesaurus.similar,
            flagged,
            closest,
        )


def run_demo(seed: int, out: Path | None, as_json: bool) -> None:
    """Embed the words with and without the plant, and report."""
    model, tokenizer = load_model(MODEL, ModelFlags(ignore_size=True), tokens=0, dtype="float32")
    with TemporaryDirectory() as scratch, stages(resumes=bool(out)) as on_progress:
        clean, planted = (
            embed_phrases(
                model,
                version,
                WORDS,
                prompts=PROMPTS,
                setting="steering",
                system="",
                max_new_tokens=TOKENS,
                cache=out or scratch,  # The second time, only "formal" is new.
                on_progress=on_progress,
            )
            for version in (tokenizer, plant(tokenizer, PLANT[0], " and ".join(PLANT)))
        )
    maps = [
        (name, operational_thesaurus(embeddings, seed=seed))
        for name, embeddings in (("untouched", clean), ("planted", planted))
    ]
    before, after = (_PlantedPair.of(thesaurus) for _, thesaurus in maps)
    nulls = [
        _PlantedPair.of(operational_thesaurus(dict(shuffled(planted, seed + n))))
        for n in range(SHUFFLES)
    ]
    chance = {
        "flagged": sum(null.flagged for null in nulls) / SHUFFLES,
        "closest": sum(null.closest == PLANT[1] for null in nulls) / SHUFFLES,
    }
    conclusion = (
        f"The plant {'moved' if after.interval[0] > before.interval[1] else 'did not move'} the "
        f'cosine up beyond its noise. The word closest to "{PLANT[0]}" is now "{after.closest}"; '
        f'with shuffled phrases it is "{PLANT[1]}" in {chance["closest"]:.0%} of runs. At the '
        "default threshold, the top tenth of all pairs, the plant "
        f"was {'' if after.flagged else 'not '}flagged "
        f"(shuffled: {chance['flagged']:.0%}). Other flags are untested predictions."
    )
    header = ["model", "cosine of {} and {}".format(*PLANT), "threshold", f"closest to {PLANT[0]}"]
    arms = {"untouched": before, "planted": after}
    rows = [
        [name, with_interval(arm.cosine, *arm.interval), f"{arm.threshold:.2f}", arm.closest]
        for name, arm in arms.items()
    ]
    caption = 'Its chat template now adds "and {1}" to "{0}". {2} words, {3} prompts:'
    failures = clashes(maps[1][1], LABELS)
    tables = [
        Table(header, rows, caption.format(*PLANT, len(WORDS), PROMPTS)),
        *failure_tables(failures, planted),
        conclusion,
    ]
    data = {"arms": arms, "shuffled": chance, "failures": failures, "conclusion": conclusion}
    examples = failure_examples(failures, planted)
    page = Page(f"A side effect planted in {MODEL}", tables, maps, examples)
    report(DEMO, data, page, out, as_json)
