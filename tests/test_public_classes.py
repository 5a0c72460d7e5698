"""What users pickle names public paths, which stay when private modules move."""

import inspect
import pickle
from importlib import import_module
from pathlib import Path

import pytest

PACKAGES = sorted(path.name for path in Path(__file__).parents[1].glob("packages/*/src/*/*"))


@pytest.mark.parametrize("name", PACKAGES)
def test_a_public_class_is_pickled_by_its_public_path(name):
    package = import_module(f"offprints.{name}")
    classes = [value for key in package.__all__ if inspect.isclass(value := getattr(package, key))]
    assert classes
    for cls in classes:
        assert cls.__module__ == package.__name__, f"{cls.__name__} lacks @public"
        assert pickle.loads(pickle.dumps(cls)) is cls
