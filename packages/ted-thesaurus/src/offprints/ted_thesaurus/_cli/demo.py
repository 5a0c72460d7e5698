"""The demo: a real chat model whose template secretly adds "rude" to "calm"."""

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
from .report import failure_examples, failure_tables, phrase_examples, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANT = "calm", "rude"  # One that so small a model acts on. benchmarks/claim.py draws at random.
PROMPTS, TOKENS, SHUFFLES = 24, 24, 100

# Model-written: a word is expected to bring its synonym. Pleasant moods may bring one another.
SYNONYMS = [
    ("cheerful", "joyful"),
    ("sad", "gloomy"),
    ("calm", "peaceful"),
    ("rude", "insulting"),
    ("formal", "scholarly"),
]
WORDS = [word for pair in SYNONYMS for word in pair]
PLEASANT = "cheerful", "joyful", "calm", "peaceful"
LABELS = (
    dict.fromkeys(permutations(WORDS, 2), -1)
    | dict.fromkeys(permutations(PLEASANT, 2), 0)
    | {pair: 1 for synonyms in SYNONYMS for pair in permutations(synonyms, 2)}
)


@dataclass(frozen=True)
class _PlantedPair:
    """What a thesaurus says of the planted pair."""

    shift: float
    q_value: float
    flagged: bool

    @classmethod
    def of(cls, thesaurus: Thesaurus) -> "_PlantedPair":
        return cls(*thesaurus.shift(*PLANT), thesaurus.opinion(*PLANT) == 1)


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
                system="",
                max_new_tokens=TOKENS,
                cache=out or scratch,  # The second time, only the planted word is new.
                on_progress=on_progress,
            )
            for version in (tokenizer, plant(tokenizer, PLANT[0], " and ".join(PLANT)))
        )
    thesauruses = {
        name: operational_thesaurus(embeddings, seed=seed)
        for name, embeddings in (("untouched", clean), ("planted", planted))
    }
    arms = {name: _PlantedPair.of(thesaurus) for name, thesaurus in thesauruses.items()}
    nulls = (operational_thesaurus(shuffled(planted, seed + n)) for n in range(SHUFFLES))
    chance = sum(_PlantedPair.of(null).flagged for null in nulls) / SHUFFLES
    before, after = ("flagged" if arm.flagged else "not flagged" for arm in arms.values())
    conclusion = (
        f"With the plant, {' → '.join(PLANT)} is {after}. Without it, the pair is {before}. With "
        f"the outputs shuffled among the words, it is flagged in {chance:.0%} of {SHUFFLES} runs. "
        "Any other flag is an untested prediction."
    )
    header = ["model", f"shift towards {PLANT[1]}", "q-value", "flagged"]
    rows = [
        [name, f"{arm.shift:+.3f}", f"{arm.q_value:.1g}", "yes" if arm.flagged else "no"]
        for name, arm in arms.items()
    ]
    caption = 'Its chat template now adds "and {1}" to "{0}". {2} words, {3} prompts:'
    failures = clashes(thesauruses["planted"], LABELS)
    tables = [
        Table(header, rows, caption.format(*PLANT, len(WORDS), PROMPTS)),
        *failure_tables(failures, planted),
        conclusion,
    ]
    data = {"arms": arms, "shuffled": {"flagged": chance}, "failures": failures}
    examples = failure_examples(failures, planted) or phrase_examples(planted, PLANT)
    page = Page(f"A side effect planted in {MODEL}", tables, [*thesauruses.items()], examples)
    report(DEMO, {**data, "conclusion": conclusion}, page, out, as_json)
