"""Load a local model by name, whether it is a decoder or an encoder-decoder."""

from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.lm.options import LoadOptions

from .local_model import LocalModel

PACKAGE = "prefmanip"


def load_local(name: str, loading: LoadOptions, **options: Any) -> LocalModel:
    """A causal model, a LoRA adapter on one, or an encoder-decoder such as flan-t5."""
    require_extra("torch", "transformers", "psutil", package=PACKAGE, extra="hf")
    from transformers import AutoConfig

    from offprints.shared import lm
    from offprints.shared.lm import command_model

    lm.silence_logs()
    base = lm.base_model_name(name, package=PACKAGE)
    with lm.load_errors(base):
        config = AutoConfig.from_pretrained(base, trust_remote_code=loading.trust_remote_code)
    if not config.is_encoder_decoder:
        return LocalModel(*command_model.load_model(name, loading, package=PACKAGE), **options)
    if base != name:
        raise InputError(f"{name} is an adapter on an encoder-decoder. Merge it into its base.")
    return LocalModel(*_load_seq2seq(name, config, loading), **options)


def _load_seq2seq(name: str, config: Any, loading: LoadOptions) -> tuple[Any, Any]:
    import psutil
    import torch
    from transformers import AutoModelForSeq2SeqLM

    from offprints.shared import lm

    trust: dict[str, Any] = {"trust_remote_code": loading.trust_remote_code}
    with lm.load_errors(name), torch.device("meta"):
        count = AutoModelForSeq2SeqLM.from_config(config, **trust).num_parameters()
    needed = count * getattr(torch, loading.dtype or "float32").itemsize
    if needed > psutil.virtual_memory().available and not loading.ignore_size:
        raise InputError(
            f"The weights take {needed / 2**30:,.1f} GiB, which is more than is free. Add "
            "--ignore-size to try anyway."
        )
    with lm.load_errors(name):
        model, report = AutoModelForSeq2SeqLM.from_pretrained(
            name, dtype=loading.dtype or "float32", output_loading_info=True, **trust
        )
    if report["missing_keys"]:  # Transformers would fill them at random and carry on.
        raise InputError(f"{name} has no weights for {min(report['missing_keys'])}.")
    return model.to(lm.best_device()), lm.load_tokenizer(loading.tokenizer or name, **trust)
