import subprocess
import sys

import pytest

CHECK = "import sys, {}; print(sorted({!r} & set(sys.modules)))"


def loaded_by(modules, libraries):
    names = ", ".join(f"offprints.shared.{module}" for module in modules.split())
    command = [sys.executable, "-c", CHECK.format(names, libraries)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [
        ("lm.client lm.chat lm.batching trainer.data", {"torch", "transformers"}),
        (
            "cli.app cli.options cli.report cli.training io.records io.plot io.cache torch_utils"
            " io.pair_reader",
            {"numpy", "pyarrow", "matplotlib", "torch"},
        ),
    ],
)
def test_light_modules_load_no_heavy_library(modules, libraries):
    assert loaded_by(modules, libraries) == "[]"
