import torch
from torch import nn

from offprints.gsbak import attack


def test_the_result_is_adversarial_in_float32_and_as_small(assert_as_on_cpu):
    """The attack is called under autocast, as in a script that sets it for all of its work."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(9216, 5)
    network, image = nn.Sequential(*layers), torch.rand(3, 16, 16)

    def norm(device, dtype):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            result = attack(network.to(device), image.to(device), budget=1500)
        before, after = network.cpu()(torch.stack([image, result.adversarial.cpu()])).argmax(dim=1)
        assert before != after
        return result.norm

    assert_as_on_cpu(norm)
