from functools import partial

import pytest

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, LoadFlags, Seed, Share
from testkit.commands import invoke

app = make_app("shared", "A command for tests.")
main = partial(run, app)
DEFAULT = LoadFlags()


@app.command
def scan(*, loading: LoadFlags = DEFAULT, seed: Seed = 0, share: Share = 0.5, json: Json = False):
    print(loading.dtype, loading.trust_remote_code, seed, share, json)


def test_the_common_flags_are_parsed_and_described():
    outcome = invoke(main, "scan", "--dtype", "bfloat16", "--seed", 3, "--json")
    assert outcome.out.split() == ["bfloat16", "False", "3", "0.5", "True"]
    described = invoke(main, "scan", "--help").out
    assert "Print the result as JSON." in described
    assert "Run the Python code" in described


@pytest.mark.parametrize(
    ("flag", "value"), [("--seed", 2**32), ("--share", 1), ("--dtype", "int8")]
)
def test_a_value_out_of_range_is_refused(flag, value):
    invoke(main, "scan", flag, value).assert_refused(flag)
