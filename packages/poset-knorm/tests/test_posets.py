"""Building posets and mechanisms."""

import dataclasses
import math
import random
from fractions import Fraction

import numpy as np
import pytest

from offprints.poset_knorm import Mechanism, Poset

CHAIN = Poset(["a", "b", "c"], [("a", "b"), ("b", "c"), ("a", "c")])


def test_only_the_hasse_diagram_is_kept():
    assert (CHAIN.elements, CHAIN.implies) == (("a", "b", "c"), (("a", "b"), ("b", "c")))


def test_skip_logic():
    poset = Poset.from_skip_logic({"daily": "smokes", "both": ["daily", "drinks"], "runs": None})
    assert poset.elements == ("smokes", "daily", "drinks", "both", "runs")
    assert set(poset.implies) == {("daily", "smokes"), ("both", "daily"), ("both", "drinks")}


def test_a_taxonomy_may_put_a_category_under_two_others():
    poset = Poset.from_taxonomy({"pet": ["cat", {"bird": ["hen"]}], "farm": {"hen": None}})
    assert set(poset.implies) == {("cat", "pet"), ("bird", "pet"), ("hen", "bird"), ("hen", "farm")}


def test_a_higher_threshold_implies_a_lower_one():
    poset = Poset.from_thresholds({"age": np.array([65, 18]), "dose": [0.5]})
    assert poset.elements == ("age>=18", "age>=65", "dose>=0.5")
    assert poset.implies == (("age>=65", "age>=18"),)


def test_a_file_joins_all_kinds(tmp_path):
    (path := tmp_path / "poset.toml").write_text(
        """
        version = 1
        elements = ["runs"]
        implies = [["cat", "runs"]]
        skip_logic = { retired = "age>=18" }
        thresholds = { age = [18, 65] }
        taxonomy.kind = { pet = ["cat"] }
        """
    )
    mechanism = Mechanism(Poset.load(path), epsilon=1e9, repair="clear")
    release = mechanism.release(
        {"runs": [1, 0], "retired": [1, 1], "age": [70, 9], "kind": ["cat"] * 2}
    )
    assert release.counts == {
        "runs": 1,
        "age>=18": 1,
        "retired": 1,
        "pet": 2,
        "cat": 1,
        "age>=65": 1,
    }


def test_a_table_of_implications(tmp_path):
    (path := tmp_path / "poset.csv").write_text("Element;Implies\na; b\nc;\n")
    poset = Poset.load(path)
    assert (poset.elements, poset.implies) == (("b", "a", "c"), (("a", "b"),))


BAD_POSETS = {
    "'a' implies 'b' implies 'c' implies 'a'": lambda: Poset(
        CHAIN.elements, [*CHAIN.implies, ("c", "a")]
    ),
    "cycle: 'a' implies 'a'": lambda: Poset(["a"], [("a", "a")]),
    "'d' is no element": lambda: Poset(["a"], [("a", "d")]),
    "name is empty": lambda: Poset.from_skip_logic({"daily": ""}),
    "there twice": lambda: Poset(["a", "a"]),
    "at least one": lambda: Poset([]),
    "Give a list": lambda: Poset("smokes"),
    "Give pairs": lambda: Poset(["a", "b"], ["a", "b"]),
    "Give numbers": lambda: Poset.from_thresholds({"age": [1, math.nan]}),
    "more than case": lambda: Poset.from_taxonomy({"Cat": ["cat"]}, column="kind"),
    "two ways": lambda: Poset.join(*(Poset.from_taxonomy({"a": []}, column=c) for c in "xy")),
}


@pytest.mark.parametrize("words", BAD_POSETS)
def test_a_bad_poset_is_named(words):
    with pytest.raises(ValueError, match=words):
        BAD_POSETS[words]()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("epsilon", value) for value in (0, -1, math.nan, math.inf, "one", True, None, 1e-12)),
        *(("max_records", value) for value in (0, 1.5)),
        ("neighbours", "swap"),
        ("repair", "drop"),
        ("sampler", "insertion"),
    ],
)
def test_a_bad_option_raises_at_construction(name, value):
    with pytest.raises(ValueError, match=f"{name}`? is"):
        Mechanism(CHAIN, **{"epsilon": 1, name: value})


def test_epsilon_adds_up_and_is_rounded_up():
    mechanism = Mechanism(CHAIN, epsilon=0.1, neighbours="replace")
    assert [mechanism.release([]).epsilon for _ in range(10)] == [0.1] * 10
    assert 10 * Fraction(0.1) > 1
    assert mechanism.spent == mechanism.privacy_map(10) == math.nextafter(1, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        mechanism.epsilon = 5


def test_a_release_ignores_the_global_seeds_and_leaves_them_alone():
    def release():
        random.seed(0)
        np.random.seed(0)
        counts = Mechanism(CHAIN, epsilon=1e-6).release([]).counts
        return counts, random.random(), np.random.random()

    first, second = release(), release()
    assert first[0] != second[0]
    assert first[1:] == second[1:] == (random.Random(0).random(), np.random.RandomState(0).rand())
