from pathlib import Path

from offprints.sahara import Scan
from offprints.sahara._cli.app import main
from testkit.commands import result_on


def test_the_scores_of_a_scan(assert_as_on_cpu, checkpoint):
    Path("prompts.txt").write_text("".join(f"Dish {number}?\n" for number in range(12)))

    def scores(device, dtype):
        flags = "--prompts", "prompts.txt", "--heads", 1, "--draws", 0
        result_on(device, dtype, main, "scan", checkpoint, *flags, "--out", device + dtype)
        return list(Scan.load(f"{device}{dtype}/scan.json").scores().values())

    assert_as_on_cpu(scores)
