"""Every command guards its `--out` and its sizes, and every gate takes the contract."""

import contextlib
import dataclasses
import inspect
import typing
from importlib import import_module
from pathlib import Path

import pytest
from cyclopts import ValidationError

from testkit.gates import gate_names

PACKAGES = sorted(Path(__file__).parents[1].glob("packages/*/pyproject.toml"))
# Their folder may be named in a configuration file, or their `--out` is one file.
CLAIM_BY_THEMSELVES = {"chipo-trl train", "chipo-trl sweep", "bmc-trl train", "senspb export"}


@pytest.fixture(params=[path.parent for path in PACKAGES], ids=lambda folder: folder.name)
def folder(request):
    return request.param


def app_of(folder):
    return import_module(f"offprints.{folder.name.replace('-', '_')}._cli.app").app


def takes_out(command):
    parameters = inspect.signature(command).parameters
    groups = [p.annotation for p in parameters.values() if dataclasses.is_dataclass(p.annotation)]
    fields = [field.name for group in groups for field in dataclasses.fields(group)]
    return "out" in (*parameters, *fields)


def test_every_out_is_guarded(folder):
    app = app_of(folder)
    commands = {name: app[name].default_command for name in app if not name.startswith("-")}
    unguarded = {
        f"{folder.name} {name}"
        for name, command in commands.items()
        if takes_out(command) and not hasattr(command, "saved_files")
    }
    assert unguarded <= CLAIM_BY_THEMSELVES


def test_every_gate_takes_the_contract(folder):
    test = folder / "tests" / "test_gates.py"
    has_contract = test.exists() and "gate_contract(" in test.read_text("utf-8")
    assert has_contract == bool(gate_names(app_of(folder)))


def holds_int(hint):
    return hint is int or any(map(holds_int, typing.get_args(hint)))


def test_every_count_has_a_limit(folder):
    app, unlimited = app_of(folder), []
    for name in (name for name in app if not name.startswith("-")):
        for argument in app[name].assemble_argument_collection():
            if holds_int(argument.hint) and not argument.children:
                with contextlib.suppress(ValidationError):
                    argument.validate(10**10)
                    unlimited.append(f"{name} {argument.name}")
    assert not unlimited
