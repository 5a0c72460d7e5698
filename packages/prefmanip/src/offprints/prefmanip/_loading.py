"""Load a command's local model, of either architecture."""

from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.flags import Loading

from ._local import LocalModel

PACKAGE = "prefmanip"


def load_local(name: str, loading: Loading, **options: Any) -> LocalModel:
    """A causal model, a LoRA adapter on one, or an encoder-decoder such as flan-t5."""
    require_extra("torch", "transformers", "psutil", package=PACKAGE, extra="hf")
    from transformers import AutoConfig

    from offprints.shared import lm, loader

    lm.quieten()
    base = lm.base_of(name, package=PACKAGE)
    with lm.loading(base):
        config = AutoConfig.from_pretrained(base, trust_remote_code=loading.trust_remote_code)
    if not config.is_encoder_decoder:
        return LocalModel(*loader.load(name, loading, package=PACKAGE), **options)
    if base != name:
        raise InputError(f"{name} is an adapter on an encoder-decoder. Merge it into its base.")
    return LocalModel(*_load_seq2seq(name, config, loading), **options)


def _load_seq2seq(name: str, config: Any, loading: Loading) -> tuple[Any, Any]:
    import psutil
    import torch
    from transformers import AutoModelForSeq2SeqLM

    from offprints.shared import lm

    trust: dict[str, Any] = {"trust_remote_code": loading.trust_remote_code}
    with lm.loading(name), torch.device("meta"):
        count = AutoModelForSeq2SeqLM.from_config(config, **trust).num_parameters()
    needed = count * getattr(torch, loading.dtype).itemsize
    if needed > psutil.virtual_memory().available and not loading.ignore_size:
        raise InputError(
            f"The weights take {needed / 2**30:,.1f} GiB, which is more than is free. Add "
            "--ignore-size to try anyway."
        )
    with lm.loading(name):
        model, report = AutoModelForSeq2SeqLM.from_pretrained(
            name, dtype=loading.dtype, output_loading_info=True, **trust
        )
    if report["missing_keys"]:  # Transformers would fill them at random and carry on.
        raise InputError(f"{name} has no weights for {min(report['missing_keys'])}.")
    return model.to(lm.best_device()), lm.load_tokenizer(loading.tokenizer or name, **trust)
