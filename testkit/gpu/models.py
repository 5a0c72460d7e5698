"""Random language models of real shapes, with a tokenizer of made-up words. No downloads."""

import itertools
import string
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
_SHAPES = {
    "toy": (512, 32, 64, 2, 4, 2, True),
    "1B": (128256, 2048, 8192, 16, 32, 8, True),  # Llama 3.2 1B.
    "8B": (128256, 4096, 14336, 32, 32, 8, False),  # Llama 3.1 8B.
}
_CONTROLS = ["<pad>", "<eos>", "<unk>", "<system>", "<user>", "<assistant>"]


def random_model(size, dtype=torch.float32):
    """The same weights at each call."""
    shape = dict(zip(_FIELDS, _SHAPES[size], strict=True))
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = LlamaConfig(**shape, **ids, max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@cache
def words(size):
    """The vocabulary, without its control tokens."""
    spellings = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    return list(itertools.islice(spellings, _SHAPES[size][0] - len(_CONTROLS)))


@cache
def word_tokenizer(size):
    """One token a word."""
    vocabulary = [*_CONTROLS, *(f"▁{word}" for word in words(size))]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace(prepend_scheme="never")
    core.add_special_tokens(_CONTROLS)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template=(
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
            "{% if add_generation_prompt %}<assistant>{% endif %}"
        ),
    )


def random_text(size, length, generator):
    """So many tokens, each of which begins with a space."""
    return "".join(f" {word}" for word in generator.choices(words(size), k=length))
