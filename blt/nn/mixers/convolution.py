"""A short causal convolution between two gates, as in LFM2."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions
from blt.nn.config import TransformerConfig
from blt.nn.layers import TensorModule, linear, vectors
from blt.nn.mixers.base import Mixer


class Taps(TensorModule):
    """Each channel's weighted sum over its last few values within the segment."""

    layers_in_steps = ("kernel",)

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.count, self.kernel = count, vectors(width, count, std=count**-0.5)  # Oldest first.

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        (n, width), gap = x.shape, self.count - 1
        if torch.compiler.is_compiling():
            # This fuses with the gates around it. A convolution of a symbolic length would not even compile.
            padded, kernel = F.pad(x, (0, 0, gap, 0)), self.kernel.weight.T.contiguous()
            terms = (
                torch.where(segments.positions[:, None] >= gap - tap, padded[tap : tap + n], 0) * kernel[tap]
                for tap in range(self.count)
            )
            return reduce(torch.add, terms).to(x.dtype)
        # With zeros before each segment, one call serves them all.
        places = segments.derive(
            ("taps", gap), lambda: torch.arange(n, device=x.device) + gap * segments.starts.cumsum(0)
        )
        spaced = x.new_zeros(n + gap * segments.count, width).index_copy_(0, places, x)
        return self._sums(spaced, self.kernel.weight.to(x.dtype)).index_select(0, places - gap)

    def _sums(self, x: Tensor, kernel: Tensor) -> Tensor:
        """Of each run of `count` rows."""
        if x.is_cuda and x.dtype == torch.float32:
            # cuDNN would round the factors to TF32, and only a switch for the whole process stops that.
            return (x.unfold(0, self.count, 1) * kernel).sum(2)
        is_cpu_training = x.is_cpu and x.dtype == torch.float32 and x.requires_grad
        out: Tensor = _Convolved.apply(x, kernel) if is_cpu_training else _convolved(x, kernel)
        return out


def _convolved(x: Tensor, kernel: Tensor, padding: int = 0) -> Tensor:
    # As an image with its channels last, which needs no transposed copy.
    image = x[None, None].permute(0, 3, 1, 2)
    summed = F.conv2d(image, kernel[:, None, None], padding=(0, padding), groups=len(kernel))
    return summed.permute(0, 2, 3, 1).flatten(0, 2)


class _Convolved(torch.autograd.Function):
    """Torch's own gradient of the kernel takes four times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return _convolved(x, kernel).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (x, kernel), grad = ctx.saved_tensors, grad.contiguous()
        (width, count), n = kernel.shape, len(grad)
        # A layer norm's gain has the gradient that is needed: each column's sum of products, in one pass.
        unchanged = x.new_zeros(n, 1), x.new_ones(n, 1), x.new_ones(width), None, [False, True, False]
        by_tap = [
            torch.ops.aten.native_layer_norm_backward(grad, x[tap : tap + n], [width], *unchanged)[1]
            for tap in range(count)
        ]
        return _convolved(grad, kernel.flip(1), count - 1), torch.stack(by_tap, 1)


class RecentValues:
    """What `Taps` reads, in generation. Its step is written in what torch and NumPy have in common."""

    def __init__(self, taps: Taps, capacity: CacheSize) -> None:
        self.taps, like = taps, taps.kernel.weight
        self.kept = like.new_zeros(capacity.rows, capacity.ring(taps.count), len(like))
        self.ages = torch.arange(taps.count - 1, -1, -1, device=like.device)
        self.kernel = like.T

    def fill(self, x: Tensor, segments: Segments, prefill_rows: PrefillRows) -> Tensor:
        prefill_rows.store(self.kept, x)
        return self.taps(x, segments)

    def step(self, x: Array, at: StepPositions) -> Array:
        size = self.kept.shape[1]
        self.kept[at.rows, at.entries % size] = x
        seen = self.kept[at.rows[:, None], (at.entries[:, None] - self.ages) % size]
        return (seen * self.kernel * (self.ages <= at.positions[:, None])[..., None]).sum(1)


class Convolution(Mixer):
    layers_in_state = ("gates_and_value", "taps", "out")
    builds_on_meta = is_causal = is_static = takes_bf16 = True

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.reach = config.taps
        self.gates_and_value = linear(config.width, 3 * config.width, layer)
        self.taps = Taps(config.width, config.taps)
        self.out = linear(config.width, config.width, layer, config.zero_start)

    def mix(self, x: Tensor, segments: Segments) -> Tensor:
        before, after, value = self.gates_and_value(x).chunk(3, dim=1)
        return self.out(after * self.taps(before * value, segments))

    def flops(self, length: float) -> float:
        return 2 * self.config.width * (4 * self.config.width + self.config.taps)

    def kept_values(self) -> float:
        return 7 * self.config.width

    def state_for(self, capacity: CacheSize) -> "ConvolutionState":
        return ConvolutionState(self, capacity)


class ConvolutionState:
    def __init__(self, layer: Convolution, capacity: CacheSize) -> None:
        self.gates_and_value, self.out = layer.gates_and_value, layer.out
        self.recent = RecentValues(layer.taps, capacity)

    def fill(self, x: Tensor, segments: Segments, prefill_rows: PrefillRows) -> Tensor:
        before, after, value = self.gates_and_value(x).chunk(3, dim=1)
        return self.out(after * self.recent.fill(before * value, segments, prefill_rows))

    def step(self, x: Array, at: StepPositions, shared: dict[str, Any]) -> Array:
        before, after, value = self.gates_and_value(x).reshape(len(x), 3, -1).swapaxes(0, 1)
        return self.out(after * self.recent.step(before * value, at))
