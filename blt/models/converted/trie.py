"""Spells a distribution over tokens out as one over symbols: bytes, each with a flag that says what ends with it.

All that a step of generation calls is written in what torch and NumPy have in common.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blt.batch import BOS, BYTE_OFFSET
from blt.errors import require
from blt.nn.cache import Array
from blt.nn.layers import StepModule

# The flags. A symbol's id is BYTE_OFFSET + byte + 256 · flag.
GOES_ON, ENDS_TOKEN, ENDS_PATCH = range(3)
SYMBOLS = BYTE_OFFSET + 3 * 256
BARE = 3  # In the place of BOS, where the teacher predicts the first token from its start token and then forgets that.
PRIOR_WIDTH = 2 * 256 + 1  # Each byte within a token, each as a token's last, and EOS.
FLOOR = 1e-9  # Under every probability, so that any bytes can be scored.
_LONGEST_TOKEN = 1024


def library_of(values: Array) -> Any:
    return np if isinstance(values, np.ndarray) else torch


def as_type(values: Array, dtype: Any) -> Array:
    return values.astype(dtype) if isinstance(values, np.ndarray) else values.to(dtype)


def flags_of(symbols: Array) -> Array:
    return library_of(symbols).where(symbols < BYTE_OFFSET, ENDS_PATCH, (symbols - BYTE_OFFSET) // 256)


def without_flags(symbols: Array) -> Array:
    """The ids that a byte model would read."""
    special = symbols + (BOS - BARE) * (symbols == BARE)
    return library_of(symbols).where(
        symbols < BYTE_OFFSET, special, (symbols - BYTE_OFFSET) % 256 + BYTE_OFFSET
    )


class Walk(NamedTuple):
    """Where each of n positions stands in the trie, once its symbol is read."""

    hashes: Array  # Of the unfinished token's bytes so far, and 0 at a token's end.
    depths: Array  # The number of those bytes.
    has_prior: Array  # False after the first token of a patch, as the teacher has predicted only that one.
    tokens: Array  # The token that ends here, if any does.


class Trie(StepModule):
    """Its nodes are the prefixes of all tokens, found by their hashes.

    With the tokens sorted by their bytes, those under a node are one range. So one cumulative sum gives every node's mass.
    """

    layers_in_steps, runs_on_numpy = (
        ("factors", "hashes", "ranges", "tokens", "order", "byte_tokens", "bytes"),
        True,
    )
    factors: Tensor  # A hash is the sum of (byte + 1) · factors[depth].
    hashes: Tensor  # Of the nodes, in rising order.
    ranges: Tensor  # [nodes, 3]: in `order`, where the tokens spelt just so start, where longer ones start, and the stop.
    tokens: Tensor  # For each node, the token that is spelt so, or -1.
    order: Tensor  # The ids that end a text, then those with bytes by their spelling, then the rest.
    byte_tokens: (
        Tensor  # By id of a byte model: what stands for bytes that are no token and end with this one.
    )
    bytes: Tensor

    def __init__(self, nodes: int, vocab_size: int, end_count: int) -> None:
        super().__init__()
        self.end_count = end_count
        shapes = {
            "factors": (_LONGEST_TOKEN + 1,),
            "hashes": (nodes,),
            "ranges": (nodes, 3),
            "tokens": (nodes,),
        }
        for name, shape in (shapes | {"order": (vocab_size,), "byte_tokens": (BYTE_OFFSET + 256,)}).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("bytes", torch.arange(1, 257), persistent=False)

    def walk(self, symbols: Tensor, starts: Tensor) -> Walk:
        """Of whole segments. The symbol at each of their `starts` ends a patch."""
        flags, index = flags_of(symbols), torch.arange(symbols.shape[0], device=symbols.device)
        ends = flags != GOES_ON
        firsts = (index * (ends.roll(1) | starts)).cummax(0).values
        terms = self._term(symbols, index - firsts)
        sums = terms.cumsum(0)
        has_prior = flags[(index * ends).cummax(0).values] == ENDS_PATCH
        return self._at(symbols, sums - (sums - terms)[firsts], index - firsts, has_prior)

    def step(self, symbols: Array, before: Walk) -> Walk:
        flags, hashes = flags_of(symbols), before.hashes + self._term(symbols, before.depths)
        has_prior = library_of(symbols).where(flags == GOES_ON, before.has_prior != 0, flags == ENDS_PATCH)
        return self._at(symbols, hashes, before.depths, has_prior)

    def _term(self, symbols: Array, depths: Array) -> Array:
        byte = (symbols - BYTE_OFFSET) % 256 + 1
        return byte * (symbols >= BYTE_OFFSET) * self._factor(depths)

    def _factor(self, depths: Array) -> Array:
        return self.factors[library_of(depths).where(depths < _LONGEST_TOKEN, depths, _LONGEST_TOKEN)]

    def _at(self, symbols: Array, hashes: Array, depths: Array, has_prior: Array) -> Walk:
        (nodes, is_known), goes_on = self._nodes(hashes), flags_of(symbols) == GOES_ON
        own = self.tokens[nodes]
        tokens = library_of(symbols).where(
            is_known & (own >= 0), own, self.byte_tokens[without_flags(symbols)]
        )
        return Walk(hashes * goes_on, (depths + 1) * goes_on, has_prior, tokens)

    def _nodes(self, hashes: Array) -> tuple[Array, Array]:
        nodes = library_of(hashes).searchsorted(self.hashes, hashes) % self.hashes.shape[0]
        return nodes, self.hashes[nodes] == hashes

    def sums(self, logits: Array) -> Array:
        """[patches, vocab] to [patches, 1 + vocab] cumulative weights. In fp32, differences would lose rare tokens."""
        xp = library_of(logits)
        # Each library's fastest way: three times as fast as indexing.
        ordered = logits.take(self.order, 1) if xp is np else logits.gather(1, self.order.expand_as(logits))
        ordered = as_type(ordered, xp.float32)
        sums = as_type(xp.exp(ordered - xp.amax(ordered, 1)[:, None]), xp.float64).cumsum(1)
        return xp.concatenate([sums[:, :1] * 0, sums], axis=1)

    def prior(self, sums: Array, patches: Array, walk: Walk) -> Array:
        """[n, PRIOR_WIDTH]: the teacher's probabilities for the next symbol. `patches` indexes `sums`."""
        xp = library_of(sums)
        nodes, is_known = self._nodes(walk.hashes[:, None] + self._factor(walk.depths)[:, None] * self.bytes)
        edges = sums[patches[:, None, None], self.ranges[nodes] * is_known[..., None]]
        ending = sums[patches, self.end_count] * (walk.depths == 0)
        masses = xp.concatenate(
            [edges[..., 2] - edges[..., 1], edges[..., 1] - edges[..., 0], ending[:, None]], axis=1
        )
        masses = masses * ((masses > 0) & (walk.has_prior != 0)[:, None])
        return as_type(masses / (masses.sum(1)[:, None] + 1e-100) + FLOOR, xp.float32)


def trie_tensors(
    spellings: Sequence[bytes], preferred: Mapping[bytes, int], begin: int, ends: Sequence[int]
) -> dict[str, Tensor]:
    """The buffers of a `Trie`. `preferred` says which token the teacher reads where several are spelt alike."""
    require(max(map(len, spellings)) <= _LONGEST_TOKEN, f"A token can have at most {_LONGEST_TOKEN:,} bytes.")
    factors = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, _LONGEST_TOKEN + 1)
    spelt = sorted(
        (each for each, text in enumerate(spellings) if text and each not in ends), key=spellings.__getitem__
    )
    order = list(dict.fromkeys([*ends, *spelt, *range(len(spellings))]))
    ranges: dict[bytes, list[int]] = {b"": [0, 0, 0]}
    for place, token in enumerate(spelt, len(ends)):
        text = spellings[token]
        for size in range(1, len(text) + 1):
            ranges.setdefault(text[:size], [place, place, place])[2] = place + 1
        ranges[text][1] = place + 1
    ranges |= {spellings[each]: [0, 0, 0] for each in ends if spellings[each] not in ranges}
    tokens = {text: each for each, text in enumerate(spellings)} | {**preferred, b"": begin}
    hashes = np.array(
        [
            (factors[: len(text)] * (np.frombuffer(text, np.uint8).astype(np.int64) + 1)).sum()
            for text in ranges
        ]
    )
    by_hash, unknown = hashes.argsort(), tokens.get(b"?", begin)
    arrays = {
        "factors": factors,
        "hashes": hashes[by_hash],
        "ranges": np.array([*ranges.values()])[by_hash],
        "tokens": np.array([tokens.get(text, -1) for text in ranges])[by_hash],
        "order": np.array(order),
        "byte_tokens": np.array(
            [begin] * BYTE_OFFSET + [tokens.get(bytes([byte]), unknown) for byte in range(256)]
        ),
    }
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
