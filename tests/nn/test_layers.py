import pytest
import torch

from blt.models.build import initialised
from blt.nn.hash_embedding import NgramConfig, ngram_hashes
from tests import zoo


def test_hashes_are_those_of_the_released_models():
    batch = zoo.packed(b"Hello, BLT!")
    hashes = ngram_hashes(batch.segments.recent(batch.inputs, 8), NgramConfig())
    assert hashes[0, [0, 1, -1]].tolist() == [443987, 124875, 269147]
    assert hashes[5, [0, 1, -1]].tolist() == [172383, 205585, 97250]


def test_weights_start_as_the_paper_says():
    model = initialised(zoo.replace(zoo.BYTE_LM, width=128), seed=0)
    second = model.transformer.layers[1]
    for weight, std in ((model.embedding.weight, 128**-0.5), (second.qkv.weight, 128**-0.5 / 2)):
        assert weight.std().item() == pytest.approx(0.987 * std, rel=0.02)
        assert weight.abs().max() <= 3 * std
    assert torch.equal(second.ffn_norm.weight, torch.ones(128))
