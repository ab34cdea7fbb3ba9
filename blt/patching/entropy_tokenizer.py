"""Entropy patching over any model, with the interface of x-transformers' class of this name."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from blt.batch import Segments
from blt.errors import require, require_positive
from blt.nn.kernels.fused import entropy_of
from blt.patching.threshold import accumulate, cap_length


class EntropyBasedTokenizer(nn.Module):
    """Cuts sequences after each position where `decoder`, which returns logits, is uncertain.

    Unlike BLT's patchers, it cuts at an entropy equal to the threshold, forces no first patch, and
    always ends one at the last position.
    """

    def __init__(
        self,
        decoder: nn.Module,
        entropy_threshold: float,
        max_token_size: int | None = None,
        *,
        accumulate_entropy: bool = False,
        ignore_entropy_below: float = 0.0,
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.entropy_threshold = entropy_threshold
        self.max_token_size = max_token_size
        self.accumulate_entropy = accumulate_entropy
        self.ignore_entropy_below = ignore_entropy_below
        require_positive(self, "max_token_size")
        require(ignore_entropy_below <= entropy_threshold, "ignore_entropy_below exceeds entropy_threshold")

    @torch.no_grad()
    def forward(
        self,
        seq: Tensor,
        lens: Tensor | None = None,
        return_segmented_seq: bool = False,
        decoder_forward_kwargs: dict[str, Any] | None = None,
    ) -> Tensor | tuple[Tensor, ...] | list[tuple[Tensor, ...]]:
        """Zero-padded token lengths for `seq`, [b, n] or [n]; or on request its tokens."""
        require(seq.ndim in (1, 2) and seq.numel(), f"seq must be (b, n) or (n,) and not empty: {seq.shape}")
        rows = torch.atleast_2d(seq)
        sizes = [rows.shape[1]] * len(rows) if lens is None else lens.flatten().tolist()
        require(
            len(sizes) == len(rows) and all(0 < size <= rows.shape[1] for size in sizes),
            f"lens must give each of the {len(rows)} rows a length from 1 to {rows.shape[1]}",
        )
        self.decoder.eval()
        logits = self.decoder(rows, **(decoder_forward_kwargs or {}))
        lengths = [self._token_lengths(row[:size]) for row, size in zip(logits, sizes, strict=True)]
        if return_segmented_seq:
            tokens = [
                row[:size].split(row_lengths.tolist())
                for row, size, row_lengths in zip(rows, sizes, lengths, strict=True)
            ]
            return tokens[0] if seq.ndim == 1 else tokens
        return lengths[0] if seq.ndim == 1 else pad_sequence(lengths, batch_first=True)

    def _token_lengths(self, logits: Tensor) -> Tensor:
        # The rules count from a position that ends a patch, so one is put in front.
        entropies = F.pad(torch.cat([entropy_of(part) for part in logits.split(1024)]), (1, 0))
        if self.accumulate_entropy:
            entropies = entropies * (entropies >= self.ignore_entropy_below)
            ends = accumulate(
                entropies, Segments.of([len(entropies)], logits.device), self.entropy_threshold, None
            )
        else:
            ends = entropies >= self.entropy_threshold
        ends[0] = ends[-1] = True
        if self.max_token_size:
            ends = cap_length(ends, self.max_token_size)
        return ends.nonzero()[:, 0].diff()
