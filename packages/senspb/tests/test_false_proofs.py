"""Cases in which a careless reading would prove what is not so."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

from offprints.senspb import Domain, Solver, audit, check, load
from offprints.senspb._method.validate import make_question
from offprints.senspb._method.verifier import Verifier
from offprints.shared.errors import InputError

pytestmark = pytest.mark.usefixtures("in_process")

BOTH = (Solver(), Solver(shortcuts=False))
CODES = np.arange(400) % 4


def test_xgboost_takes_the_zeros_of_a_sparse_matrix_for_missing(tmp_path):
    rows, domain = sparse.csr_matrix(np.eye(2)[CODES % 2]), Domain(one_hot=[[0, 1]])
    model = xgboost.XGBClassifier(n_estimators=9).fit(rows, CODES % 2)
    model.save_model(tmp_path / "model.json")
    result = check(model, [0], domain=domain)
    assert result.verdict == "unknown" and "missing=0" in repr(result)
    assert check(model, [0], rows=rows).flipped_rows == 400
    for source in (model, model.get_booster(), tmp_path / "model.json"):
        result = check(load(source, missing=0), [0], domain=domain)
        expected = model.predict_proba(sparse.csr_matrix(result.pair))[:, 1]
        assert result.probabilities == pytest.approx(expected) and "0 counts as" in result.domain
    with pytest.raises(ValueError, match="`missing` is for an XGBoost"):
        load(DecisionTreeClassifier().fit([[0], [1]], [0, 1]), missing=0)


def test_a_category_that_no_split_lists_is_kept_within_bounds():
    rows = (1.0 + CODES % 3)[:, None]
    options = {"feature_types": ["c"], "enable_categorical": True, "max_cat_to_onehot": 1}
    for chosen in (1, 2, 3):
        model = xgboost.XGBClassifier(n_estimators=9, **options).fit(rows, rows[:, 0] == chosen)
        for more in ({"domain": Domain(bounds={0: (1, 3)})}, {"rows": rows}):
            assert set(check(model, [0], **more).pair[:, 0]) <= {1, 2, 3}


def test_lightgbms_labels_go_to_no_column_that_they_may_not_belong_to(caplog):
    grade = pd.Categorical.from_codes(np.arange(400) % 3, ["A", "B", "C"], ordered=True)
    frame, model = (
        pd.DataFrame({"grade": grade, "zone": CODES}),
        lightgbm.LGBMClassifier(verbose=-1),
    )
    model.fit(frame, (CODES == 3) & (grade != "A"), categorical_feature=["zone"])
    assert check(model, ["zone"]).records[0]["zone"] == 3 and "codes from 0" in caplog.text
    assert check(load(model), ["grade"], rows=frame).records[1]["grade"] == "A"
    assert check(model, ["grade"], rows=frame).pair.tolist() in ([[1, 3], [0, 3]], [[2, 3], [0, 3]])


def test_labels_that_xgboost_cuts_short_are_not_shown():
    frame = pd.DataFrame({"town": pd.Categorical.from_codes(CODES % 2, ["Köln", "Zürich"])})
    model = xgboost.XGBClassifier(n_estimators=9, enable_categorical=True).fit(frame, CODES % 2)
    assert check(model, ["town"]).records[0]["town"] in (1, "Zürich")


def test_rows_must_hold_codes_for_the_labels_that_xgboost_cuts_short():
    frame = pd.DataFrame({"town": pd.Categorical.from_codes(CODES % 2, ["Köln", "Zürich"])})
    model = xgboost.XGBClassifier(n_estimators=9, enable_categorical=True).fit(frame, CODES % 2)
    with pytest.raises(InputError, match=r"texts in 'town'.*beyond ASCII.*cat\.codes"):
        check(model, ["town"], rows=frame)
    codes = frame.assign(town=frame.town.cat.codes)
    assert check(model, ["town"], rows=codes).flipped_rows == len(frame)


@pytest.mark.parametrize("solver", BOTH, ids=["search", "solver"])
def test_a_tie_goes_to_the_earlier_class(solver):
    binary = DecisionTreeClassifier().fit([[0], [0], [0], [1]], [0, 0, 1, 1])
    assert check(binary, [0], gap=0, threshold=1 / 3, solver=solver).verdict == "sensitive"
    for labels, verdict in (([0, 1, 2, 2], "sensitive"), ([0, 1, 0, 2], "unknown")):
        model = DecisionTreeClassifier().fit([[0], [0], [1], [1]], labels)
        result = check(model, [0], gap=0, solver=solver)
        assert result.verdict == verdict and result.decided_by


def test_a_model_that_changed_after_loading_proves_nothing(kit, monkeypatch):
    model, (rows, labels) = kit.fit("forest"), kit.data()
    loaded = load(model)
    model.fit(rows, 1 - labels)
    with pytest.raises(ValueError, match="has changed"):
        check(loaded, [0])
    monkeypatch.setattr(loaded, "_check_unchanged", lambda: None)
    with pytest.raises(ValueError, match="do not predict what"):
        check(loaded, [0], gap=0)


def test_domains_that_print_alike_are_told_apart(kit):
    rows = 1.7e9 + CODES[:, None]
    loaded = load(kit.fit("lgb").fit(rows, CODES > 1))
    domains = [Domain(bounds={0: 1.7e9 + np.array([0, width])}) for width in (0.5, 2)]
    verdicts = [check(loaded, [0], domain=domain).verdict for domain in domains]
    assert verdicts == ["unknown", "sensitive"]


@pytest.mark.parametrize("base", [0.9995, 0.99995, 1e-5])
def test_an_extreme_base_score_is_rounded_as_xgboost_rounds_it(base, kit, tmp_path):
    middle = -np.log(base / (1 - base))
    path = kit.stumps(tmp_path / "m.json", [(0, 1, middle - 1, middle + 1)], base=base)
    high, low = check(path, [0]).probabilities
    assert check(path, [0], gap=min(high - 0.5, 0.5 - low) - 1e-9).verdict == "sensitive"


def test_a_flag_is_shown_as_0_and_1(name, kit):
    rows = 1.0 * (CODES[:, None] % 2)
    found = audit(kit.fit(name).fit(rows, CODES % 2), gap=0)
    if "blank" not in name:
        assert next(iter(found)).pair.tolist() == [[1], [0]]
    assert found.findings[0].name in found and found.findings[0].verdict == "sensitive"


def test_a_goal_that_ran_out_of_its_share_is_tried_again(kit, monkeypatch):
    calls = []

    def solve(_, __, ___, goal, ____):
        calls.append(goal.direction.tolist())
        if len(calls) == 1:
            raise TimeoutError

    monkeypatch.setattr(Verifier, "_solve", solve)
    assert check(kit.fit("lgb", classes=3), [0], solver=BOTH[1]).verdict == "insensitive"
    assert len(calls) == 4 and calls[0] == calls[3]


def test_a_pair_bound_that_is_tight_proves_only_what_is_so(kit, tmp_path):
    loaded = load(kit.stumps(tmp_path / "m.json", [(0, 1, -1, 1)]))  # Its gap is 0.23106.
    verifier = Verifier(loaded, None, allow_missing=False)
    for gap, proof in ((0.231, None), (0.2311, "bound")):
        question = make_question(loaded._forest, gap, 0.5, None)
        outcome, _ = verifier.shortcut(verifier.free([0]), question, np.inf, steps=0)
        assert outcome.decided_by == proof
