import copy

import pytest
import torch

from offprints.shared.errors import InputError
from offprints.shared.io.tensors import TensorFormat, restore_training, training_state

FORMAT = TensorFormat("test/weights", 1)


def test_tied_and_strided_tensors_come_back(tmp_path):
    weight = torch.arange(6.0).view(2, 3)
    tensors = {"a": weight, "b": weight, "c": weight.T}
    FORMAT.write(tmp_path / "file", tensors, key="k")
    found, about = FORMAT.read(tmp_path / "file")
    torch.testing.assert_close(found, tensors)
    assert about["key"] == "k"


def test_another_kind_a_later_version_and_half_a_file_are_refused(tmp_path):
    path = tmp_path / "file"
    for kind, words in (
        (TensorFormat("other", 1), "no test"),
        (TensorFormat(FORMAT.name, 2), "Up"),
    ):
        kind.write(path, {"a": torch.ones(9)})
        with pytest.raises(InputError, match=words):
            FORMAT.read(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="damaged"):
        FORMAT.read(path)


def test_restored_training_takes_the_same_next_step(tmp_path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()

    first = torch.nn.Linear(3, 2)
    second = copy.deepcopy(first)
    adams = [torch.optim.Adam(model.parameters(), lr=0.3) for model in (first, second)]
    step(first, adams[0])
    FORMAT.write(tmp_path / "file", training_state(first.state_dict(), adams[0]))
    second.load_state_dict(restore_training(FORMAT.read(tmp_path / "file")[0], adams[1]))
    step(first, adams[0])
    step(second, adams[1])
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
