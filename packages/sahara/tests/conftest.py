"""Tiny decoders of every supported family."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from testkit.tiny import VOCABULARY, tiny_tokenizer

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 6}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True}
GEMMA4 = {"global_head_dim": 8, "vocab_size_per_layer_input": 44, "hidden_size_per_layer_input": 4}

# Name -> (Transformers' model type, its options).
MODELS = {
    "llama": ("llama", GROUPED),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 8}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", GROUPED),
    "gemma": ("gemma", GROUPED),
    "gemma2": ("gemma2", {**GROUPED, "final_logit_softcapping": 1.5, "sliding_window": 8}),
    "gemma3": ("gemma3_text", GROUPED),
    "gemma4": ("gemma4_text", {**GROUPED, **GEMMA4}),
    "gpt-neo": ("gpt_neo", {**SIZES, "attention_types": [[["local"], 3]], "window_size": 6}),
    "gpt2": ("gpt2", SIZES),
    "gpt-neox": ("gpt_neox", {**SIZES, "intermediate_size": 24, "rotary_pct": 0.5}),
    "phi3": ("phi3", {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2}),
    "olmo2": ("olmo2", GROUPED),
    "mixtral": ("mixtral", {**GROUPED, **EXPERTS}),
    "lfm2": ("lfm2", {**GROUPED, "layer_types": ["full_attention", "conv", "full_attention"]}),
    "bloom": ("bloom", SIZES),
    "gpt-oss": ("gpt_oss", {**GROUPED, **EXPERTS}),
    "bert": ("bert", {**SIZES, "intermediate_size": 24}),
}


def build(name, *, seed=0, attention=None):
    base, _, adapter = name.partition("+")
    kind, options = MODELS[base]
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    config = AutoConfig.for_model(kind, vocab_size=len(VOCABULARY), **tokens, **options)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        if adapter:
            from peft import LoraConfig, get_peft_model

            lora = LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=base == "gpt2")
            model = get_peft_model(model, lora)
        for weight in model.parameters():  # Biases, norms and adapters too, so that each counts.
            weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make_model():
    return build


@pytest.fixture
def model():
    return build("llama")


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def prompts():
    """With shared beginnings, one that begins another, and one longer than any window."""
    return ["the dog", "the", "a rather long one", "the cat?", "x", "the cow"]


@pytest.fixture
def state_of():
    """All that an analysis must leave as it was."""

    def state(model):
        modules = [
            (
                module.training,
                len(module._forward_hooks),
                len(module._forward_pre_hooks),
                set(vars(module)),
            )
            for module in model.modules()
        ]
        weights = {
            name: weight.cpu().numpy().tobytes() for name, weight in model.state_dict().items()
        }
        return modules, weights, torch.get_rng_state().tolist()

    return state
