"""The contract that every gate takes: it exits 0 only if it could have failed."""

import inspect

import pytest

from .commands import invoke

# Name -> what the gate is given.
CASES = {
    "sound": "enough good evidence, on which it passes",
    "empty": "no rows, prompts or items",
    "tiny": "too little data to find anything, whatever the data says",
    "constant": "a model, scorer or column that gives the same whatever it is asked",
    "unreadable": "a damaged file, or replies that cannot be parsed",
}


def gate_names(app):
    """The commands that return an exit code."""
    names = (name for name in app if not name.startswith("-"))
    return {n for n in names if inspect.signature(app[n].default_command).return_annotation is int}


def gate_contract(app, main, gates):
    """A test of all of a package's gates, to be assigned to a name in its `test_gates.py`.

    Args:
        gates: From a gate's name to a function of a key of `CASES` and pytest's `request`. It
            writes any files into the current folder, and gives the command's arguments.
    """
    assert set(gates) == gate_names(app), "every command that returns an exit code is a gate"

    @pytest.mark.parametrize("case", CASES)
    @pytest.mark.parametrize("gate", gates)
    def test(gate, case, request, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        outcome = invoke(main, gate, *gates[gate](case, request))
        assert outcome.code in ((0,) if case == "sound" else (1, 2, 3)), outcome
        # It was the input that was refused: no flag was mistyped, and nothing crashed.
        assert "Unknown option" not in outcome.err and "--debug" not in outcome.err, outcome

    return test
