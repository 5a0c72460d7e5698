import hashlib
import struct

import pytest
import torch

from offprints.shared.torch_utils import at_least_float32, eval_mode, frozen, seeded, tensor_digest


def test_modes_and_the_random_state_come_back_after_an_error():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())
    state = torch.get_rng_state()
    with pytest.raises(KeyError), eval_mode(model), seeded(3):
        assert not model[0].training
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
        raise KeyError
    assert [module.training for module in model.modules()] == [True, True, False]
    assert torch.get_rng_state().equal(state)


def test_only_the_weights_that_trained_train_again():
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    with pytest.raises(KeyError), frozen(model):
        assert not model.weight.requires_grad
        raise KeyError
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)


@pytest.mark.parametrize(
    ("given", "expected"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_half_precision_is_widened_and_double_is_kept(given, expected):
    assert at_least_float32(torch.ones(1, dtype=given)).dtype == expected


def test_a_digest_is_that_of_the_values_in_order_whatever_the_strides(device):
    transposed = torch.tensor([[1.0, 3.0], [2.0, 4.0]], device=device, requires_grad=True).T
    parts = ["χ", transposed, torch.tensor(1, dtype=torch.bfloat16), torch.tensor([True])]
    expected = "χ".encode() + struct.pack("<4f", 1, 2, 3, 4) + b"\x80\x3f\x01"
    assert tensor_digest(parts) == hashlib.sha256(expected).hexdigest()
