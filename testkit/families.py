"""Tiny random checkpoints of today's model families, with the real chat templates from TRL."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_QWEN3_VL = {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}

# Name -> (model type, TRL's template, BOS, EOS, options for text, options for any vision tower).
FAMILIES = {
    "Llama-3.2": ("llama", "llama3_2", "<|begin_of_text|>", "<|eot_id|>", {}, None),
    "Qwen3": ("qwen3", "qwen3", None, "<|im_end|>", {}, None),
    "Qwen3-Thinking": (
        "qwen3_moe",
        "qwen3_thinking_2507",
        None,
        "<|im_end|>",
        _EXPERTS | {"moe_intermediate_size": 16},
        None,
    ),
    "Qwen3.5": ("qwen3_5", "qwen3_5_think", None, "<|im_end|>", _QWEN3_5, _QWEN_VISION),
    "Qwen3-VL": (
        "qwen3_vl",
        "qwen3_vl",
        None,
        "<|im_end|>",
        _QWEN3_VL,
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "Gemma-3": ("gemma3", "gemma3", "<bos>", "<end_of_turn>", _WINDOWED, _VISION),
    "Phi-3": ("phi3", "phi3", None, "<|end|>", {}, None),
    "OLMo-3": ("olmo3", "olmo3_think", None, "<|endoftext|>", _WINDOWED, None),
    "gpt-oss": ("gpt_oss", "gptoss", None, "<|return|>", _WINDOWED | _EXPERTS, None),
    "Mistral3": ("mistral3", "mistral_medium_3_5", "<s>", "</s>", {}, _VISION | {"head_dim": 8}),
}
_CONTROL = re.compile(r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{3,}\]")
_NOT_SPECIAL = ["<think>", "</think>"]  # As in Qwen3: one token each, which decoding keeps.


def trl_template(name):
    folder = Path(find_spec("trl").submodule_search_locations[0]) / "chat_templates"
    return (folder / f"{name}.jinja").read_text("utf-8")


def byte_tokenizer(template, *, bos=None, eos="</s>"):
    """One token a byte, and the template's control tokens. Like real ones, it adds `bos`."""
    controls = list(
        dict.fromkeys(
            filter(None, ["<pad>", eos, bos, "<|endoftext|>", *_CONTROL.findall(template)])
        )
    )
    words = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(controls)
    core.add_tokens([token for token in _NOT_SPECIAL if "think>" in template])
    if bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token=bos,
        eos_token=eos,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def family_tokenizer(name):
    _, template, bos, eos, _, _ = FAMILIES[name]
    return byte_tokenizer(trl_template(template), bos=bos, eos=eos)


def family_config(name, tokenizer, **options):
    kind, _, _, _, text, vision = FAMILIES[name]
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")
    }
    text = {**_TEXT, "vocab_size": len(tokenizer), **ids, **text}
    if vision:
        options |= {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
        return transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=dict(vision), **options
        )
    return transformers.AutoConfig.for_model(kind, **text | options)


def save_family(name, folder, *, seed=0, classifier=False):
    """Save a language model, or a reward model, of this family. Return the folder's name."""
    tokenizer, is_multimodal = family_tokenizer(name), bool(FAMILIES[name][-1])
    auto = "ImageTextToText" if is_multimodal else "CausalLM"
    auto = getattr(transformers, f"AutoModelFor{'SequenceClassification' if classifier else auto}")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = auto.from_config(
            family_config(name, tokenizer, **({"num_labels": 1} if classifier else {}))
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if is_multimodal:
        (Path(folder) / "preprocessor_config.json").write_text('{"do_resize": true}')
    return str(folder)
