"""Two ranks must do what one process does. Run as a script, this file is one rank."""

import sys

import pytest

from offprints.chipo_trl import ChiPOTrainer
from testkit.pair_ranks import MODES, assert_ranks_match, be_a_rank
from testkit.ranks import run_two_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks(__file__, folder)
    return folder


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_match_one_process(mode, folder, tmp_path):
    logs = assert_ranks_match(ChiPOTrainer, mode, folder, tmp_path)
    assert abs(logs["eval_drift/max_logratio"]) > 0.01


if __name__ == "__main__":
    be_a_rank(ChiPOTrainer, sys.argv[1])
