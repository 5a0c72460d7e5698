from pathlib import Path

import numpy as np

from offprints.ted_thesaurus import Embeddings
from offprints.ted_thesaurus._cli.app import main
from testkit.commands import result_on


def test_the_embeddings(assert_as_on_cpu, checkpoint):
    Path("phrases.txt").write_text("sad\nwitty\n")
    Path("prompts.txt").write_text("Why?\n")
    flags = "--phrases phrases.txt --prompts prompts.txt --setting steering --max-new-tokens 1"
    flags += " --method gradients"

    def vectors(device, dtype):
        result_on(device, dtype, main, "build", checkpoint, *flags.split(), "--out", device + dtype)
        embeddings = Embeddings.load(device + dtype)
        return np.stack([embeddings[phrase] for phrase in embeddings])

    assert_as_on_cpu(vectors)
