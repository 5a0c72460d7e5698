"""Merging a person's rows, and releases by group."""

import io
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from offprints.poset_knorm import Mechanism, Poset

STEPS = ["visit", "cart", "checkout", "paid"]
FUNNEL = Poset.from_taxonomy({"visit": {"cart": {"checkout": ["paid"]}}}, column="event")
PAIR = Poset(["smokes", "daily"], [("daily", "smokes")])


def listed(release):
    return [*release.counts.values(), release.total]


def by_group(records, groups=("n", "s"), poset=PAIR, max_records=1, **options):
    mechanism = Mechanism(poset, epsilon=1e9, by="region", groups=groups, max_records=max_records)
    return {g: listed(found) for g, found in mechanism.release_groups(records, **options).items()}


def test_an_event_log_counts_people():
    rng = np.random.default_rng(0)
    depth = rng.choice(4, 20_000, p=[0.6, 0.2, 0.1, 0.1])
    rows = [(user, STEPS[step]) for user, last in enumerate(depth) for step in range(last + 1)]
    events = pd.DataFrame(rows, columns=["user", "event"]).sample(frac=1, random_state=0)
    truth = [*((depth >= step).sum() for step in range(4)), 20_000]
    chunks = [events[start : start + 5000] for start in range(0, len(events), 5000)]
    for records in (events, pl.from_pandas(events), chunks):
        assert listed(Mechanism(FUNNEL, epsilon=1e9).release(records, person="user")) == truth


def test_merging_takes_no_more_noise(seeded):
    mechanism, rows = Mechanism(FUNNEL, epsilon=0.1), [{"id": 7, "event": step} for step in STEPS]
    assert mechanism.release(rows, person="id") == mechanism.release([{"event": "paid"}])


def test_rows_are_merged_before_they_are_repaired():
    mechanism = Mechanism(PAIR, epsilon=1e9, repair="clear")
    assert listed(mechanism.release([[0, 1], [1, 0], [0, 1]], person=["a", "a", "b"])) == [1, 1, 2]


@pytest.mark.parametrize("max_records", [1, 3])
def test_a_wide_poset_by_person_and_group_counts_as_pandas_does(max_records, monkeypatch):
    for module in ("tally", "sections"):  # Several batches of rows, and of people.
        monkeypatch.setattr(f"offprints.poset_knorm._method.{module}.CELLS", 1)
    rng, rows = np.random.default_rng(0), 20_000
    kinds = [f"kind {number}" for number in range(70)]
    poset = Poset.join(
        Poset.from_taxonomy({"any": kinds}, column="kind"),
        Poset.from_thresholds({"age": [30, 60]}),
        Poset(["owns", "runs"]),
        implies=[("any", "owns"), ("age>=60", "owns")],
    )
    frame = pd.DataFrame(
        {
            "id": rng.integers(9000, size=rows),
            "kind": rng.choice([*kinds, *[""] * 70], rows),
            "age": rng.integers(80, size=rows),
            "owns": rng.random(rows) < 0.1,
            "runs": rng.choice(["y", "n"], rows),
        }
    ).assign(region=lambda frame: frame["id"] % 3)
    yes = pd.DataFrame({kind: frame["kind"] == kind for kind in kinds})
    yes["any"], yes["runs"], yes["total"] = frame["kind"] != "", frame["runs"] == "y", True
    yes["age>=30"], yes["age>=60"] = frame["age"] >= 30, frame["age"] >= 60
    yes["owns"] = frame["owns"] | yes["any"] | yes["age>=60"]
    people = yes.set_index(frame["id"]).groupby("id")
    records = people.any() if max_records == 1 else people.head(max_records)
    expected = records.groupby(records.index % 3).sum()[[*poset.elements, "total"]]
    found = by_group(frame, [0, 1, 2], poset, max_records, person="id")
    assert list(found.values()) == expected.to_numpy().tolist()


def test_every_declared_group_is_released_for_one_epsilon():
    mechanism = Mechanism(PAIR, epsilon=0.5, by="region", groups=["n", "s", "empty"])
    releases = mechanism.release_groups({"region": ["n", "s"], "smokes": [1, 1], "daily": [0, 1]})
    assert list(releases) == ["n", "s", "empty"]
    assert mechanism.spent == releases["empty"].epsilon == 0.5


def test_each_group_has_its_own_noise_of_the_ungrouped_size(seeded):
    mechanism = Mechanism(Poset(["a"]), epsilon=1, by="g", groups=range(5000))
    noise = [release.counts["a"] for release in mechanism.release_groups([]).values()]
    assert np.var(noise) == pytest.approx(stats.dlaplace(1).var(), rel=0.12)
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.06
    assert mechanism.plan().margins == Mechanism(Poset(["a"]), epsilon=1).plan().margins


@pytest.mark.parametrize("max_records", [1, 2])
def test_a_person_in_two_groups_is_refused_or_stays_in_their_first(max_records):
    rows = {"id": [1, 1, 1, 2], "region": list("xsnn"), "smokes": [1] * 4, "daily": [1, 0, 1, 0]}
    options = {"person": "id", "max_records": max_records}
    assert by_group(rows, strict=False, **options) == {"n": [1, 0, 1], "s": [1, 0, 1]}
    with pytest.raises(ValueError, match=r"row 0: its 'region' is none of the declared groups"):
        by_group(rows, **options)
    with pytest.raises(ValueError, match=r"row 1: its person has another 'region'"):
        by_group(rows, groups=list("xsn"), **options)


def test_groups_are_matched_as_exports_spell_them():
    def totals(cells, groups):
        records = {"region": cells, "smokes": [1] * len(cells), "daily": [0] * len(cells)}
        return [found[-1] for found in by_group(records, groups).values()]

    assert totals(["NA", " na", "", None, "n/a", "EU"], ["NA", "EU", ""]) == [2, 1, 3]
    assert totals(np.array([1.0, np.nan, 2.0, 1.0]), [1, "2", ""]) == [2, 1, 1]
    assert totals(["TRUE", "False", "1.0"], [True, False]) == [2, 1]
    days = pd.to_datetime(pd.Series(["2026-01-01", "2026-02-01", "2026-01-01"]))
    for cells in (days, pl.from_pandas(days), days.dt.date, days.astype(str)):
        assert totals(cells, ["2026-01-01", date(2026, 2, 1)]) == [2, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"by": "region"}, "must be public"),
        ({"by": "region", "groups": "north"}, "must be public"),
        ({"by": "region", "groups": []}, "List texts"),
        ({"by": "region", "groups": ["North", "north"]}, "differ in more than case"),
        ({"by": "region", "groups": range(10**6)}, "the limit is"),
        ({"by": ["a", "b"], "groups": [1]}, "one column"),
        ({"groups": [1]}, "Name it with `by`"),
    ],
)
def test_bad_groups_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        Mechanism(PAIR, epsilon=1, **options)


def test_groups_are_never_ignored_or_made_up():
    with pytest.raises(ValueError, match="Call release_groups"):
        Mechanism(PAIR, epsilon=1, by="g", groups=[1]).release([])
    with pytest.raises(ValueError, match="has no groups"):
        Mechanism(PAIR, epsilon=1).release_groups([])


def test_an_id_is_one_person_whatever_type_it_is_read_as():
    ids = [7, "7", 7.0, "007", np.int64(7), Decimal("7.0"), 0, "00", 7.5, np.inf, 10**5000]
    records = {"id": ids, "smokes": [1] * len(ids), "daily": [0] * len(ids)}
    assert listed(Mechanism(PAIR, epsilon=1e9).release(records, person="id")) == [5, 0, 5]


@pytest.mark.parametrize(("last", "people"), [("", 50), ("guest,1,0\n", 51)])
def test_one_guest_who_turns_a_chunks_ids_into_text_adds_one_record(last, people):
    text = "id,smokes,daily\n" + "".join(f"{n % 50:03},1,0\n" for n in range(110)) + last
    with pd.read_csv(io.StringIO(text), chunksize=60) as chunks:
        release = Mechanism(PAIR, epsilon=1e9).release(chunks, person="id")
    assert listed(release) == [people, 0, people]
