import torch
from sklearn.datasets import load_digits
from torch import nn

from offprints.mcci import MCCI, find_suspects, fit, poison


def test_the_losses_and_the_suspects(assert_as_on_cpu):
    digits, labels = load_digits(return_X_y=True)
    images = nn.Upsample(32, mode="bilinear")(torch.tensor(digits / 16).view(-1, 1, 8, 8))
    images, labels, planted = poison(images[:600], labels[:600], "badnets", target=0, rate=0.1)

    def losses(device, dtype):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Conv2d(1, 16, 4, 4), nn.ReLU(), nn.Flatten())
        model = MCCI(backbone, num_classes=10, image_size=32, channels=1).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            found = fit(model, images, labels, epochs=3, flip=False)
            suspects = find_suspects(images.to(device), labels, model=model)
        assert suspects.flagged.cpu().equal(planted)
        return found

    assert_as_on_cpu(losses)
