"""The longer steps of the commands. None imports torch until it needs a local model."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.progress import tracker

from .._adapters.chat import Chat
from .._adapters.known_answers import check_judge, check_labeller
from .._adapters.phrases import Pair
from .._adapters.sizes import batches
from .._math.rates import Judge
from .._method.embeddings import Embeddings
from .._method.failures import labels_among
from .._method.llm_judge import ask_labels, chat_judge, warn_of_unlabelled
from . import label_queue
from .options import ChatFlags, LabelFlags


def check_extends(earlier: Embeddings, phrases: Sequence[str], prompts: Sequence[str]) -> None:
    """Refuse to replace embeddings by some that lack any of their phrases or prompts."""
    kept = {*phrases, *prompts}
    if lost := [text for text in (*earlier.phrases, *earlier.prompts) if text not in kept]:
        raise InputError(
            f"--out holds embeddings with {lost[0]!r:.60}, which these would lack. Choose another "
            "--out, or add --overwrite."
        )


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

    def check(chat: Chat) -> None:
        if out:
            label_queue.answered(out / "llm-labels.csv")  # Refuses someone else's file.
        check_labeller(partial(ask_labels, chat=chat))

    labels = read_known()
    with chat_flags.opened(out, "find", check, trust_remote_code=trust_remote_code) as chat:
        if ask:
            label_queue.ask([pair for pair in wanted if pair not in labels], ask)
            labels = read_known()
        if chat:
            guessed = _guess([pair for pair in wanted if pair not in labels], chat)
            labels |= guessed
            if out and guessed:
                label_queue.add_labels(guessed, out / "llm-labels.csv")
    return labels


def _guess(pairs: list[Pair], chat: Chat) -> dict[Pair, int]:
    labels, groups = {}, batches(pairs, 200)
    with tracker("Labelling") as update:
        for done, group in enumerate(groups):
            update(done, len(groups))
            labels |= ask_labels(group, chat)
    warn_of_unlabelled(len(labels), len(pairs))
    return labels


@contextmanager
def opened_judge(
    chat_flags: ChatFlags,
    nli: str | None,
    function: str | None,
    *,
    trust_remote_code: bool,
    out: Path | None,
) -> Generator[Judge]:
    """The judge that --llm, --nli or --function names. A model is first tried on known answers."""

    def check(chat: Chat) -> None:
        check_judge(chat_judge(chat))

    with chat_flags.opened(out, "verify", check, trust_remote_code=trust_remote_code) as chat:
        if chat:
            yield chat_judge(chat)
        elif nli:
            from .._adapters.nli import nli_judge

            yield nli_judge(nli, cache=out, trust_remote_code=trust_remote_code)
        else:
            yield load_function(str(function), "--function")
