import pytest
import torch

from offprints.shared import devices
from offprints.shared.errors import InputError


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("4,6,7", "6"), ("4", "")])
def test_a_trainer_sees_only_the_card_that_was_named(visible, expected, monkeypatch):
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(devices.os, "environ", environment)
    monkeypatch.setattr(devices, "choose_device", torch.device)
    assert devices.pin_device("cuda:1") is False
    assert environment["CUDA_VISIBLE_DEVICES"] == expected


def test_memory_is_that_of_the_cards_that_will_be_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: ((card + 1) * 2**30, 2**40))
    devices.check_memory("It", 2 * 2**30, torch.device("cuda:1"))
    devices.check_memory("It", 3 * 2**30, torch.device("cuda"), all_cards=True)
    with pytest.raises(InputError, match=r"2\.0 GiB, and 1\.0 are free on cuda"):
        devices.check_memory("It", 2 * 2**30, torch.device("cuda"))


def test_float64_does_not_go_to_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert [devices.choose_device(dtype=d).type for d in ("float32", "float64")] == ["mps", "cpu"]
    with pytest.raises(InputError, match="no float64"):
        devices.choose_device("mps", dtype="float64")
