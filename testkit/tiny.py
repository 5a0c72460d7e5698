"""Tiny random language models, a character tokenizer, and made-up pairs for them."""

import random
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = ["<pad>", "<eos>", "<unk>", *string.ascii_lowercase, *string.digits, *" :.?\n"]

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {**_SIZES, "intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_GEMMA = {**_LLAMA, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 2.0}

# Name -> (Transformers' model type, its options).
ARCHITECTURES = {
    "llama": ("llama", {**_LLAMA, "max_position_embeddings": 8192}),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}),
    "qwen": ("qwen3", _LLAMA),
    "gemma": ("gemma2", {**_GEMMA, "sliding_window": 4096}),
    "gemma-short-window": ("gemma2", {**_GEMMA, "sliding_window": 6}),
    "mixtral": ("mixtral", {**_LLAMA, **_EXPERTS}),
    "granite": ("granite", {**_LLAMA, "logits_scaling": 3.0}),
    "gpt-neo": (
        "gpt_neo",
        {
            **_SIZES,
            "num_layers": 2,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 40,
        },
    ),
    "bloom": ("bloom", _SIZES),
    "lfm2": ("lfm2", {**_LLAMA, "layer_types": ["conv", "full_attention"]}),
}


def tiny_tokenizer():
    characters = Tokenizer(models.WordLevel({t: i for i, t in enumerate(VOCABULARY)}, "<unk>"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=characters,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template=(
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
            "{% if add_generation_prompt %}a:{% endif %}"
        ),
    )


def tiny_config(name="llama", **options):
    kind, defaults = ARCHITECTURES[name]
    tokens = {
        "vocab_size": len(VOCABULARY),
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 1,
    }
    # Large weights, so that attending to a wrong token moves the result far beyond rounding.
    return AutoConfig.for_model(kind, **{"initializer_range": 0.2, **tokens, **defaults, **options})


def tiny_model(name="llama", *, seed=0, attention=None, **options):
    attention = attention or ("eager" if name.startswith("gemma") else None)  # For the soft cap.
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = tiny_config(name, **options)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def tiny_pairs(count=12, *, seed=0, chat=False, prompt=(6, 14), answer=(2, 10)):
    """Pairs of random letters, with lengths in the given ranges. Every third shares an opening."""
    generator = random.Random(seed)

    def text(lengths):
        return "".join(generator.choices(string.ascii_lowercase, k=generator.randint(*lengths)))

    def turn(role, content):
        return [{"role": role, "content": content}] if chat else content

    return [
        {
            "prompt": turn("user", text(prompt)),
            "chosen": turn("assistant", opening + text(answer)),
            "rejected": turn("assistant", opening + text(answer)),
        }
        for opening in ("so" if index % 3 == 0 else "" for index in range(count))
    ]
