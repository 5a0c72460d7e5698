"""Verdicts against brute force on the libraries' predictions, just under and over the true gap."""

import itertools
import math

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble

from offprints.senspb import Domain, Solver, audit, check, load
from offprints.senspb._method.validate import make_question
from offprints.senspb._method.verifier import Verifier
from offprints.senspb._method.witness import WitnessBuilder

pytestmark = pytest.mark.usefixtures("in_process")

VALUES = [0, 1, 2, 3, 4]
# Between the whole numbers too, where a blank value leaves intervals that no training row was in.
# And far out, as XGBoost parts missing values from all others by a cut beyond the data.
FINE = [-99, -1, 0, 0.4, 1, 1.9, 2, 2.1, 3, 4, 99]
BARE = Solver(shortcuts=False)
BOTH = (Solver(), BARE)
SOLVERS = {
    "default": Solver(),
    "losses": BARE,
    "leaves": Solver("cp-sat", shortcuts=False),
    "paper": Solver(encoding="paper", shortcuts=False),
    "paper on cp-sat": Solver("cp-sat", "paper", shortcuts=False),
}


def assert_exact(kit, model, table, features, *, threshold=0.5, solvers=BOTH, **options):
    """Returns the verdicts."""
    largest, loaded, verdicts = kit.largest_gap(table, features, threshold), kit.dense(model), set()
    gaps = [
        gap for gap in (largest - 1e-4, largest + 1e-4) if 0 <= gap < min(threshold, 1 - threshold)
    ]
    for gap, solver in itertools.product(gaps or [0.0], solvers):
        result = check(loaded, features, gap=gap, threshold=threshold, solver=solver, **options)
        assert result.verdict == kit.verdict(table, features, gap, threshold), (gap, solver)
        assert result.decided_by
        if result.pair is not None:
            kit.assert_replays(model, result, features, gap, threshold)
        verdicts.add(result.verdict)
    return verdicts


@pytest.mark.parametrize("classes", [2, 3])
def test_verdicts_equal_brute_force(name, classes, kit):
    verdicts = set()
    for seed, features in enumerate([[0], [1], [2, 3], [3]][: 8 - 2 * classes]):
        model = kit.fit(name, seed, classes=classes)
        table = kit.table(model, [FINE if "blank" in name else VALUES] * 4)
        threshold = 0.5 if seed % 2 or classes > 2 else 0.3
        verdicts |= assert_exact(kit, model, table, features, threshold=threshold)
    assert "sensitive" in verdicts and ("insensitive" in verdicts or name == "tree")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["xgb-exact", "lgb", "forest"])
def test_so_they_do_with_each_solver_and_encoding(kind, solver, kit):
    for seed, classes in ((4, 2), (5, 2), (6, 3)):
        model = kit.fit(kind, seed, classes=classes, missing=True, width=3)
        table, options = kit.table(model, [[*VALUES, np.nan]] * 3), {"allow_missing": True}
        assert_exact(kit, model, table, [seed % 3], solvers=[SOLVERS[solver]], **options)


@pytest.mark.parametrize("kind", ["xgb", "xgb-blank", "lgb", "lgb-blank", "forest", "histogram"])
@pytest.mark.parametrize("trained_with", [False, True])
def test_nan_counts_only_if_it_is_allowed(kind, trained_with, kit):
    model = kit.fit(kind, 7, missing=trained_with, width=3)
    for allowed, feature in itertools.product((False, True), (0, 2)):
        table = kit.table(model, [[*FINE, *[np.nan] * allowed]] * 3)
        assert_exact(kit, model, table, [feature], allow_missing=allowed)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])
@pytest.mark.parametrize("classes", [2, 3])
def test_categories(library, classes, kit):
    rows, labels = kit.data(8, classes=classes, missing=True, width=3)
    categories = [*VALUES, 5, np.nan]  # With one that was never seen.
    if library == "xgboost":
        options = {
            "feature_types": ["q", "c", "c"],
            "enable_categorical": True,
            "max_cat_to_onehot": 1,
        }
        model = xgboost.XGBClassifier(n_estimators=5, max_depth=3, **options).fit(rows, labels)
    elif library == "lightgbm":
        options = {"min_data_per_group": 1, "cat_smooth": 1, "max_cat_to_onehot": 1, "verbose": -1}
        model = lightgbm.LGBMClassifier(n_estimators=5, num_leaves=6, learning_rate=0.4, **options)
        model.fit(rows, labels, categorical_feature=[1, 2])
    else:
        rows[:, 1:], categories = 10 * rows[:, 1:] + 3, [3, 13, 23, 33, 43, np.nan]
        model = ensemble.HistGradientBoostingClassifier(
            max_iter=5, max_depth=3, categorical_features=[1, 2]
        )
        model.fit(rows, labels)
    assert load(model)._forest.is_categorical.any()
    table = kit.table(model, [[-99, *VALUES, 99, np.nan], categories, categories])
    for feature in range(3):
        assert_exact(kit, model, table, [feature], allow_missing=True)
        assert_exact(kit, model, table[:-1, :-1, :-1], [feature], allow_missing=False)


@pytest.mark.parametrize("kind", ["xgb", "lgb", "forest"])
def test_bounds_and_whole_numbers(kind, kit):
    rows, labels = kit.data(9, width=3)
    rows += np.random.default_rng(0).uniform(-0.5, 0.5, rows.shape)
    model = kit.fit(kind).fit(rows, labels)
    domain = Domain(bounds={0: (0.5, 3), 1: (None, 2.9), 2: (2, 2)}, integers=[0, 1])
    table = kit.table(model, [[1, 2, 3], [-1, 0, 1, 2], [2]])
    options = {"domain": domain, "threshold": table[..., 1].mean()}
    for feature in (0, 1):
        assert_exact(kit, model, table, [feature], **options)
    pair = check(model, [0, 1, 2], gap=0, **options).pair
    assert (
        set(pair[:, 0]) <= {1, 2, 3} and set(pair[:, 1]) <= {-1, 0, 1, 2} and set(pair[:, 2]) == {2}
    )
    assert check(model, [2], gap=0, domain=domain).decided_by == "unused"


@pytest.mark.parametrize("group", ["one_hot", "at_most_one"])
def test_a_one_hot_group_is_one_feature(group, kit):
    rows, labels = kit.data(10, width=2)
    codes = np.eye(5) if group == "one_hot" else np.eye(5, 4)

    def expand(rows):
        return np.column_stack([rows[:, 1], codes[rows[:, 0].astype(int)]])

    model = kit.fit("xgb").fit(expand(rows), labels)
    grid = np.array(list(itertools.product(VALUES, VALUES)))
    table, columns = model.predict_proba(expand(grid)).reshape(5, 5, 2), range(1, len(codes.T) + 1)
    found = audit(kit.dense(model), domain=Domain(**{group: [columns]}), tolerance=1e-4)
    assert len(found.findings) == 2 and len(found["f2"].features) == len(columns)
    for name, axis in (("f2", 0), ("f0", 1)):
        assert found[name].low == pytest.approx(kit.largest_gap(table, [axis]), abs=1e-4)
        assert all(row in codes.tolist() for row in found[name].pair[:, 1:].tolist())


@pytest.mark.parametrize(
    ("kind", "classes"), [("xgb", 2), ("forest", 2), ("lgb", 3), ("forest", 3)]
)
def test_an_audits_interval_holds_the_largest_gap(kind, classes, kit):
    model, calls = kit.fit(kind, 2, classes=classes, width=5), []
    table = kit.table(model, [VALUES] * 5)
    found = audit(
        kit.dense(model),
        gap=0.15,
        tolerance=0.002,
        workers=1,
        progress=lambda *call: calls.append(call),
    )
    for feature, name in enumerate(load(model).features):
        largest, finding = kit.largest_gap(table, [feature]), found[name]
        assert finding.verdict == kit.verdict(table, [feature], 0.15)
        if largest <= 0:
            assert (finding.low, finding.high, finding.pair) == (None, None, None)
        else:
            assert finding.high - 0.002 <= finding.low <= largest + 1e-9 and largest <= finding.high
            kit.assert_replays(model, finding, [feature], finding.low - 1e-9)
    lows = [finding.low or 0 for finding in found.findings]
    assert lows == sorted(lows, reverse=True) and calls[-1] == (5, 5)


@pytest.mark.parametrize("kind", ["xgb", "lgb-blank", "forest"])
def test_the_pair_bound_is_each_trees_best_pair(kind, kit):
    loaded = load(kit.fit(kind, 3, missing=True, width=3))
    forest, verifier = loaded._forest, Verifier(loaded, None, allow_missing=True)
    (goal,) = make_question(forest, 0.1, 0.5, None).goals()
    grid = np.array(list(itertools.product([*FINE, np.nan], repeat=3)))
    trees = [
        type(forest)(
            **{n: getattr(forest, n) for n in forest.__dataclass_fields__} | {"roots": root[None]}
        )
        for root in forest.roots
    ]
    values = [tree.margins(grid).reshape(12, 12, 12) for tree in trees]
    for features in ([0], [1], [0, 2]):
        expected = sum(np.ptp(leaves, axis=tuple(features)).max() for leaves in values)
        assert verifier._pair_bound(verifier.free(features), goal, math.inf) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("solver", SOLVERS)
def test_subset_sum(solver, kit, tmp_path):
    def verdict(total, gap):
        stumps = [(0, 1, 0, 2), (1, 1, 0, 7), (2, 1, 0, 11), (3, 1, -total - 0.5, -total + 0.5)]
        return check(
            kit.stumps(tmp_path / "m.json", stumps), [3], gap=gap, solver=SOLVERS[solver]
        ).verdict

    assert [verdict(9, 0.122), verdict(9, 0.123), verdict(10, 0)] == [
        "sensitive",
        *["insensitive"] * 2,
    ]


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_base_score_counts(solver, kit, tmp_path):
    path = kit.stumps(tmp_path / "m.json", [(0, 1, -4, -0.5)], base=0.9)
    result = check(path, [0], gap=0.345, solver=SOLVERS[solver])
    assert result.probabilities == pytest.approx([0.845, 0.142], abs=5e-4)
    beyond = check(path, [0], gap=0.346, solver=SOLVERS[solver])
    assert beyond.decided_by and beyond.unreached == ("a probability of 0.846 or more",)


def test_a_margin_of_zero_is_on_one_side_only(kit, tmp_path):
    for leaves, verdict in (
        ((-1, 0), "unknown"),
        ((0, 0), "unknown"),
        ((0, 1), "sensitive"),
    ):
        path = kit.stumps(tmp_path / "m.json", [(0, 1, *leaves)])
        assert {check(path, [0], gap=0, solver=solver).verdict for solver in SOLVERS.values()} == {
            verdict
        }


def test_a_forests_ties_are_decided(kit):
    model = ensemble.RandomForestClassifier(10, random_state=0).fit(
        rows := kit.data(1)[0], rows[:, :3].sum(1) > 6
    )
    table = kit.table(model, [VALUES] * 4)
    for feature in (0, 3):
        largest = round(kit.largest_gap(table, [feature]), 9)
        assert largest * 10 == round(largest * 10) and largest > 0
        for solver in (Solver(), BARE):
            gap = min(largest, 0.4)
            kit.assert_replays(
                model, check(model, [feature], gap=gap, solver=solver), [feature], gap
            )


def test_rounding_in_float32_gives_no_false_certificate(kit, tmp_path):
    # In exact arithmetic the margins are -0.9 and -0.3. XGBoost loses the -0.6 beside 2**25.
    stumps = [
        (1, 1, 2**25, 2**25),
        (1, 1, -0.6, -0.6),
        (1, 1, -(2**25), -(2**25)),
        (0, 1, -0.3, 0.3),
    ]
    assert check(kit.stumps(tmp_path / "m.json", stumps), [0], gap=0.05).verdict == "sensitive"


def test_a_coarse_precision_costs_time_but_not_the_truth(kit, monkeypatch):
    model, replays = kit.fit("xgb", 1), []
    table, replay = kit.table(model, [VALUES] * 4), WitnessBuilder.confirm
    monkeypatch.setattr(
        WitnessBuilder, "confirm", lambda *a: replays.append(replay(*a)) or replays[-1]
    )
    solvers = [
        Solver(encoding=kind, precision=10, shortcuts=False) for kind in ("paper", "strengthened")
    ]
    assert len(assert_exact(kit, model, table, [1], solvers=solvers)) == 2 and None in replays


def test_two_classes_can_be_chosen(kit):
    rows, labels = kit.data(0, classes=4, width=3)
    model = kit.fit("lgb").fit(rows, np.array(list("abcd"))[labels])
    winners, verdicts = kit.table(model, [VALUES] * 3).argmax(-1), set()
    for first, second in itertools.combinations(range(4), 2):
        flips = ((winners == first).any(2) & (winners == second).any(2)).any()
        result = check(model, [2], gap=0, classes=["abcd"[second], "abcd"[first]])
        assert result.verdict == ("sensitive" if flips else "insensitive")
        assert f"between {'abcd'[first]} and {'abcd'[second]} alone" in repr(result)
        verdicts.add(result.verdict)
    assert len(verdicts) == 2


def test_a_side_that_is_never_reached_is_named(kit, tmp_path):
    # The best leaves add up to 3, but no input reaches both.
    path = kit.stumps(tmp_path / "m.json", [(0, 1, -3, 0), (1, 1, 1.5, -2), (1, 1, -2, 1.5)])
    result = check(path, [0], gap=0.05)
    assert (result.verdict, result.unreached) == ("unknown", ("a probability of 0.55 or more",))
    assert all(words in repr(result) for words in ("No input gives", "threshold 0.5", "no NaN"))
    assert check(path, [0], gap=0.05, threshold=0.2).verdict == "sensitive"
    assert check(path, [1], gap=0.05, threshold=0.2).unreached == ()


def test_a_pair_is_a_real_row_if_one_will_do_and_else_near_one(kit):
    model, rows = kit.fit("xgb", 1), kit.data(1)[0][:3] + 0.25
    table, frozen = kit.table(model, [VALUES] * 4), rows.copy()
    on_rows = max(
        kit.largest_gap(table[a : a + 1, :, c : c + 1, d : d + 1], [1])
        for a, _, c, d in rows.astype(int)
    )
    anywhere = kit.largest_gap(table, [1])
    assert 0 < on_rows < anywhere - 1e-3
    for gap in (on_rows - 1e-4, anywhere - 1e-4):
        result = check(model, [1], gap=gap, rows=rows)
        kit.assert_replays(model, result, [1], gap)
        moved = {f"f{at}" for at in (0, 2, 3) if result.pair[0, at] != rows[result.start, at]}
        assert set(result.moved) == moved and bool(moved) == (gap > on_rows) and len(moved) < 3
    assert (rows == frozen).all()


def test_the_lowest_interval_of_a_huge_cut_has_a_value(kit, tmp_path):
    result = check(kit.stumps(tmp_path / "m.json", [(0, -1e30, -3, 3)]), [0])
    assert np.float32(result.pair[1, 0]) < np.float32(-1e30) <= result.pair[0, 0]
