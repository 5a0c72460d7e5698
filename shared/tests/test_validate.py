import math
from typing import Literal

import numpy as np
import pytest

from offprints.shared.errors import InputError
from offprints.shared.validate import (
    check_choice,
    check_counts,
    check_float,
    check_int,
    check_positive,
)


@pytest.mark.parametrize("value", [0, -1, 2.0, True, "3", None, math.nan])
def test_a_count_is_a_whole_number_above_zero(value):
    with pytest.raises(InputError, match=r"`steps` is .* at least 1"):
        check_counts(fine=1, steps=value)


def test_numpys_integers_become_plain_ones_within_their_range():
    assert type(check_int("k", np.int64(0), least=0, below=3)) is int
    with pytest.raises(InputError, match="from 0 to 2"):
        check_int("k", 3, least=0, below=3)


@pytest.mark.parametrize("value", [0, -0.5, math.inf, math.nan, True, "1", None])
def test_a_rate_is_finite_and_above_zero(value):
    with pytest.raises(InputError, match="`rate`"):
        check_positive(fine=np.float32(1e-9), rate=value)


def test_a_wrong_choice_lists_the_right_ones():
    with pytest.raises(InputError, match=r"`mode` is 'c'\. Use one of a, b"):
        check_choice("mode", "c", Literal["a", "b"])


@pytest.mark.parametrize("value", [-0.1, 1, 10**400, math.nan, False])
def test_a_number_outside_its_bounds_is_told_them(value):
    assert check_float("share", 0, least=0, below=1) == 0.0
    with pytest.raises(InputError, match=r"`share` .* number of at least 0 and below 1\."):
        check_float("share", value, least=0, below=1)
