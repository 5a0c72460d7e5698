"""The longer steps of `find` and `verify`. None imports torch until it needs a local model."""

from collections.abc import Sequence
from pathlib import Path

from offprints.shared.cli.user_code import load_function
from offprints.shared.progress import tracker

from .._adapters.cache import batches
from .._adapters.phrases import Pair
from .._math.rates import Judge
from .._method.embeddings import Embeddings
from .._method.failures import labels_among
from .._method.llm_judge import llm_judge, llm_labels
from . import label_queue
from .options import ChatFlags, LabelFlags


def collect_labels(
    embeddings: Embeddings,
    wanted: Sequence[Pair],
    sources: LabelFlags,
    chat_flags: ChatFlags,
    *,
    ask: Path | None,
    trust_remote_code: bool,
    out: Path | None,
) -> dict[Pair, int]:
    """Read the known labels, and ask the user and then a chat model for the other `wanted` ones."""

    def read_known() -> dict[Pair, int]:
        answers = [ask] if ask and label_queue.answered(ask) else []
        return labels_among(embeddings, sources.read(embeddings.phrases, *answers))

    labels, chat = read_known(), chat_flags.load(out, trust_remote_code=trust_remote_code)
    if ask:
        label_queue.ask([pair for pair in wanted if pair not in labels], ask)
        labels = read_known()
    if chat:
        guessed, groups = {}, batches([pair for pair in wanted if pair not in labels], 200)
        with tracker("Labelling") as update:
            for done, group in enumerate(groups):
                update(done, len(groups))
                guessed |= llm_labels(group, chat)
        labels |= guessed
        if out and guessed:
            label_queue.add_labels(guessed, out / "llm-labels.csv")
    return labels


def load_judge(
    chat_flags: ChatFlags,
    nli: str | None,
    function: str | None,
    *,
    trust_remote_code: bool,
    cache: Path | None,
) -> Judge:
    """The judge that --llm, --nli or --function names."""
    if chat := chat_flags.load(cache, trust_remote_code=trust_remote_code):
        chat(["Say yes."])  # A wrong address or key must show before the long work.
        return llm_judge(chat)
    if nli:
        from .._adapters.nli import nli_judge

        return nli_judge(nli, cache=cache, trust_remote_code=trust_remote_code)
    return load_function(str(function), "--function")
