"""Ways to run a step: as it is, or on fixed shapes, compiled or captured as a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blt.nn.stepping import Array, Arrays

# A step takes arrays from the host, and then a plain value that says how large they are and what is asked for.
Step = Callable[..., Any]


class Runner:
    has_fixed_shapes = False

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def __call__(self, step: Step, inputs: Sequence[np.ndarray], plan: Hashable) -> Array:
        return step(plan, *map(self.arrays.of, inputs))


class FixedRunner(Runner):
    has_fixed_shapes = True

    def __init__(self, arrays: Arrays, compiles: bool, captures: bool) -> None:
        super().__init__(arrays)
        self.compiles, self.captures = compiles, captures
        self._compiled: dict[Step, Step] = {}
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, step: Step, inputs: Sequence[np.ndarray], plan: Hashable) -> Array:
        if not self.captures:
            return self._run(step, plan, [*map(self.arrays.of, inputs)])
        key = (step, plan, *(each.shape for each in inputs))
        if key not in self._graphs:
            self._graphs[key] = self._capture(step, plan, [*map(self.arrays.of, inputs)])
        graph, buffers, result = self._graphs[key]
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(torch.from_numpy(values), non_blocking=True)
        graph.replay()
        return result

    def _run(self, step: Step, plan: Hashable, inputs: list[Tensor]) -> Any:
        if not self.compiles:
            return step(plan, *inputs)
        if step not in self._compiled:
            self._compiled[step] = torch.compile(step, fullgraph=True, dynamic=False)
        # Each size of cache and each mix of options is a graph, and torch allows only eight.
        with torch._dynamo.config.patch(recompile_limit=256):
            return self._compiled[step](plan, *inputs)

    def _capture(self, step: Step, plan: Hashable, buffers: list[Tensor]) -> Any:
        """A first run sets up kernels and constants. It does no harm, since a step can be repeated."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.arrays.device):
            self._run(step, plan, buffers)
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = self._run(step, plan, buffers)
        return graph, buffers, result
