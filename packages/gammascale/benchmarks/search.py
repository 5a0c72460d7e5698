"""Does the default search find the grid's exponents, and in how many runs?

python benchmarks/search.py
"""

import time
from dataclasses import replace

import torch
from claim import RECIPE, net

from offprints.gammascale import sweep
from offprints.gammascale._cli.demo import digits
from offprints.gammascale._method.config import decades
from offprints.shared.cli.report import Table, print_tables

GRID = decades(1e-14, 1e12, 1)
SETTINGS = {
    "SGD, L = 2": (2, {}),
    "SGD, L = 3": (3, {}),
    "SGD, L = 4": (4, {}),
    "Cross-entropy, L = 3": (3, {"loss": "cross-entropy"}),
    "Adam, L = 3": (3, {"optimizer": "adam"}),
}


def main():
    torch.set_num_threads(1)
    rows, data = [], digits()
    for name, (depth, changes) in SETTINGS.items():
        recipe = replace(RECIPE, steps=1000, **changes)
        for method, rates in (("grid", GRID), ("search", None)):
            began = time.process_time()
            found = sweep(net(depth), data, recipe=recipe, learning_rates=rates)
            exponents = found.lazy, found.rich, found.lazy_floor, found.rich_floor
            seconds = f"{time.process_time() - began:.0f}"
            rows.append([name, method, len(found.cells), seconds, *map(str, exponents)])
            print(*rows[-1], sep=" | ", flush=True)
    header = "setting", "", "runs", "CPU s", "lazy", "rich", "lazy floor", "rich floor"
    print_tables([Table(header, rows)])


if __name__ == "__main__":
    main()
