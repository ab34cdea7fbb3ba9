import pytest
import torch

from blt.nn.layers import linear
from blt.nn.numpy_twins import NumpyBackend


@pytest.mark.parametrize("is_amd", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 6), (256, 510), (512, 513)])
def test_a_product_is_the_same_however_it_is_split(monkeypatch, is_amd, threads, rows, inputs, outputs):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd})
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, x = (
        linear(inputs, outputs).to_empty(device="cpu"),
        torch.randn(rows, inputs, generator=torch.manual_seed(0)),
    )
    torch.nn.init.normal_(layer.weight, std=inputs**-0.5)
    found = NumpyBackend(torch.device("cpu")).twin(layer)(x.numpy())
    assert found.flags.c_contiguous
    torch.testing.assert_close(torch.from_numpy(found), layer(x).detach())
