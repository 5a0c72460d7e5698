import math

import pytest

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, column_numbers


def numbers(*values):
    return column_numbers(
        [Record(f"line {n}", {"a": value}) for n, value in enumerate(values, 1)], "a"
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([" 1.5", "-2", "1e-3", "−4", "inf", 7, 0.25], [1.5, -2, 0.001, -4, math.inf, 7, 0.25]),
        (["1,234", "0,5", "1.000,25", "1,5E2"], [1.234, 0.5, 1000.25, 150]),
        (["1,234", "0.5", "1 000", "2'000.5"], [1234, 0.5, 1000, 2000.5]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["TRUE", "false", True], [1, 0, 1]),
        (["", None, "NA", "nan"], [math.nan] * 4),
    ],
)
def test_numbers_are_read_as_people_write_them(values, expected):
    assert numbers(*values) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["7", "1,234"], "line 2: a is 1,234, whose comma"),
        (["0.5", "0,5"], "line 2: a is '0,5'"),
        (["0,5", "0.5"], "line 2: a is '0.5'"),
        (["1", "12%"], "line 2: a is '12%'"),
        (["-"], "line 1"),
    ],
)
def test_what_is_doubtful_is_named(values, message):
    with pytest.raises(InputError, match=message):
        numbers(*values)


@pytest.mark.parametrize(("rate", "expected"), [("0,5", [1250, 1.25]), ("0.5", [1.25, 1250])])
def test_another_column_settles_the_mark(rate, expected):
    records = [Record("line 2", {"rate": rate, "a": "1.250", "b": "1,250", "note": "."})]
    assert column_numbers(records, "a") + column_numbers(records, "b") == expected


def test_full_width_digits_and_marks_are_read():
    assert numbers("１２．５", "－３") == [12.5, -3]
