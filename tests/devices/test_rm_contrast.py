import json
from pathlib import Path

from offprints.rm_contrast._cli.app import main
from testkit.commands import result_on
from testkit.families import save_family

ROW = {"prompt": "A colour?", "chosen": "Deep blue. It is calm.", "rejected": "Red. It is warm."}


def test_the_rewards_of_the_rewrites(assert_as_on_cpu):
    folder = save_family("Llama-3.2", "reward", classifier=True)
    Path("pairs.jsonl").write_text(json.dumps(ROW))
    flags = "--data pairs.jsonl --rules --minimal 0 --attributes verbosity,politeness"

    def rewards(device, dtype):
        found = result_on(device, dtype, main, "explain", folder, *flags.split())
        return [rewrite["score"] for rewrite in found["rewrites"]]

    assert_as_on_cpu(rewards)
