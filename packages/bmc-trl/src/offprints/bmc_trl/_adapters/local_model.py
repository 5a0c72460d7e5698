"""A chat model in this process as the editor. Torch is imported only when one is made."""

from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.chat import Reply
from offprints.shared.validate import check_float, check_int

from .._method.limits import MOST_IN_A_BATCH, MOST_NEW_TOKENS


@public
class LocalEditor:
    """A Hugging Face chat model as the editor.

    Args:
        model: A model name or folder, or a causal language model in memory.
        tokenizer: Its tokenizer, with a chat template. A name or folder brings its own.
        max_new_tokens: The longest reply. A longer one counts as cut off.
        temperature: 0 is greedy.
        batch_size: How many edits are generated at once.
        trust_remote_code: Run the Python code that comes with a named model.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_new_tokens: int = 1024,
        temperature: float = 0.0,
        batch_size: int = 8,
        trust_remote_code: bool = False,
    ) -> None:
        from offprints.shared import lm

        check_int("max_new_tokens", max_new_tokens, below=MOST_NEW_TOKENS + 1)
        check_int("batch_size", batch_size, below=MOST_IN_A_BATCH + 1)
        check_float("temperature", temperature, least=0)
        self._model, self._trust = model, {"trust_remote_code": trust_remote_code}
        self._options = {"max_tokens": max_new_tokens, "temperature": temperature}
        name = model.config.name_or_path if hasattr(model, "config") else str(model)
        if tokenizer is None and not name:
            raise InputError("This model has no name to load its tokenizer by. Give `tokenizer`.")
        self._tokenizer = lm.load_tokenizer(name, **self._trust) if tokenizer is None else tokenizer
        if not self._tokenizer.chat_template:
            raise InputError(f"{name or 'The editor'} has no chat template. Use a chat model.")
        if self._tokenizer.pad_token is None:
            raise InputError("The tokenizer has no `pad_token`. Set it, to its `eos_token` say.")
        self._batch_size = batch_size
        self._loaded_from: object = None  # For a name, its `_source` when the model was loaded.

    def _key(self, seed: int) -> str:
        """A hash of the editor as it is now: a model in memory may have been trained since."""
        from offprints.shared import lm

        if hasattr(self._model, "config"):
            model = self._loaded_from or lm.model_key(self._model)
        else:
            model = self._source()
        temperature = self._options["temperature"]
        sampling = temperature and (temperature, seed)
        return content_key("local", model, lm.tokenizer_key(self._tokenizer), sampling)

    def _source(self) -> tuple[str, str]:
        """A hash of the files that the name loads, and the dtype that they are loaded in."""
        from offprints.shared import lm

        dtype = "float32" if lm.best_device().type == "cpu" else "auto"
        return lm.source_key(str(self._model)), dtype

    def _ask(self, instructions: Sequence[str], seed: int) -> list[Reply]:
        from offprints.shared import lm

        if not hasattr(self._model, "config"):  # Loaded late, as every edit may be cached.
            _, dtype = self._loaded_from = self._source()
            model = lm.load_causal_lm(str(self._model), dtype=dtype, **self._trust)
            self._model = model.to(lm.best_device())
        options: dict[str, Any] = self._options
        return lm.reply(self._model, self._tokenizer, instructions, seed=seed, **options)
