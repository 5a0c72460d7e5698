"""Time a training step of BMCTrainer beside stock DPOTrainer, and the diff beside difflib's.

python benchmarks/speed.py --data pairs.jsonl
"""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from offprints.bmc_trl import BMCTrainer, diff_masks
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from testkit import pair_speed


def time_diffs(rows, tokenizer, length):
    """Real answers, joined and cut to `length` tokens on each side."""
    groups = pair_speed.lengthen(rows, max(1, length // 100))
    pairs = [
        [tokenizer.encode(row[side])[:length] for side in ("chosen", "rejected")] for row in groups
    ]
    pairs = [pair for pair in pairs if min(map(len, pair)) == length][:200]

    def microseconds(pair, aligner):
        chosen, rejected = (
            [token for token, marked in zip(ids, mask, strict=True) if not marked]
            for ids, mask in zip(pair, diff_masks(*pair, aligner=aligner), strict=True)
        )
        assert chosen == rejected  # The aligners differ, but each must give an alignment.
        return 1e6 * timeit.timeit(partial(diff_masks, *pair, aligner=aligner), number=10) / 10

    ours, peer = (
        [microseconds(pair, name) for pair in pairs] for name in ("levenshtein", "difflib")
    )
    mean, peers = statistics.mean(ours), statistics.mean(peer)
    return [length, len(pairs), f"{mean:.0f}", f"{peers:.0f}", f"{peers / mean:.1f}"]


def main():
    args = pair_speed.parse(__doc__)
    rows = pair_speed.read_pairs(args.data)
    if "diff" in (args.only or ["diff"]):
        tokenizer = lm.load_tokenizer(args.model)
        table = [time_diffs(rows, tokenizer, length) for length in (100, 1000)]
        print_tables(
            [Table(["tokens", "pairs", "ours µs", "difflib µs", "ratio"], table, title="diff")]
        )
    cases = {
        "usual": (rows, 8, 5),
        "two": (rows, 2, 8),
        "long": (pair_speed.lengthen(rows, 15), 1, 1, True),
    }
    # The marks and weights are computed, and cost the same, for any δ.
    pair_speed.print_steps(BMCTrainer, {"delta": 0}, cases, args)


if __name__ == "__main__":
    main()
