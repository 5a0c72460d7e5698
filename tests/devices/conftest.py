"""Each package's main job, in bfloat16 and with TF32 on, against its result in float32 on a CPU."""

import pytest
import torch

from testkit.families import save_family

# Of the error's norm, as a share of the result's. Both formats round each product: bfloat16 to 8
# bits and TF32 to 11.
TOLERANCES = {"bfloat16": 0.1, "tf32": 0.02}


def pytest_generate_tests(metafunc):
    if "precision" in metafunc.fixturenames:
        has_tf32 = metafunc.config.getoption("--cuda")
        metafunc.parametrize("precision", list(TOLERANCES) if has_tf32 else ["bfloat16"])


@pytest.fixture
def assert_as_on_cpu(device, precision):
    """Takes a function of a device's and a dtype's name, which gives numbers."""

    def check(job):
        expected = torch.as_tensor(job("cpu", "float32")).detach().double()
        for kind in kernels if precision == "tf32" else ():
            kind.fp32_precision = "tf32"
        found = job(device, "float32" if precision == "tf32" else precision)
        error = (torch.as_tensor(found).detach().cpu().double() - expected).norm() / expected.norm()
        assert error < TOLERANCES[precision]

    kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [kind.fp32_precision for kind in kernels]
    yield check
    for kind, setting in zip(kernels, before, strict=True):
        kind.fp32_precision = setting


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny random Llama. Tests must not change it."""
    return save_family("Llama-3.2", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
