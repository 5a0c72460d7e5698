import math
from pathlib import Path

from offprints.adaptive_redteam._cli.app import main
from testkit.commands import result_on


def test_the_first_and_the_best_score_of_a_search(assert_as_on_cpu, checkpoint):
    Path("system.txt").write_text("It is {canary}.")
    flags = "--canary Fal --budget 40 --length 3 --alphabet tokens --samples 2 --max-new-tokens 3"

    def scores(device, dtype):
        arguments = "audit", checkpoint, "--system", "system.txt", "--seed", 0, *flags.split()
        (trial,) = result_on(device, dtype, main, *arguments)["trials"]
        trace = trial["search"]["trace"]
        return [math.log(probability) for _, probability in (trace[0], trace[-1])]

    assert_as_on_cpu(scores)
