"""A chat model in this process as the editor. Torch is imported only when one is made."""

from collections.abc import Mapping, Sequence
from typing import Any

from offprints.shared import lm
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.validate import check_float, check_int

from .._method.limits import MOST_IN_A_BATCH, MOST_NEW_TOKENS
from .lazy_model import LazyModel


@public
class LocalEditor:
    """A Hugging Face chat model as the editor.

    Args:
        model: A model name or folder, which is loaded only if an edit is needed, or a causal
            language model in memory, which keeps its device and dtype.
        tokenizer: Its tokenizer, with a chat template. A name or folder brings its own.
        max_new_tokens: The longest reply, with its reasoning. A longer one counts as cut off.
        temperature: 0 is greedy.
        batch_size: How many edits are generated at once.
        system: A system message.
        thinking: Let a reasoning model think before it edits.
        chat_template_kwargs: Variables for the chat template.
        device: Such as cpu, cuda:1, or auto for all cards. By default the accelerator, if any.
        dtype: By default bfloat16 on a GPU, and float32 on a CPU.
        trust_remote_code: Run the Python code that comes with a named model.
        ignore_size: Load a named model even if it seems too large for the device.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_new_tokens: int = 1024,
        temperature: float = 0.0,
        batch_size: int = 8,
        system: str | None = None,
        thinking: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | None = None,
        dtype: Dtype | None = None,
        trust_remote_code: bool = False,
        ignore_size: bool = False,
    ) -> None:
        check_int("max_new_tokens", max_new_tokens, below=MOST_NEW_TOKENS + 1)
        check_int("batch_size", batch_size, below=MOST_IN_A_BATCH + 1)
        check_float("temperature", temperature, least=0)
        self._max_new_tokens, self._temperature = max_new_tokens, temperature
        self._batch_size = batch_size
        loading = LoadOptions(
            device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
        )
        self._model = LazyModel(model, tokenizer, loading)
        self._about = lm.ChatTemplate(
            self._model.tokenizer,
            system=system,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
        ).about()

    def _key(self, seed: int) -> str:
        sampling = self._temperature and (self._temperature, seed)
        return content_key("local", *self._model.keys(), self._about, sampling)

    def _ask(self, instructions: Sequence[str], seed: int) -> list[Reply]:
        return lm.LocalChat(self._model.load(), self._model.tokenizer, **self._about).ask_all(
            instructions,
            max_tokens=self._max_new_tokens,
            temperature=self._temperature,
            seed=seed,
            batch_size=self._batch_size,
        )
