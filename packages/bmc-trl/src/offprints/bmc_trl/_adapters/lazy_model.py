"""The model of a local editor. Torch is imported only when one is made."""

from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.validate import check_choice


class LazyModel:
    """A model in memory, or a named one that is loaded only if an edit is needed."""

    def __init__(self, model: Any, tokenizer: Any, loading: LoadOptions) -> None:
        check_choice("dtype", loading.dtype or "float32", Dtype)
        self._model = model if hasattr(model, "config") else None
        self._files_key: object = None  # That of a named model, from when it was loaded.
        if self._model is None:
            self._checkpoint = lm.Checkpoint(model, loading, package="bmc-trl")
            tokenizer = tokenizer or self._checkpoint.tokenizer
        elif loading.device or loading.dtype:
            raise InputError("A model in memory keeps its `device` and `dtype`. Leave them out.")
        elif tokenizer is None:
            if not (name := model.config.name_or_path):
                raise InputError(
                    "This model has no name to load its tokenizer by. Give `tokenizer`."
                )
            tokenizer = lm.load_tokenizer(name, trust_remote_code=loading.trust_remote_code)
        self.tokenizer = tokenizer

    def keys(self) -> tuple[object, object]:
        """Hashes of model and tokenizer as they are now: one in memory may have been trained."""
        if self._model is None:
            model = self._checkpoint.key()
        else:
            model = self._files_key or lm.model_key(self._model)
        return model, lm.tokenizer_key(self.tokenizer)

    def load(self) -> Any:
        """The model."""
        if self._model is None:
            self._checkpoint.check_memory()
            self._files_key, self._model = self._checkpoint.key(), self._checkpoint.load()
        return self._model
