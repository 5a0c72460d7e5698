"""The command `poset-knorm`. NumPy is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, up_to
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError

from .._method.limits import MOST_DRAWS
from .options import PrivacyOptions, ReadingOptions

app = make_app("poset-knorm", "Release private counts of answers that imply one another.")


@app.command
@saves("plan.json", "plan.png")
def plan(
    poset: Path, *, terms: PrivacyOptions, out: Path | None = None, json: Json = False
) -> None:
    """Show the error to expect, beside other mechanisms. No data is read and no ε is spent.

    Args:
        poset: A TOML, JSON or CSV file with the answers and what they imply.
        out: A folder for the plan and its diagram.
    """
    from .report import report_plan

    report_plan(terms.build(poset), terms.level, out, as_json=json)


@app.command
@saves("release.json", "release.csv", "release.png", is_unique=True)
def release(
    poset: Path,
    records: Path,
    *,
    terms: PrivacyOptions,
    reading: ReadingOptions = ReadingOptions(),
    repair: Literal["close", "clear"] = "close",
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Count the records and add noise. Each run spends ε again.

    Args:
        poset: A TOML, JSON or CSV file with the answers and what they imply.
        records: The private CSV or TSV file, in UTF-8 and perhaps gzipped, or a Parquet file.
        repair: For a row with u but not the v that it implies: close says yes to v, clear no to u.
        out: A folder for the counts and their diagram. No two releases count as the same run.
    """
    from .report import report_release

    mechanism = terms.build(poset, repair)
    mechanism._margins(terms.level)  # It can take long, so it comes before any ε is spent.
    loaded = mechanism.load(records, **asdict(reading))
    found = (
        mechanism.release_groups(loaded) if mechanism.groups else {None: mechanism.release(loaded)}
    )
    report_release(mechanism, found, terms.level, asdict(reading), out, as_json=json)


@app.command
@saves("audit.json")
def audit(
    poset: Path,
    *,
    sampler: Literal["auto", "counting", "rejection", "insertion"] | None = None,
    noise: Path | None = None,
    draws: Annotated[int | None, up_to(MOST_DRAWS)] = None,
    epsilon: float | None = None,
    seed: Seed | None = None,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Test whether a sampler is uniform on a small poset. Exit code 1: biased, 3: too few draws.

    Args:
        poset: A TOML, JSON or CSV file with the answers and what they imply.
        sampler: auto by default. insertion is the paper's, which is not private.
        noise: Test this file of another program's noise instead, with a column for each element.
        draws: 100,000 by default. Each simplex needs five.
        epsilon: For insertion's privacy loss: 1 by default.
        seed: The seed of the draws: 0 by default.
        out: A folder for the result.
    """
    from .._method.audit import audit as audit_sampler
    from .._method.poset import Poset
    from .inputs import read_noise
    from .report import report_audit

    options = {"draws": draws, "epsilon": epsilon, "seed": seed}
    options = {name: value for name, value in options.items() if value is not None}
    if noise and (options or sampler):
        raise InputError("--noise has its own draws. Leave out the options for a sampler.")
    if epsilon is not None and sampler != "insertion":
        raise InputError("--epsilon only matters to --sampler insertion. Leave it out.")
    loaded = Poset.load(poset)
    source = read_noise(noise, loaded) if noise else sampler or "auto"
    found = audit_sampler(loaded, source, **options)  # ty: ignore[invalid-argument-type]
    report_audit(found, epsilon or 1.0, out, as_json=json)
    return int(found.biased)


@app.command
@saves("demo.json", "demo.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Release a made-up survey beside other mechanisms, and audit our sampler and the paper's.

    Args:
        out: A folder for the result and its diagram.
        seed: For the made-up people, the controls and the audits. A release takes none.
    """
    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
