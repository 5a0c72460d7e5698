"""The longer steps of the commands. None imports torch until it needs a local model."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import tracker

from .._adapters.chat import Chat
from .._adapters.phrases import Pair
from .._adapters.questions import Questioner
from .._math.rates import Judge
from .._method.embeddings import Embeddings
from .._method.failures import labels_among
from .._method.llm_judge import ChatJudge, ask_labels, llm_judge, try_labeller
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
    loading: LoadOptions,
    out: Path | None,
) -> tuple[dict[Pair, int], Questioner | None]:
    """Read the known labels, and ask the user and then a chat model for the other `wanted` ones."""

    def read_known() -> dict[Pair, int]:
        answers = [ask] if ask and label_queue.answered(ask) else []
        return labels_among(embeddings, sources.read(embeddings.phrases, *answers))

    def check(chat: Chat) -> None:
        if out:
            label_queue.answered(out / "llm-labels.csv")  # Refuses someone else's file.
        try_labeller(chat)

    labels = read_known()
    with chat_flags.opened(out, "find", check, loading) as chat:
        if ask:
            label_queue.ask([pair for pair in wanted if pair not in labels], ask)
            labels = read_known()
        if labeller := Questioner(chat) if chat else None:
            with tracker("Labelling") as update:
                guessed = ask_labels(
                    [pair for pair in wanted if pair not in labels], labeller, update
                )
            labels |= guessed
            if out and guessed:
                label_queue.add_labels(guessed, out / "llm-labels.csv")
    return labels, labeller


@contextmanager
def opened_judge(
    chat_flags: ChatFlags,
    nli: str | None,
    function: str | None,
    *,
    loading: LoadOptions,
    out: Path | None,
) -> Generator[Judge]:
    """The judge that --llm, --nli or --function names. A model is first tried on known answers."""
    with chat_flags.opened(out, "verify", llm_judge, loading) as chat:
        if chat:
            yield ChatJudge(chat)
        elif nli:
            from .._adapters.nli import nli_judge

            yield nli_judge(
                nli,
                device=loading.device,
                cache=out,
                trust_remote_code=loading.trust_remote_code,
                ignore_size=loading.ignore_size,
            )
        else:
            yield load_function(str(function), "--function")
