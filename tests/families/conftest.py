"""Each package that takes a language model does its main job on each family of today's models.

A module's `REFUSED` maps each family that it cannot take to words of its message.
"""

import pytest

from testkit.families import FAMILIES, save_family


@pytest.fixture(scope="session", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint(family, tmp_path_factory):
    """The folder of a tiny random model of the family. Tests must not change it."""
    return save_family(family, tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
