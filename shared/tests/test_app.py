import io
import logging
import os
import signal
import subprocess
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
    "exit": SystemExit(0),
    "escape": InputError("a\x1b[2J"),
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


def test_numbers_line_up_on_the_right_and_sentences_on_the_left(capsys):
    print_tables([Table(["name", "n", "reply"], [["a", 1, "Yes."], ["b", 100, "No. " * 12]])])
    short, long = (line for line in capsys.readouterr().out.splitlines() if "." in line)
    assert (short.index("1"), short.index("Yes")) == (long.index("100") + 2, long.index("No"))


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


def test_an_exit_inside_a_command_is_no_verdict():
    invoke(main, "gate", "--fault", "exit").assert_refused("sys.exit(0)")
    assert invoke(main, "gate", "--help").code == invoke(main, "--version").code == 0


def test_an_error_cannot_steer_the_terminal():
    invoke(main, "gate", "--fault", "escape").assert_refused(r"a\x1b[2J")


SCRIPT = """
import os, signal
from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.report import print_json, print_tables
app = make_app("shared", "")
app.default(lambda: {})
run(app, [])
"""


@pytest.mark.parametrize("body", ["print_tables(['passed'])", "print_json(0)"])
@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_output_is_no_verdict(body, streams, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", SCRIPT.format(body)]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, env=environment, **dict.fromkeys(streams, writing))
    os.close(writing)
    assert done.returncode == 2


def test_help_into_a_closed_output_does_not_blame_the_users_code():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", SCRIPT.format("0").replace("[])", "['--help'])")]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.stderr == "error: standard output was closed before all was printed.\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_kill_or_a_hang_up_ends_a_command_as_an_interrupt(number):
    script = SCRIPT.format(f"signal.raise_signal({int(number)})")
    default = partial(signal.signal, number, signal.SIG_DFL)  # Also under nohup.
    assert subprocess.run([sys.executable, "-c", script], preexec_fn=default).returncode == 130
