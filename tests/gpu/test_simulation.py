"""The simulated GPU refuses what a real one does. Where there is a real one, this holds the two to the same rules."""

import re

import pytest
import torch

from tests import commands, simulated_gpu

WAITS = {
    "item": lambda x: x.sum().item(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.ones(3).cuda(),
    "a list": lambda x: x.new_tensor([1.0]),
    "a mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
}


def test_it_is_written_for_the_pinned_torch():
    pins = (commands.ROOT / "constraints.txt").read_text()
    assert re.search(r"^torch==(.*)", pins, re.MULTILINE)[1] == simulated_gpu.TORCH


@pytest.mark.gpu
@pytest.mark.parametrize("name", WAITS)
def test_what_waits_is_an_error_on_request(name):
    x = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.ones(3).pin_memory().to("cuda", non_blocking=True).add(x).sort()
        with pytest.raises(RuntimeError, match="synchronizing"):
            WAITS[name](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)


@pytest.mark.gpu
def test_a_graph_repeats_its_kernels_and_not_its_python():
    x, factor, graph = torch.ones(3, device="cuda"), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (x * factor).cumsum(0)
    x.fill_(5)
    factor = 3
    graph.replay()
    assert result.tolist() == [10, 20, 30]
