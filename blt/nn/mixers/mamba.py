"""Mamba-2 (arXiv:2405.21060), with one group of keys. Each head adds to a matrix that fades at a rate of its choosing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn.cache import CacheSize, PrefillRows, StepPositions
from blt.nn.config import TransformerConfig
from blt.nn.kernels import scan
from blt.nn.layers import Bias, RMSNorm, linear, starting_at
from blt.nn.mixers.base import Mixer
from blt.nn.mixers.convolution import RecentValues, Taps

_EXPANSION = 2


def _first_log_rates(heads: int) -> Tensor:
    return torch.linspace(1, 16, heads).log()


def _first_step_biases(heads: int) -> Tensor:
    """Those that softplus turns into steps from 0.001 to 0.1."""
    return torch.logspace(-3, -1, heads).expm1().log()


class Mamba2(Mixer):
    has_feed_forward = False
    layers_in_state = ("projection", "taps", "taps_bias", "norm", "out")
    builds_on_meta = is_causal = is_static = True

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.heads, self.inner_width = _EXPANSION * config.heads, _EXPANSION * config.query_width
        # Gates; values, keys and queries (the paper's x, B and C); and step sizes.
        self.sizes = [self.inner_width, self.inner_width + 2 * config.state_size, self.heads]
        self.projection = linear(config.width, sum(self.sizes), layer)
        self.taps, self.taps_bias = Taps(self.sizes[1], config.taps), Bias(self.sizes[1])
        self.step_bias = starting_at(_first_step_biases, self.heads)
        self.log_rates = starting_at(_first_log_rates, self.heads)
        self.skip = starting_at(torch.ones, self.heads)
        self.norm = RMSNorm(self.inner_width, config.norm_eps)
        self.out = linear(self.inner_width, config.width, layer, config.zero_start)
        # The products within a block and those between blocks cost alike at about this size.
        self.block = min(max(2 ** round(math.log2(config.state_size)), 16), 64)

    def mix(self, x: Tensor, segments: Segments) -> Tensor:
        gates, mixed, steps = self.projection(x).split(self.sizes, dim=1)
        return self.over_segments(gates, self.taps(mixed, segments), steps, segments)

    def over_segments(self, gates: Tensor, mixed: Tensor, steps: Tensor, segments: Segments) -> Tensor:
        values, keys, queries, steps, log_decays = self.terms(mixed, steps)
        log_decays = scan.restarting(log_decays, segments.starts)
        with torch.autocast(gates.device.type, enabled=False):
            read = _read_in_blocks(queries, keys, values * steps[..., None], log_decays, self.block)
        return self.finish(read, values, gates)

    def terms(self, mixed: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """In fp32: [n, heads, head_width] values, [n, state] keys and queries, [n, heads] steps and log decays."""
        size, steps = self.config.state_size, F.softplus(steps.float() + self.step_bias.weight)
        values, keys, queries = F.silu(self.taps_bias(mixed)).float().split([self.inner_width, size, size], 1)
        rates = self.log_rates.weight.float().exp()
        return values.unflatten(1, (self.heads, -1)), keys, queries, steps, -steps * rates

    def finish(self, read: Tensor, values: Tensor, gates: Tensor) -> Tensor:
        gated = read.addcmul(values, self.skip.weight[:, None]).flatten(1) * F.silu(gates)
        return self.out(self.norm(gated).to(gates.dtype))

    def flops(self, length: float) -> float:
        config, inner = self.config, self.inner_width
        # Like attention's, the products within a block count only for the positions in view.
        scanning = (self.block + 1) * (config.state_size + inner) + 4 * inner * config.state_size
        return 2 * config.width * (sum(self.sizes) + inner) + 2 * config.taps * self.sizes[1] + scanning

    def kept_values(self) -> float:
        states = 3 * self.inner_width * self.config.state_size / self.block
        return (
            self.config.width
            + 4 * self.sizes[1]
            + 7 * self.inner_width
            + 4 * self.heads * self.block
            + states
        )

    def state_for(self, capacity: CacheSize) -> "MambaState":
        return MambaState(self, capacity)


def _read_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, size: int) -> Tensor:
    """[n, heads, head_width]: like attention within each block, plus what the state at its start holds."""
    n, _, width = values.shape
    since, weights = scan.decays_in_blocks(log_decays, size)
    queries, keys, values = (scan.in_blocks(each, size) for each in (queries, keys, values))
    values = values.transpose(1, 2).contiguous()
    within = (weights * (queries @ keys.mT)[:, None]) @ values
    added = keys.mT[:, None] @ (values * scan.faded(since[..., -1:] - since)[..., None])
    states = scan.carried_in(since[..., -1], added.flatten(2)).unflatten(2, (-1, width))
    read = within.addcmul(queries[:, None] @ states, scan.faded(since)[..., None])
    return read.transpose(1, 2).flatten(0, 1)[:n]


class MambaState:
    def __init__(self, layer: Mamba2, capacity: CacheSize) -> None:
        self.layer, self.recent = layer, RecentValues(layer.taps, capacity)
        self.states = scan.FadingSums(
            capacity, layer.heads, layer.config.head_width * layer.config.state_size
        )

    def fill(self, x: Tensor, segments: Segments, prefill_rows: PrefillRows) -> Tensor:
        gates, mixed, raw_steps = self.layer.projection(x).split(self.layer.sizes, dim=1)
        mixed, start = self.recent.fill(mixed, segments, prefill_rows), 0
        values, keys, _, steps, log_decays = self.layer.terms(mixed, raw_steps)
        values, log_decays = values * steps[..., None], scan.restarting(log_decays, segments.starts)
        for rows, length in zip(prefill_rows.rows, prefill_rows.lengths, strict=False):
            # The first step may repeat the last position, and then needs the state before it.
            for stop in range(max(length - 1, 1), length + 1):
                own = slice(start, start + stop)
                later = F.pad(log_decays[own][1:].flip(0).cumsum(0).flip(0), (0, 0, 0, 1))
                state = torch.einsum("nhw,ns->hws", values[own] * scan.faded(later)[..., None], keys[own])
                self.states.keep(list(rows), stop - 1, state.flatten(1))
            start += length
        return self.layer.over_segments(gates, mixed, raw_steps, segments)

    def step(self, x: Tensor, at: StepPositions, shared: dict[str, Any]) -> Tensor:
        gates, mixed, steps = self.layer.projection(x).split(self.layer.sizes, dim=1)
        values, keys, queries, steps, log_decays = self.layer.terms(self.recent.step(mixed, at), steps)
        added = (values * steps[..., None])[..., None] * keys[:, None, None]
        states = self.states.step(log_decays, added.flatten(2), at).view_as(added)
        return self.layer.finish((states @ queries[:, None, :, None])[..., 0], values, gates)
