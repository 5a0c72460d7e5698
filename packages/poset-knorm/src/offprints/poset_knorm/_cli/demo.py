"""A made-up survey with skip logic, released many times beside other mechanisms."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.cli.report import Table, finish

from .._method.audit import audit
from .._method.mechanism import Mechanism
from .._method.poset import Poset
from .plot import draw_release
from .report import DEMO, MECHANISMS, p_value_text

_SECTIONS = [
    Poset.from_skip_logic(gates)
    for gates in (
        {
            "cycles weekly": "has a bicycle",
            "cycles daily": "cycles weekly",
            "e-bike": "has a bicycle",
        },
        dict.fromkeys(("dog", "cat", "fish", "bird", "rabbit", "horse"), "has a pet"),
        dict.fromkeys(("herbs", "fruit", "vegetables"), "has a garden"),
    )
]
_PEOPLE, _RELEASES, _EPSILON = 500, 2000, 1.0


def run_demo(*, seed: int, out: Path | None, as_json: bool) -> None:
    """Compare planned and measured errors, audit both samplers, and report."""
    rng, poset = np.random.default_rng(seed), Poset.join(*_SECTIONS)
    records = rng.random((_PEOPLE, len(poset))) < rng.uniform(0.3, 0.8, len(poset))
    for lower, upper in reversed(poset._order.covers):
        records[:, lower] &= records[:, upper]  # The question was skipped.

    mechanism = Mechanism(poset, epsilon=_EPSILON)
    loaded = mechanism.load(records)
    releases = [mechanism.release(loaded) for _ in range(_RELEASES)]
    released = np.array([list(release.counts.values()) for release in releases])
    errors = {"poset": released - records.sum(axis=0)} | _controls(len(poset), rng)
    measured = {name: float((error**2).sum(axis=1).mean()) for name, error in errors.items()}
    planned = mechanism.plan().squared_errors
    ours, papers = (audit(_SECTIONS[0], name, seed=seed) for name in ("auto", "insertion"))

    rival = min(list(measured)[1:], key=measured.__getitem__)
    loss = papers.privacy_loss[0] if papers.privacy_loss else _EPSILON
    conclusion = (
        f"The squared error is {measured['poset'] / measured[rival]:.2f} of the next best's, and "
        f"{measured['poset'] / measured['laplace']:.2f} of Laplace noise's. On the bicycle "
        f"questions, our sampler's p-value of uniformity is {p_value_text(ours)}. The paper's has "
        f"{p_value_text(papers)}, and spends ε = {loss:.2f} in place of {_EPSILON:g}."
    )
    data = {
        "conclusion": conclusion,
        "planned": planned,
        "measured": measured,
        "audits": [asdict(ours), asdict(papers)],
    }
    table = Table(
        ("Mechanism", "Squared error, planned", f"In {_RELEASES:,} releases"),
        [(MECHANISMS[name], f"{planned[name]:,.0f}", f"{measured[name]:,.0f}") for name in planned],
        title=f"{len(poset)} questions put to {_PEOPLE} made-up people, at ε = {_EPSILON:g}.",
        footer=conclusion,
    )
    figures = {"demo.png": partial(draw_release, poset=poset, release=releases[0], level=0.95)}
    finish(DEMO, data, [table], out=out, as_json=as_json, figures=figures)


def _controls(count: int, rng: np.random.Generator) -> dict[str, NDArray]:
    """The noise of other mechanisms with the same guarantee."""
    errors = [Mechanism(section, epsilon=1).plan().squared_errors["poset"] for section in _SECTIONS]
    shares = np.cbrt(errors) / np.cbrt(errors).sum()
    seeds = rng.integers(2**32, size=len(_SECTIONS)).tolist()
    split = [
        Mechanism(section, epsilon=_EPSILON * share).simulate_noise(_RELEASES, seed=seed)
        for section, share, seed in zip(_SECTIONS, shares, seeds, strict=True)
    ]
    radius = rng.gamma(count + 1, 1 / _EPSILON, (_RELEASES, 1))
    return {
        "split": np.hstack(split),
        "linf": radius * rng.uniform(-1, 1, (_RELEASES, count)),
        "laplace": rng.laplace(0, count / _EPSILON, (_RELEASES, count)),
    }
