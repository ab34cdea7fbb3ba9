"""Matrices and tables in 8 bits, for a CPU.

Both are rows of bytes, each with a scale and an offset in fp32 at its end, as torch's embedding kernels read them.
Only weights are rounded. Inputs and sums stay in fp32, so no row of a batch affects another.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from blt.nn.kernels.table_lookup import bag_sums
from blt.nn.layers import TensorModule, TiedHead, has_hooks, is_plain_table

# Gives some rows of a weight, in fp32.
Rows = Callable[[slice], Tensor]

_ENDING = 8  # Bytes.
_SUMS_IN_REGISTERS = 96  # With AVX2. The kernel reads a wider block in several passes.
_VALUES_AT_ONCE = 2**20  # In fp32. They stay in the processor's cache.
MOST_ROWS_IN_PLACE = 6  # For more, unpacking a matrix once is faster than reading it for each.
# Below these, a call costs more than reading the weights in fp32.
_LEAST_VALUES, _LEAST_ENTRIES = 2**16, 1024

_pack = torch.ops.quantized.embedding_bag_byte_prepack
_unpack = torch.ops.quantized.embedding_bag_byte_unpack
_bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default


class Int8Layer(TensorModule):
    def __init__(self, shape: torch.Size, rows: int, width: int) -> None:
        super().__init__()
        self.stands_for = shape.numel()  # Parameters.
        self.packed = nn.Parameter(torch.empty(rows, width + _ENDING, dtype=torch.uint8), requires_grad=False)


class Int8Table(Int8Layer):
    layers_in_steps = ()

    def __init__(self, shape: torch.Size, rows_of: Rows) -> None:
        super().__init__(shape, *shape)
        self.num_embeddings, self.embedding_dim = shape
        for rows in _slices(*shape):
            self.packed[rows] = _pack(rows_of(rows).contiguous())

    @property
    def weight(self) -> Tensor:
        """A copy in fp32, for code that does not call the layer."""
        return torch.as_tensor(_unpack(self.packed))

    def forward(self, ids: Tensor) -> Tensor:
        return torch.as_tensor(_unpack(self.packed[ids.flatten()])).view(*ids.shape, self.embedding_dim)


class Int8Linear(Int8Layer):
    """A packed row holds what one input adds to a block of outputs. So a block is a bag of rows, weighted by the inputs."""

    layers_in_steps = ()

    def __init__(self, shape: torch.Size, rows_of: Rows) -> None:
        outputs, inputs = shape
        blocks = 2 * -(-outputs // (2 * _SUMS_IN_REGISTERS))  # Threads share them out.
        size = 8 * -(-outputs // (8 * blocks))
        blocks = -(-outputs // size)
        super().__init__(shape, blocks * inputs, size)
        self.out_features, self.in_features, self.blocks, self.size = outputs, inputs, blocks, size
        # Outputs differ a hundredfold in size, and the small ones of a block would be rounded away.
        self.gains = nn.Buffer(torch.empty(outputs))
        for part in _slices(blocks, inputs * size):
            rows = rows_of(own := slice(part.start * size, min(part.stop * size, outputs)))
            self.gains[own] = rows.abs().amax(1)
            rows = rows / self.gains[own, None].clamp(min=1e-30)
            # Copies of the last row leave its block's range as it is.
            rows = torch.cat([rows, rows[-1:].expand(-len(rows) % size, -1)])
            self._by_block[part] = _pack(rows.view(-1, size, inputs).mT.contiguous())

    @property
    def _by_block(self) -> Tensor:
        return self.packed.view(self.blocks, self.in_features, -1)

    @property
    def weight(self) -> Tensor:
        """A copy in fp32, for code that does not call the layer."""
        return (self._unpacked(slice(0, self.blocks)) * self.gains).T

    def _unpacked(self, blocks: slice) -> Tensor:
        """[inputs, the outputs of these blocks]"""
        values: Tensor = _unpack(self._by_block[blocks].transpose(0, 1).flatten(0, 1).contiguous())
        return values.view(self.in_features, -1)[:, : self.out_features - blocks.start * self.size]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float()
        if 0 < len(rows) <= MOST_ROWS_IN_PLACE and not x.requires_grad:
            sums = self.sums_for(len(rows))(rows.repeat(self.blocks, 1).flatten())
            out = sums.view(self.blocks, len(rows), -1).transpose(0, 1).flatten(1)[:, : self.out_features]
        elif len(parts := [*_slices(self.blocks, self.in_features * self.size)]) == 1:
            out = rows @ self._unpacked(parts[0])
        else:
            out = rows.new_empty(len(rows), self.out_features)
            for part in parts:
                out[:, part.start * self.size : part.stop * self.size] = rows @ self._unpacked(part)
        return out.contiguous().mul_(self.gains).view(*x.shape[:-1], self.out_features)

    def sums_for(self, rows: int) -> Callable[[Tensor], Tensor]:
        """From the input, once for each block and flat, to [blocks · rows, size], without gains."""
        bags = _all_rows_of_each_block if torch.compiler.is_compiling() else _kept_bags
        return partial(
            _bags, self.packed.detach(), *bags(self.blocks, rows, self.in_features), False, 0, False
        )


def _all_rows_of_each_block(blocks: int, rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    indices = torch.arange(blocks * inputs, dtype=torch.int32).view(blocks, 1, inputs).repeat(1, rows, 1)
    return indices.flatten(), torch.arange(blocks * rows, dtype=torch.int32) * inputs


_kept_bags = lru_cache(maxsize=256)(_all_rows_of_each_block)


def _slices(count: int, values_in_each: int) -> Iterator[slice]:
    step = max(_VALUES_AT_ONCE // values_in_each, 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def summed_entries(table: nn.Module, rows: Tensor) -> Tensor:
    """[n, entries] to [n, width], from a table in any precision."""
    return table(rows).sum(1) if isinstance(table, Int8Table) else bag_sums(table.weight, rows)  # type: ignore[arg-type]


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(each, Int8Layer) for each in model.modules())


def parameters_in(model: nn.Module) -> int:
    """Without the scales and offsets."""
    packed = (each for each in model.modules() if isinstance(each, Int8Layer))
    added = sum(each.packed.numel() - each.stands_for for each in packed)
    return sum(weight.numel() for weight in model.parameters()) - added


def to_int8(model: nn.Module, rows_of: Callable[[str, slice], Tensor], stays: Callable[[str], bool]) -> None:
    """Replaces its large plain layers. Both functions take the name of a weight."""
    named = list(model.named_parameters(remove_duplicate=False))
    names, uses = {weight: name for name, weight in named}, Counter(weight for _, weight in named)
    for name, layer in list(model.named_modules()):
        is_matrix = type(layer) is TiedHead or (type(layer) is nn.Linear and layer.bias is None)
        is_table = is_plain_table(layer) and len(layer.get_parameter("weight")) >= _LEAST_ENTRIES
        if not (is_matrix or is_table) or has_hooks(layer):
            continue
        weight = layer.weight
        assert isinstance(weight, nn.Parameter)
        if weight.numel() >= _LEAST_VALUES and uses[weight] == 1 and not stays(names[weight]):
            packed = (Int8Linear if is_matrix else Int8Table)(weight.shape, partial(rows_of, names[weight]))
            packed.stands_for *= type(layer) is not TiedHead
            model.set_submodule(name, packed)
