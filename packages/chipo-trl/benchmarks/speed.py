"""Time a training step of ChiPOTrainer beside stock DPOTrainer, and compare their peak memory.

python benchmarks/speed.py --data pairs.jsonl
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from offprints.chipo_trl import ChiPOTrainer
from testkit import pair_counts, pair_speed


def main():
    args = pair_speed.parse(__doc__)
    rows = pair_speed.read_pairs(args.data)
    short = [{**row, "prompt": "Solve:"} for row in rows]
    cases = {
        "usual": (rows, 8, 5),
        "two": (rows, 2, 8),
        "one": (rows, 1, 12),
        "short": (short, 8, 2),
        "short-one": (short, 1, 12),
        "long": (pair_speed.lengthen(rows, 15), 1, 1, True),
    }
    # The link costs the same for any α.
    pair_speed.print_steps(ChiPOTrainer, {"alpha": 0}, cases, args)
    if "epochs" in (args.only or ["epochs"]):
        first = pair_speed.read_pairs(args.data, shuffle=False)
        pair_speed.print_epochs(ChiPOTrainer, {"alpha": 0}, first, args.model)
    if "budget" in (args.only or ["budget"]):
        pair_speed.print_budget(ChiPOTrainer, rows, args.model)
    if "counts" in (args.only or ["counts"]):
        pair_counts.print_counts(rows, args.model)


if __name__ == "__main__":
    main()
