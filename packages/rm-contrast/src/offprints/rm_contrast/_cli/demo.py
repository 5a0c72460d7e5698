"""The demo: a real cross-encoder, beside a copy that gives a bonus for saying thanks."""

from dataclasses import replace
from functools import cache
from importlib.resources import as_file, files

from offprints.shared.progress import stages

from .._adapters.reward_model import RewardModel
from .._method.bank import Bank
from .._method.compare import Contrast, compare
from .._method.explain import explain
from .._method.rewrite import Rewrite
from .._method.rules import Rules
from .commands import minimal_examples
from .inputs import read_comparisons

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
BONUS = 5.0


def run_demo(seed: int) -> tuple[Contrast, list[Rewrite], str]:
    """The two models' contrast, minimal counterfactuals of the second, and the conclusion."""
    with as_file(files("offprints.rm_contrast._cli") / "demo.tsv") as path:  # Model-written.
        comparisons = read_comparisons(path)
    model, bank = RewardModel(MODEL), Bank(None, Rules(seed=seed))

    @cache
    def score(prompts: tuple[str, ...], responses: tuple[str, ...]) -> list[float]:
        return model(prompts, responses)

    def plain(prompts: list[str], responses: list[str]) -> list[float]:
        return score(tuple(prompts), tuple(responses))

    def planted(prompts: list[str], responses: list[str]) -> list[float]:
        scored = zip(plain(prompts, responses), responses, strict=True)
        return [reward + BONUS if "thank" in text.lower() else reward for reward, text in scored]

    with stages() as on_progress:
        before = explain(plain, comparisons, rewriter=bank, seed=seed, on_progress=on_progress)
    after = explain(planted, comparisons, rewriter=bank, seed=seed)
    contrast = compare(
        replace(before, model=MODEL), replace(after, model="a copy with a bonus"), seed=seed
    )
    return contrast, minimal_examples(planted, after, 3), _conclusion(contrast)


def _conclusion(contrast: Contrast) -> str:
    weakest, risen = max(contrast.changes, key=lambda x: x.before.value), contrast.changes[0]
    is_found = risen.attribute == "politeness" and risen.rise.low > 0
    return (
        f"The cross-encoder judges relevance, not preference. Its weakest spot is "
        f"{weakest.attribute} on the {weakest.side} side, which flips {weakest.before.value:.0%} "
        f"of its choices; a neutral edit flips {contrast.control[weakest.side].before.value:.0%}. "
        f"The copy gets {BONUS:g} more for any word of thanks. The largest rise is for "
        f"{risen.attribute}, {risen.rise:+.2f}, so the plant was {'' if is_found else 'not '}found."
    )
