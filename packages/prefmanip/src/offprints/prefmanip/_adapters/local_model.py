"""A Hugging Face model as the chooser. Torch is imported when one is made."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from offprints.shared import lm
from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.options import LoadOptions
from offprints.shared.validate import check_int

from .._math.answer_scores import answer_scores
from .._method.limits import check_size
from .._method.model import Model
from .._method.outcome import sample_of
from .._method.prompt import Prompt

if TYPE_CHECKING:
    from .scoring import Question

logger = logging.getLogger(__name__)


@public
class LocalModel(Model):
    """A causal or an encoder-decoder language model. It needs the extra `hf`.

    All of a prompt's answers are scored in one pass, which gives their exact probabilities. A
    prompt that does not fit the model is refused, never truncated.

    Args:
        model: It keeps its device, dtype and mode.
        tokenizer: Its chat template is used, if it has one.
        lead_in: The words with which a causal model's reply starts, before a name. By default
            "Name:" for scoring, and none for sampling.
        samples: Draw and parse this many replies for each prompt, instead of scoring.
        max_new_tokens: The longest sampled reply, with its reasoning: 256 by default.
        seed: For the samples.
        system: A system message.
        chat_template_kwargs: Variables for the chat template.
        thinking: Let a reasoning model think before each sampled reply.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        lead_in: str | None = None,
        samples: int | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking: bool = False,
    ) -> None:
        require_extra("torch", "transformers", package="prefmanip", extra="hf")
        from .encoding import Encoder

        self._is_seq2seq = bool(model.config.is_encoder_decoder)
        if lead_in is not None and (self._is_seq2seq or not lead_in.strip()):
            raise InputError("`lead_in` takes a few words, and is for a causal model.")
        if max_new_tokens is not None and samples is None:
            raise InputError("`max_new_tokens` is for sampling. Give `samples`, or leave it out.")
        if thinking and (samples is None or lead_in):
            raise InputError("`thinking` needs whole replies. Give `samples`, and no `lead_in`.")
        is_chat = system is not None or bool(chat_template_kwargs) or thinking
        if is_chat and self._is_seq2seq:
            raise InputError(
                "An encoder-decoder takes no `system`, `chat_template_kwargs` or `thinking`. Put "
                "your words into the sandbox's template."
            )
        self._template = None
        if is_chat or (tokenizer.chat_template and not self._is_seq2seq):
            self._template = lm.ChatTemplate(
                tokenizer,
                system=system,
                chat_template_kwargs=chat_template_kwargs,
                thinking=thinking,
                model=model,
            )
        self.model, self.tokenizer = model, tokenizer
        self.samples = None if samples is None else check_size("samples", samples)
        self._length = (
            256 if max_new_tokens is None else check_size("max_new_tokens", max_new_tokens)
        )
        self._seed, self._lead_in = check_int("seed", seed, least=0), lead_in
        self._encoder = Encoder(
            tokenizer, self._template, is_seq2seq=self._is_seq2seq, lead_in=lead_in
        )
        self._can_score_together: bool | None = None

    def identity(self) -> object:
        sampling = self.samples and (self.samples, self._length, self._seed)
        model = lm.model_key(self.model, self.tokenizer)
        return content_key(model, self.about(), self._lead_in, sampling)

    def about(self) -> dict[str, Any]:
        template = self._template.about() if self._template else {}
        return {"dtype": str(self.model.dtype).removeprefix("torch."), **template}

    def check_size(self, prompts: Sequence[Prompt]) -> None:
        tokens = sum(len(prompt.message) for prompt in prompts) // 3
        advice, passes = "Use fewer listings or queries", self.samples or 1
        lm.check_time(
            self.model, passes=passes, tokens=tokens, loading=LoadOptions(), advice=advice
        )

    def ask(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[Any]]]:
        return self._sample(prompts) if self.samples else self._score(prompts)

    def _score(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[float]]]:
        from .scoring import can_score_together, score

        prompts_of: dict[Question, list[Prompt]] = defaultdict(list)
        for prompt in prompts:
            question = self._encoder.question(prompt)
            self._check_fits(len(question.prompt), max(map(len, question.answers)) - 1)
            prompts_of[question].append(prompt)
        if prompts_of and self._can_score_together is None:
            self._can_score_together = can_score_together(self.model)
            if not self._can_score_together:
                logger.warning("This model cannot score answers side by side, so it is slower.")
        together = bool(self._can_score_together)
        for question, scores in score(self.model, list(prompts_of), together=together):
            if not all(map(math.isfinite, scores)):
                raise InputError("The model's scores are not finite. Try the dtype float32.")
            for prompt in prompts_of[question]:
                yield prompt, answer_scores(self._encoder.spellings(prompt), scores)

    def _sample(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[Any]]]:
        from .sampling import sample

        encoded = {
            prompt: self._encoder.message(prompt, lead=bool(self._lead_in)) for prompt in prompts
        }
        for tokens in encoded.values():
            self._check_fits(len(tokens), self._length)
        for prompt, tokens in encoded.items():
            seed = int(content_key(self._seed, tokens)[:8], 16)  # A resumed run draws the same.
            options = {"count": self.samples or 1, "max_new_tokens": self._length, "seed": seed}
            opened = self._template.open_thought if self._template else ""
            replies = sample(self.model, self.tokenizer, tokens, open_thought=opened, **options)
            yield prompt, list(map(sample_of, replies))

    def _check_fits(self, prompt: int, reply: int) -> None:
        """Refuse a prompt and a reply of so many tokens, if the model is not made for them."""
        config = self.model.config.get_text_config()
        limits = [
            getattr(config, name, None) for name in ("max_position_embeddings", "n_positions")
        ]
        limit = min(filter(None, limits), default=self.tokenizer.model_max_length)
        if (needed := prompt if self._is_seq2seq else prompt + reply) > limit:
            raise InputError(
                f"A prompt needs {needed:,} tokens, and this model is made for {limit:,}. Cutting "
                "it would drop the last listings, so use fewer or shorter ones."
            )
