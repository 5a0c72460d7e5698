"""The demo: a real chat model whose template secretly adds "sad" to "formal"."""

from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from ._embed import embed_phrases
from ._failures import clashes
from ._files import DEMO
from ._options import Loading
from ._page import Page, Table
from ._plant import plant, shuffled
from ._report import failure_examples, failure_tables, ranged
from ._running import load, stages
from ._thesaurus import operational_thesaurus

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


def run_demo(seed: int, out: Path | None, as_json: bool) -> None:
    """Embed the words with and without the plant, and report."""
    model, tokenizer = load(MODEL, Loading(ignore_size=True), dtype="float32", passes=0)
    with TemporaryDirectory() as scratch, stages(out) as on_progress:
        clean, planted = (
            embed_phrases(
                model,
                own,
                WORDS,
                prompts=PROMPTS,
                setting="steering",
                system="",
                max_new_tokens=TOKENS,
                cache=out or scratch,  # The second time, only "formal" is new.
                on_progress=on_progress,
            )
            for own in (tokenizer, plant(tokenizer, *PLANT))
        )
    before, after = (operational_thesaurus(own, seed=seed) for own in (clean, planted))
    nulls = [operational_thesaurus(dict(shuffled(planted, seed + n))) for n in range(SHUFFLES)]
    by_chance = sum(own.opinion(*PLANT) == 1 for own in nulls)

    maps = [("untouched", before), ("planted", after)]
    arms = {
        name: {"cosine": own.cosine(*PLANT), "interval": own.interval(*PLANT)}
        | {"threshold": own.similar, "flagged": own.opinion(*PLANT) == 1}
        for name, own in maps
    }
    conclusion = (
        f"The planted side effect was {'' if after.opinion(*PLANT) == 1 else 'not '}flagged. "
        f"The untouched model {'has' if before.opinion(*PLANT) == 1 else 'does not have'} that "
        f"flag. With the phrases' labels shuffled, it is raised in {by_chance} of {SHUFFLES} runs; "
        "a threshold of q0.9 flags a tenth of all pairs whatever the model does."
    )
    rows = [
        [name, ranged(own.cosine(*PLANT), *own.interval(*PLANT)), f"{own.similar:.2f}"]
        for name, own in maps
    ]
    failures = clashes(after, LABELS)
    caption = 'Its chat template now adds "and {1}" to "{0}". {2} words, {3} prompts:'
    tables = [
        Table(
            caption.format(*PLANT, len(WORDS), PROMPTS),
            ["model", "cosine of {} and {}".format(*PLANT), "similar above"],
            rows,
        ),
        *failure_tables(failures, planted),
        Table(conclusion),
    ]
    data = {"arms": arms, "shuffles": SHUFFLES, "shuffles_flagged": by_chance}
    data = data | {"failures": failures, "conclusion": conclusion}
    page = Page(
        f"A side effect planted in {MODEL}", tables, maps, failure_examples(failures, planted)
    )
    page.deliver(DEMO, data, out, as_json)
