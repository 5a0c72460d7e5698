import io
import logging
import sys
from functools import partial

import pytest

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.errors import InputError, missing_extra
from testkit.commands import invoke

app = make_app("shared", "A command for tests.")
main = partial(run, app)
FAULTS = {
    "input": InputError("a.csv, line 3:\nit is empty."),
    "bug": KeyError("oops"),
    "interrupt": KeyboardInterrupt("Step 3 is saved."),
}


@app.command
def gate(*, fault: str = "", code: int = 0):
    if fault:
        raise FAULTS[fault]
    logging.getLogger("offprints.shared").warning("mind this")
    print_tables([Table(["name"], [["[bold]:smile:[/]"]])])
    return code


def test_the_result_goes_to_stdout_as_plain_text_and_warnings_to_stderr():
    outcome = invoke(main, "gate", "--code", 3)
    assert (outcome.code, outcome.err) == (3, "warning: mind this\n")
    assert "[bold]:smile:[/]" in outcome.out


def test_bad_input_and_bad_flags_are_one_line():
    invoke(main, "gate", "--fault", "input").assert_refused("a.csv, line 3: it is empty.")
    invoke(main, "gate", "--cod", 1).assert_refused("--code")


@pytest.mark.parametrize("debug", [[], ["--debug"]])
def test_a_traceback_is_shown_only_on_request(debug):
    outcome = invoke(main, "gate", "--fault", "bug", *debug)
    assert outcome.code == 2
    assert ("Traceback" in outcome.err) == bool(debug)


def test_an_interrupt_says_what_was_kept():
    outcome = invoke(main, "gate", "--fault", "interrupt")
    assert (outcome.code, outcome.err) == (130, "Interrupted. Step 3 is saved.\n")


def test_a_missing_extra_names_its_install_command():
    assert missing_extra("json", package="a", extra="b") is None
    assert './packages/a[b]"' in missing_extra("no_such_module", package="a", extra="b")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_output_is_utf8_where_the_locale_has_no_greek(encoding, monkeypatch):
    greek = make_app("shared", "A command that prints χ.")
    greek.default(lambda: print_tables(["χ"]))
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    with pytest.raises(SystemExit, match="0"):
        run(greek, [])
    stream.flush()
    assert stream.buffer.getvalue().decode().strip() == "χ"
