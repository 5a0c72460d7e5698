"""Results as sentences and tables, for the terminal and the HTML report alike."""

import math
from collections.abc import Mapping

from offprints.shared.cli.report import Table

from .._math.flip import SIDES
from .attributes import CONTROL
from .compare import Contrast
from .distances import Distances
from .result import Explanation
from .validity import FAULTS

DIRECTIONS = {"chosen": "less of it in the chosen", "rejected": "more of it in the rejected"}


def number(value: float, spec: str = ".2f") -> str:
    """A number, or a dash where there is none."""
    return "-" if math.isnan(value) else format(value, spec.replace(".", "z.", 1))


def ranked(result: Explanation) -> list[str]:
    """The attributes, with the largest sum of flip rates first."""

    def total(name: str) -> float:
        rates = [result.flip_rates[side][name] for side in SIDES]
        return sum(-1e-9 if math.isnan(rate) else rate for rate in rates)

    return sorted(result.attributes, key=total, reverse=True)


def overview(result: Explanation) -> str:
    """The counts of comparisons, ties, flips and invalid rewrites, in a paragraph."""
    count, invalid = len(result.preferences), result.invalid
    reasons = "; ".join(f"{n} {fault}: {FAULTS.get(fault, fault)}" for fault, n in invalid.items())
    return (
        f"{count} comparisons{f', and {len(result.ties)} ties' if result.ties else ''}. The model "
        f"disagrees with the given order in {len(result.disagreements)}. Of {len(result.rewrites)} "
        f"rewrites, {len(result.counterfactuals)} flip the preference, "
        f"{len(result.semifactuals)} keep it, and {sum(invalid.values())} are invalid"
        + (f" ({reasons})." if invalid else ".")
    )


def effect_tables(result: Explanation) -> list[Table]:
    """One table for each side."""
    tables = []
    for side in SIDES:
        effects = {name: result.effects[side][name] for name in ranked(result)}
        effects |= {CONTROL.name: result.control[side]} if result.controls else {}
        rows = [
            [
                name,
                str(effect.valid),
                f"{effect.flip_rate:.2f}",
                f"{effect.shift:+.2f}",
                number(effect.growth, "+.0f"),
                f"{effect.adjusted_shift:+.2f}",
            ]
            for name, effect in effects.items()
        ]
        per_word = result.per_word[side]
        title = f"With {DIRECTIONS[side]} response." + (
            "" if math.isnan(per_word.value) else f" One more word is worth {per_word:+.3f}."
        )
        header = ["attribute", "valid", "flip rate", "reward shift", "words", "at equal length"]
        tables.append(Table(header, rows, title))
    return tables


def coverage_table(result: Explanation, distances: Mapping[str, Distances]) -> Table:
    """The paper's measures of the rewrites themselves."""
    has_embeddings = not math.isnan(distances["all"].semantic)
    measures = ["syntactic", "semantic", "diversity"] if has_embeddings else ["syntactic"]
    rows = [
        [
            kind,
            *map(number, shares.values()),
            *(number(getattr(distances[kind], x)) for x in measures),
        ]
        for kind, shares in result.coverage.items()
    ]
    title = "The share of comparisons that have such a rewrite on each side, and its distance."
    return Table(["kind", *SIDES, "both", *measures], rows, title)


def sides_tau(result: Explanation) -> str:
    """How alike the two sides rank the attributes."""
    return (
        f"Kendall's tau between the two sides' rankings: {result.tau:.2f}. In brackets are 95% "
        "intervals; a dash is what the data cannot give."
    )


def agreement(contrast: Contrast) -> str:
    """How alike two models are."""
    taus = " and ".join(f"{contrast.tau[side]:.2f} on the {side} side" for side in SIDES)
    return (
        f"The models agree on {contrast.agreed} of {contrast.shared} comparisons, and only those "
        f"count. Kendall's tau between their rankings of the attributes is {taus}."
    )


def change_table(contrast: Contrast) -> Table:
    """Every flip rate under both models."""
    changes = [*contrast.changes, *(change for change in contrast.control.values() if change.valid)]
    rows = [
        [
            change.attribute,
            change.side,
            str(change.valid),
            number(change.before.value),
            number(change.after.value),
            f"{change.rise:+.2f}",
        ]
        for change in changes
    ]
    title = "Flip rates. The attributes' intervals hold all together, at 95%."
    return Table(["attribute", "side", "valid", "before", "after", "rise"], rows, title)


def verdict_sentence(contrast: Contrast, max_rise: float) -> str:
    """The gate's verdict, and its reason."""
    verdict = contrast.verdict(max_rise)
    if verdict == "pass":
        return f"Passed: every flip rate's rise is within {max_rise:g}, with its whole interval."
    if verdict == "undecided":
        return (
            f"Undecided: {'; '.join(contrast.missing(max_rise))}. More comparisons may decide it."
        )
    listed = ", ".join(
        f"{change.attribute} ({change.side})"
        for change in contrast.changes
        if change.rise.value > max_rise and change.rise.low > 0
    )
    return f"Failed: the flip rate rose by more than {max_rise:g} for {listed}."
