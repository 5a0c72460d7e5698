"""What is particular to the Triton back end."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from offprints.adam_mini import AdamMini
from offprints.adam_mini._math import update
from offprints.adam_mini._method import backends, cuda, self_test


@pytest.fixture
def automatic(device, monkeypatch):
    """Triton as the automatic choice, with no verdict kept. Without a GPU it is interpreted."""
    if device == "cpu":
        if not cuda.INTERPRETED:
            pytest.skip("With a GPU present, Triton takes no CPU tensors.")
        monkeypatch.setattr(backends, "_kernels_if_any", lambda _: cuda)
    self_test._passes.cache_clear()
    yield
    self_test._passes.cache_clear()


def stepped(device, layers=1, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.MultiheadAttention(48, 3) for _ in range(layers)).to(device, dtype)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    (optimizer := AdamMini(model, 0.1, **options)).step()
    return model, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("momentum", ["full", "int8"])
def test_launches_do_not_grow_with_the_layers(dtype, momentum, automatic, device, monkeypatch):
    _, optimizer = stepped(device, 3, dtype, momentum=momentum)
    launches = []
    monkeypatch.setattr(cuda, "_launch", lambda *_, **kind: launches.append(kind))
    monkeypatch.setattr(update, "apply", None)
    optimizer.step()
    assert len(launches) == 5  # One for each shape, and one more for the heads.


def test_a_step_does_not_wait_for_the_gpu(device):
    if device == "cpu":
        pytest.skip("Only a GPU can be waited for.")
    optimizers = [stepped(device, 2, momentum="int8", hidden=h)[1] for h in ("adam", "muon")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for optimizer in optimizers:
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("fault", ["wrong", "no compiler"])
def test_a_faulty_kernel_never_touches_the_weights(fault, automatic, device, monkeypatch):
    launch = cuda._launch

    def faulty(batch, *arguments, **kind):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler.")
        launch(batch, *arguments, **kind)
        batch.weights[1].view(-1)[-1] += 1e-3

    monkeypatch.setattr(cuda, "_launch", faulty)
    with pytest.warns(UserWarning, match="without its kernel.*(C compiler|weights differ)"):
        found, _ = stepped(device)
    expected, _ = stepped(device, backend="torch")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_the_kernel_compiles_for_real_cards_with_wide_loads(tmp_path):
    """The interpreter accepts more than the compiler does."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def compile_for(card, weights, momentum, width, stride, measures, applies):
    import triton
    from triton.backends.compiler import GPUTarget

    kernel, constants = cuda.step_neurons, dict(cuda._tile(width, stride))
    options = {name: constants.pop(name) for name in ("num_warps", "enable_fp_fusion")}
    constants |= dict.fromkeys(("weight_type", "gradient_type"), cuda._DTYPES[weights])
    constants |= {"momentum_type": cuda._DTYPES[momentum], "is_aligned": True}
    constants |= {"by_column": stride > 1, "measures": measures, "applies": applies}
    constants |= {"width": width} | ({"stride": 1} if stride == 1 else {})
    integers = ("count", "programs", "neurons", "stride", "noise_mask")
    types = {"table": "*i64", "statistics": "*fp32"} | dict.fromkeys(integers, "i32")
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "fp32") for name in kernel.arg_names}
    hints = {(kernel.arg_names.index("stride"),): [["tt.divisibility", 16]]} if stride > 1 else {}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", card, 32), options).asm


if __name__ == "__main__":
    for card in (80, 90):
        for variant in [
            (torch.float32, torch.int8, 2048, 1, True, True),
            (torch.bfloat16, torch.bfloat16, 14336, 1, True, True),
            (torch.float16, torch.float16, 576, 1, False, True),
            (torch.bfloat16, torch.int8, 768, 2304, True, False),
        ]:
            code = compile_for(card, *variant)
            assert code["cubin"] and ".v4.b32" in code["ptx"], variant
