"""The requests a second of `ted-thesaurus find` and `verify`, beside 32 bare client threads."""

import sys
from itertools import permutations
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from offprints.ted_thesaurus import embed_phrases
from offprints.ted_thesaurus._adapters.known_answers import LABELS, TEXTS
from offprints.ted_thesaurus._cli.app import main
from offprints.ted_thesaurus._cli.label_queue import write_labels
from testkit.commands import invoke
from testkit.servers import completion
from testkit.throughput import measure
from testkit.tiny import tiny_model, tiny_tokenizer

PHRASES = [f"{number} word" for number in range(38)]
ALL_SIMILAR = "--similar", "-1", "--dissimilar", "-1"


def answer(request: dict) -> object:
    """Right on the items that a model is tried on."""
    message = request["messages"][-1]["content"]
    quoted = message.split('"')
    if "editor" in quoted[0]:
        return completion("yes" if LABELS.get((quoted[1], quoted[3])) == 1 else "no")
    more, less = TEXTS.get(quoted[1], ("", ""))
    return completion("A" if message.find(more) < message.find(less) else "B")


def embedded(folder: str) -> Path:
    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.save_pretrained(Path(folder, "model"))
    tokenizer.save_pretrained(Path(folder, "model"))
    options = {"prompts": ["why"], "setting": "steering", "max_new_tokens": 6, "temperature": 1}
    embeddings = embed_phrases(model, tokenizer, PHRASES, method="gradients", **options)
    embeddings.save(path := Path(folder, "embeddings"))
    return path


def find(url: str, folder: str) -> list[object]:
    return ["find", embedded(folder), *ALL_SIMILAR, "--endpoint", url, "--llm", "labeller"]


def verify(url: str, folder: str) -> list[object]:
    labels, found = Path(folder, "labels.csv"), Path(folder, "found")
    write_labels(dict.fromkeys(permutations(PHRASES[:5], 2), -1), labels)
    invoke(main, "find", embedded(folder), *ALL_SIMILAR, "--labels", labels, "--out", found)
    return ["verify", Path(folder, "model"), found, "--endpoint", url, "--llm", "judge"]


if __name__ == "__main__":
    for arguments in (find, verify):
        measure("offprints.ted_thesaurus", arguments, answer, codes=[0, 3])
