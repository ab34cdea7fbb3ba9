"""`torch.compile` on the simulated device.

Inductor traces, decomposes and splits a graph as it would for a GPU. Triton's kernels cannot run here, so the values
come from the graph's own operators. On request, the kernels are written all the same, and compiled for sm_90.
"""

import os
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.simulated_gpu.native import library

_stages = []


def install():
    # A cached graph would skip all of this, and the padding of matrices is chosen by timing them.
    off = ("FX_GRAPH_CACHE", "AUTOGRAD_CACHE", "SHAPE_PADDING")
    os.environ |= {f"TORCHINDUCTOR_{name}": "0" for name in off}
    torch._TorchCompileInductorWrapper.__call__ = _compile
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    # The compiler tells these two apart by identity.
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = (
        _exchange_device,
        lambda at: _exchange_device(at),
    )


def _exchange_device(index):
    before = library.get_device()
    library.set_device(before if index < 0 else index)
    return before


def _compile(wrapper, graph, inputs, **_):
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, _runnable, config_patches=wrapper.config)


def _runnable(graph, inputs, **options):
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor.compile_fx import compile_fx_inner

    # Inductor changes the graph that it is given.
    run = torch.fx.GraphModule(graph, deepcopy(graph.graph)).forward
    for stage in _stages:
        run = stage(run, Inductor(partial(compile_fx_inner, graph, inputs, **options)))
    return make_boxed_func(run)


class _Scheduled(BaseException):
    """Spares writing the kernels."""


class Inductor:
    """Its work on one graph, as far as that goes with no device. Only one method can be called."""

    def __init__(self, work):
        self.work = work

    def schedule(self, look):
        """What `look` makes of the kernels that it plans."""
        from torch._inductor import config

        def stop(nodes):
            seen.append(look(nodes))
            raise _Scheduled

        seen = []
        with config.patch(_post_fusion_custom_pass=stop), suppress(_Scheduled):
            self._work()
        return seen[0]

    def cubins(self):
        """Each kernel's machine code for sm_90."""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        def build(tuner, *_, **__):
            built.append(tuner._precompile_config(tuner.configs[0]).kernel.asm["cubin"])

        built = []
        with mock.patch.object(CachingAutotuner, "precompile", build):
            self._work()
        return built

    def _work(self):
        from torch._inductor import config
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        target = GPUTarget("cuda", 90, 32)
        driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
        with (
            config.patch(compile_threads=1, use_static_cuda_launcher=False),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        ):
            self.work()


@contextmanager
def for_each_graph(stage):
    """`stage(run, inductor)` gets each new graph, forward or backward, and returns what is to run in its place."""
    _stages.append(stage)
    try:
        yield
    finally:
        _stages.remove(stage)
