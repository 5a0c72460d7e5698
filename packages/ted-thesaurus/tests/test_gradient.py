"""The gradient against finite differences, identities, and a slow twin."""

from itertools import product

import pytest
import torch

from offprints.ted_thesaurus._adapters.gradient import output_gradients
from testkit.tiny import ARCHITECTURES, tiny_model

PROMPT = [5, 9, 7, 9, 11, 4, 9, 20, 3, 9]  # The token at POSITION comes again, also in outputs.
POSITION = 6
OUTPUTS = [[8, 9, 10, 11, 12, 13, 14], [9], [0, 30, 0], [17, 9, 21, 22], [6, 6]]


def fast(model, outputs=OUTPUTS, position=POSITION, size=3, prompt=PROMPT):
    return torch.cat(list(output_gradients(model, prompt, position, outputs, size=size)))


def mean_log_probability(model, output, shift, position=POSITION, prompt=PROMPT):
    embedded = model.get_input_embeddings()(torch.tensor([prompt + output], device=model.device))
    embedded = embedded + torch.eye(embedded.shape[1]).to(shift)[position, :, None] * shift
    log_p = model(inputs_embeds=embedded).logits[0].log_softmax(-1)
    return sum(log_p[len(prompt) - 1 + t, token] for t, token in enumerate(output)) / len(output)


def slow(model, position=POSITION):
    shift = torch.zeros(16, dtype=model.dtype, device=model.device, requires_grad=True)
    values = [mean_log_probability(model, output, shift, position) for output in OUTPUTS]
    return torch.stack([torch.autograd.grad(value, shift)[0] for value in values]).cpu()


@pytest.mark.parametrize(("name", "step", "error"), [("gpt2", 1e-6, 1e-7), ("llama", 2e-3, 5e-4)])
def test_equals_finite_differences(name, step, error):
    model = tiny_model(name).double()  # Llama's norms round to float32 all the same.
    with torch.no_grad():
        expected = [
            [
                (mean_log_probability(model, x, shift) - mean_log_probability(model, x, -shift))
                / (2 * step)
                for shift in step * torch.eye(16, dtype=torch.float64)
            ]
            for x in OUTPUTS
        ]
    torch.testing.assert_close(fast(model), torch.tensor(expected), atol=error, rtol=0)


@pytest.mark.parametrize("position", [0, POSITION, len(PROMPT) - 1])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batched_padded_and_shared_equals_one_at_a_time(name, position, device):
    model = tiny_model(name).to(device)
    expected = slow(model, position)
    assert expected.norm(dim=1).min() > 1e-3
    torch.testing.assert_close(fast(model, position=position), expected, atol=2e-5, rtol=1e-4)


def test_the_prefix_runs_once_and_the_weights_are_frozen(model):
    seen = []
    model.get_input_embeddings().register_forward_hook(
        lambda table, ids, _: seen.append((tuple(ids[0].shape), table.weight.requires_grad))
    )
    fast(model)
    assert seen == [((1, 6), False), ((3, 4 + 6), False), ((2, 4 + 3), False)]


def test_the_expected_gradient_over_all_outputs_is_zero():
    model, prompt = tiny_model("gpt2", vocab_size=4).double(), [2, 3, 1]
    outputs = [list(tokens) for tokens in product(range(4), repeat=2)]
    zero = torch.zeros(16, dtype=torch.float64)
    p = torch.stack([2 * mean_log_probability(model, x, zero, 1, prompt) for x in outputs]).exp()
    gradients = fast(model, outputs, 1, prompt=prompt)
    assert p.sum().item() == pytest.approx(1)
    assert gradients.abs().max() > 0.01
    assert (p @ gradients).abs().max() < 1e-12


def test_works_where_gradients_are_switched_off(model):
    expected = fast(model)
    with torch.inference_mode():
        torch.testing.assert_close(fast(model), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_points_the_same_way(model, dtype):
    expected, found = fast(model), fast(model.to(dtype))
    assert found.dtype == torch.float32
    assert torch.cosine_similarity(found, expected).min() > 0.99


def test_an_adapter_counts(model):
    from peft import LoraConfig, get_peft_model

    plain = fast(model)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        tuned = get_peft_model(model, config).eval()
    tuned.enable_input_require_grads()
    torch.testing.assert_close(fast(tuned), slow(tuned), atol=2e-5, rtol=1e-4)
    assert (fast(tuned) - plain).abs().max() > 0.01
