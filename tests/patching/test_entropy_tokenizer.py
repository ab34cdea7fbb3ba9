import random

import pytest
import torch
from x_transformers.entropy_based_tokenizer import EntropyBasedTokenizer as Theirs

from blt import BLTError, EntropyBasedTokenizer


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = 3 * torch.randn(30, 30, generator=torch.Generator().manual_seed(0))

    def forward(self, seq, scale=1.0):
        return self.table[seq] * scale


def as_lists(value):
    return (
        (value.dtype, value.tolist())
        if isinstance(value, torch.Tensor)
        else type(value)(map(as_lists, value))
    )


@pytest.mark.slow
def test_it_returns_what_x_transformers_returns():
    rng = random.Random(0)
    for case in range(400):
        rows, length = rng.randint(1, 4), rng.randint(1, 40)
        seq = torch.randint(30, (rows, length), generator=torch.Generator().manual_seed(case))
        threshold = rng.choice([0.0, rng.uniform(0.5, 2.5), rng.uniform(2, 9)])
        options = {
            "max_token_size": rng.choice([None, 1, 3, 7]),
            "accumulate_entropy": rng.random() < 0.5,
            "ignore_entropy_below": rng.choice([0.0, threshold * rng.random(), threshold]),
        }
        call = {
            "lens": rng.choice([None, torch.tensor([rng.randint(1, length) for _ in range(rows)])]),
            "return_segmented_seq": rng.random() < 0.5,
            "decoder_forward_kwargs": rng.choice([{}, {"scale": 0.5}]),
        }
        seq = seq[0] if rows == 1 and rng.random() < 0.5 else seq
        ours, theirs = (
            cls(Decoder(), threshold, **options)(seq, **call) for cls in (EntropyBasedTokenizer, Theirs)
        )
        assert as_lists(ours) == as_lists(theirs), case


def test_impossible_lengths_are_refused():
    with pytest.raises(BLTError, match="lens"):
        EntropyBasedTokenizer(Decoder(), 1.0, 4)(torch.zeros(2, 5).long(), lens=torch.tensor([5, 6]))
