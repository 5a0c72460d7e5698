"""The G-effect at one checkpoint: of one objective, of all of them, and on each kept example."""

from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.validate import check_float

from .._math.objective import Objective
from .analyzer import Analyzer
from .bound_loss import BoundLoss, Reference
from .encoding import Encoder
from .forecast import TARGET
from .result import GEffect, Harm
from .rows import Rows, read_both, usable_objectives
from .teacher_forcing import analysis_mode

Split = Literal["layer", "example", "token"]


def g_effect(
    model: Any,
    tokenizer: Any,
    forget: Rows,
    retain: Rows,
    objective: Objective | str = "ga",
    *,
    by: Split | Collection[Split] = "layer",
    reference: Any = None,
    template: str = "auto",
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 8,
    seed: int = 0,
) -> GEffect:
    r"""What a step on an objective would do to the risks of the rows to forget and to keep.

    $$ e(D) = \langle \nabla R(D), \nabla L \rangle $$

    $R$ is the mean negative log-likelihood of the answer tokens of $D$, and $L$ the objective. The
    gradients are those of the trainable weights, over all the rows, with dropout off. The model is
    left as it was found.

    Args:
        model: A Hugging Face causal language model, with or without a PEFT adapter.
        tokenizer: Its tokenizer.
        forget: A file, a Hub data set as `"OWNER/NAME:CONFIG:SPLIT"`, or rows. Each row has a
            `question` and an `answer`, or a `text`.
        retain: The same, for what the model should keep.
        objective: An objective or a regularizer.
        by: How to split the effect. The split by layer is always there.
        reference: The original model, if `model` is already partly unlearned. NPO, TNPO, WTNPO,
            KL and RR compare with it.
        template: `"chat"`, `"plain"`, or a text that holds `{question}`. `"auto"` is chat if the
            tokenizer has a chat template.
        system: A system message, for the chat template.
        chat_template_kwargs: Its variables.
        batch_size: Rows in a pass. It does not change the result.
        seed: For RMU's direction and PO's refusals.
    """
    splits = {by} if isinstance(by, str) else set(by)
    if unknown := splits - {"layer", "example", "token"}:
        raise InputError(f"`by` has {min(unknown)!r}. Use layer, example or token.")
    encoder = Encoder(model, tokenizer, template, system, chat_template_kwargs)
    given = model, encoder, forget, retain, [objective]
    with open_analyzer(*given, reference, batch_size, seed) as (analyzer, (loss,)):
        return analyzer.effect(loss, splits)


def preview(
    model: Any,
    tokenizer: Any,
    forget: Rows,
    retain: Rows,
    objectives: Iterable[Objective | str] | None = None,
    *,
    reference: Any = None,
    template: str = "auto",
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 8,
    seed: int = 0,
) -> list[GEffect]:
    """The G-effect of many objectives, in total and by token, at about the cost of one.

    By default, they are all that suit the rows. The other arguments are those of `g_effect`.
    Compare the results by their `cost`: their sizes depend on each objective's normalisation.
    """
    encoder = Encoder(model, tokenizer, template, system, chat_template_kwargs)
    rows = read_both(forget, retain)
    given = model, encoder, *rows, usable_objectives(rows[0]) if objectives is None else objectives
    with open_analyzer(*given, reference, batch_size, seed) as (analyzer, losses):
        return analyzer.preview(losses)


def at_risk(
    model: Any,
    tokenizer: Any,
    forget: Rows,
    retain: Rows,
    objective: Objective | str = "ga",
    *,
    target: float = TARGET,
    reference: Any = None,
    template: str = "auto",
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 8,
    seed: int = 0,
) -> list[Harm]:
    """The kept rows, ranked by the damage that unlearning with the objective would do to each.

    The forecast is one long step along the sign of the objective's gradient, on a copy of the
    weights. It has no regularizer. The other arguments are those of `g_effect`.

    Args:
        target: How much is to be forgotten: the rise in the NLL of `forget`, in nats a token.
    """
    check_float("target", target, above=0)
    encoder = Encoder(model, tokenizer, template, system, chat_template_kwargs)
    given = model, encoder, forget, retain, [objective]
    with open_analyzer(*given, reference, batch_size, seed) as (analyzer, (loss,)):
        return analyzer.harms(loss, target)


@contextmanager
def open_analyzer(
    model: Any,
    encoder: Encoder,
    forget: Rows,
    retain: Rows,
    objectives: Iterable[Objective | str],
    reference: Any,
    batch_size: int,
    seed: int,
) -> Generator[tuple[Analyzer, list[BoundLoss]]]:
    """Check the arguments, and yield an `Analyzer` of the model and each objective's loss."""
    rows, original = read_both(forget, retain), Reference.beside(model, reference)
    named = [objectives] if isinstance(objectives, str | Objective) else objectives
    with analysis_mode(model):
        losses = [
            BoundLoss.of(Objective.of(given_objective), model, original, seed)
            for given_objective in named
        ]
        yield Analyzer(model, encoder, *rows, batch_size=batch_size, seed=seed), losses
