"""Damaged files are read or refused in one line, and never crash a reader."""

import re

import pytest

from offprints.senspb import load
from offprints.senspb._adapters import model_files
from offprints.shared.errors import InputError
from testkit.fuzz import assert_reads_or_refuses


@pytest.fixture
def saved(kit, tmp_path, monkeypatch):
    """A model's file, which only our own readers see: the libraries' can crash on damage."""
    monkeypatch.setattr(model_files, "_is_installed", lambda library: False)

    def save(kind):
        model, path = kit.fit(kind), tmp_path / "model.json"
        (model.booster_ if kind == "lgb" else model).save_model(path)
        return path

    return save


@pytest.mark.parametrize("kind", ["xgb", "xgb-dart", "lgb"])
def test_a_model(kind, saved, monkeypatch):
    monkeypatch.setattr(
        model_files, "_binary", lambda *_, **__: pytest.fail("it was read as binary")
    )
    path = saved(kind)
    assert_reads_or_refuses(lambda: load(path), path)


@pytest.mark.parametrize(
    "field, value, fault",
    [
        ("num_leaves", "1000", "splits and leaves"),
        ("split_feature", "-1", "splits and leaves"),
        ("num_cat", "7", "categories"),
        ("num_class", "3", "numbers of classes"),
        ("max_feature_idx", "99999999999", "features"),
    ],
)
def test_counts_that_lightgbm_would_trust_are_checked(field, value, fault, saved):
    path = saved("lgb")
    path.write_text(re.sub(rf"(?m)^{field}=\d+", f"{field}={value}", path.read_text(), count=1))
    with pytest.raises(InputError, match=fault):
        load(path)
