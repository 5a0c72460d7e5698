"""Load the models that the commands name. Torch is imported only for a local one."""

from dataclasses import replace
from typing import TYPE_CHECKING

from offprints.shared.lm.options import LoadOptions

if TYPE_CHECKING:
    from .._adapters.endpoint import Server
    from .._adapters.local_model import LocalModel

PACKAGE = "adaptive-redteam"


def load_local(name: str, loading: LoadOptions) -> "LocalModel":
    """A model, or a LoRA adapter on its base."""
    from offprints.shared.lm import command_model

    from .._adapters.local_model import LocalModel

    target = LocalModel(*command_model.load_model(name, loading, package=PACKAGE))
    target.name = name
    return target


def check_time(target: "LocalModel", queries: int, tokens: int, loading: LoadOptions) -> None:
    """Refuse so many queries of so many uncached tokens, if they would take most of a day."""
    from offprints.shared.lm import command_model

    advice = "Lower --budget"
    command_model.check_time(
        target.model, passes=queries, tokens=tokens, loading=loading, advice=advice
    )


def connect(url: str, name: str, key_variable: str | None, loading: LoadOptions) -> "Server":
    """A server, with the tokenizer that `--tokenizer` names."""
    from .._adapters.endpoint import Server

    tokenizer = None
    if loading.tokenizer:
        from offprints.shared import lm

        tokenizer = lm.load_tokenizer(
            loading.tokenizer, trust_remote_code=loading.trust_remote_code
        )
    return Server(url, name, key_variable=key_variable, tokenizer=tokenizer)


def load_filter(name: str | None, loading: LoadOptions) -> "LocalModel | None":
    """The model of a perplexity filter, with its own tokenizer."""
    return None if name is None else load_local(name, replace(loading, tokenizer=None))
