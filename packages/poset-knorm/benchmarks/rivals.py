"""The measured error beside the best that OpenDP's pure-ε mechanisms give, at ε = 1."""

import itertools

import numpy as np
import pandas as pd
from posets import funnel, nhis, opendp_laplace, taxonomy, valid_records

from offprints.poset_knorm import Mechanism, Poset
from offprints.shared.stats import Estimate

PEOPLE = 20_000


def summed_histogram(records, cells, epsilon):
    """Laplace noise on the number of people with each record in `cells`, summed into counts."""
    place = {tuple(cell): at for at, cell in enumerate(cells.tolist())}
    sizes = np.bincount([place[tuple(record)] for record in records.tolist()], minlength=len(cells))
    measurement = opendp_laplace(1, epsilon)
    return lambda: np.array(measurement(sizes.tolist())) @ cells


def on_counts(records, most_yeses, epsilon=1):
    measurement, counts = opendp_laplace(most_yeses, epsilon), records.sum(axis=0).tolist()
    return lambda: measurement(counts)


def funnel_case(rng):
    poset, cells = funnel(), np.tri(4, dtype=int)
    depth = rng.choice(4, PEOPLE, p=[0.6, 0.2, 0.1, 0.1])
    rows = [(user, step) for user, last in enumerate(depth) for step in poset.elements[: last + 1]]
    events, records = pd.DataFrame(rows, columns=["user", "event"]), cells[depth]
    rivals = {"histogram": summed_histogram(records, cells, 1), "counts": on_counts(records, 4)}
    return poset, events, "user", records, rivals


def taxonomy_case(rng):
    poset = taxonomy("one_leaf")
    cells = np.array([[int(name in pair) for name in poset.elements] for pair in poset.implies])
    picks = rng.integers(len(cells), size=PEOPLE)
    frame, records = pd.DataFrame({"category": [poset.implies[p][0] for p in picks]}), cells[picks]
    rivals = {"histogram": summed_histogram(records, cells, 1), "counts": on_counts(records, 2)}
    return poset, frame, None, records, rivals


def survey_case(rng):
    """60 questions: three sections of the NHIS, four times. They have 10¹⁴ valid records."""
    pairs = [(u + start, v + start) for start in range(0, 60, 15) for u, v in nhis(3).implies]
    poset = Poset(range(60), pairs)
    records = valid_records(poset, PEOPLE, rng.integers(2**32)).astype(int)
    edges = [start + edge for start in range(0, 60, 15) for edge in (0, 4, 11)]
    sections = []
    for low, high in itertools.pairwise([*edges, 60]):
        own = [(u - low, v - low) for u, v in pairs if low <= u < high]
        answers = itertools.product((0, 1), repeat=high - low)
        cells = np.array([x for x in answers if all(x[u] <= x[v] for u, v in own)])
        # Each section takes the better of its histogram and its counts, by its error at ε = 1.
        sections.append((records[:, low:high], cells, min(cells.sum(), (high - low) ** 3)))
    shares = np.cbrt([error for *_, error in sections])
    parts = [
        summed_histogram(own, cells, share)
        if error == cells.sum()
        else on_counts(own, own.shape[1], share)
        for (own, cells, error), share in zip(sections, shares / shares.sum(), strict=True)
    ]
    rivals = {
        "the best for each section": lambda: np.concatenate([part() for part in parts]),
        "counts": on_counts(records, 60),
    }
    return poset, records, None, records, rivals


def beside_opendp(releases):
    """Neither side takes a seed, so each run differs within its interval."""
    print(f"| {releases:,} releases | Mechanism | Squared error |")
    cases = {"Funnel": funnel_case, "Taxonomy": taxonomy_case, "Survey": survey_case}
    for name, case in cases.items():
        poset, source, person, records, rivals = case(np.random.default_rng(0))
        ours, papers = (Mechanism(poset, epsilon=1, mechanism=m) for m in ("auto", "poset"))
        loaded, truth = ours.load(source, person=person), records.sum(axis=0)
        arms = {f"ours ({ours.chosen})": ours, "the paper's": papers}
        arms = {k: lambda m=m, r=loaded: [*m.release(r).counts.values()] for k, m in arms.items()}
        for arm, release in (arms | {f"OpenDP: {k}": rival for k, rival in rivals.items()}).items():
            errors = [float(((release() - truth) ** 2).sum()) for _ in range(releases)]
            print(f"| {name} | {arm} | {Estimate.of(errors):,.1f} |", flush=True)
