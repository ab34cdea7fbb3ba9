"""Tiny untrained models of every kind, with every patcher."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from blt import LanguageModel, Patcher
from blt.batch import Batch, Segment
from blt.config.plugins import Plugin
from blt.models.blt.config import CrossAttentionConfig
from blt.models.blt.model import BLTConfig
from blt.models.build import initialised
from blt.models.byte_cnn import ByteCNNConfig
from blt.models.byte_lm import ByteLMConfig
from blt.models.hnet.config import StageConfig
from blt.models.hnet.model import HNetConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig
from blt.nn.config import TransformerConfig
from blt.nn.hash_embedding import NgramConfig
from blt.patching.base import EntropyHeadPatches
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.patching.entropy_model import entropy_source
from blt.patching.fixed import SpaceConfig, SpacePatcher, StridedConfig, StridedPatcher
from blt.patching.kinds import CustomConfig
from blt.patching.subword import SubwordConfig, SubwordPatcher
from blt.patching.tokens import Tokenization, TokenizationConfig
from blt.text.vocabulary import obtain_tokenizer
from tests.commands import TEXT

CONTEXT = 48
PROSE = (
    b"The ferry left\nbefore dawn, and nobody\n\non the quay could say when it would return. \xe5\xad\x97 "
    * 3
)


def stack(layers=2, width=16, heads=2, **options):
    return TransformerConfig(layers, width, heads, ffn_multiple=8, **options)


def cross(**options):
    return {"cross_attention": CrossAttentionConfig(**options)}


BLT = BLTConfig(
    context=CONTEXT,
    encoder=stack(window=7),
    latent=stack(width=32),
    decoder=stack(window=7),
    ngrams=NgramConfig(rows=53),
)
BYTE_LM = ByteLMConfig(context=CONTEXT, layers=2, width=16, heads=2, window=5, ffn_multiple=8)
CNN = ByteCNNConfig(context=CONTEXT, layers=2, width=16)

VARIANTS = {
    name: replace(BLT, **changes)
    for name, changes in {
        "paper": {},
        "released": cross(residual_scale=2.0) | {"ngrams": NgramConfig(rows=53, average=False, functions=2)},
        "no_ngrams": {"ngrams": NgramConfig(sizes=())},
        "cross_everywhere": cross(encoder="all", k=3, heads=4),
        "cross_first": cross(decoder="first"),
        "no_encoder_cross": cross(encoder="none"),
        "no_cross": cross(encoder="none", decoder="none"),
        "mean_pooling": {"pooling": "mean"},
        "learned_queries": {"pooling": "learned"},
        "qk_norm": {
            "encoder": stack(window=7, qk_norm=True),
            "latent": stack(width=32, qk_norm=True, kv_heads=1),
            "decoder": stack(window=7, qk_norm=True),
        },
        "grouped": {"latent": stack(width=48, heads=4, kv_heads=2), "decoder": stack(kv_heads=1)},
    }.items()
}


mamba = partial(stack, mixer="mamba2", state_size=4)
convolution = partial(stack, mixer="convolution", taps=3)
HNET = HNetConfig(context=CONTEXT, encoder=mamba(1), latent=stack(width=32), decoder=convolution(1))
MIDDLE = StageConfig(stack(width=24, mixer=("attention", "mamba2"), state_size=4), convolution(1, 24), 2.0)
# By name: a config and its patcher.
OTHERS = {
    "hnet": (HNET, None),
    "entropy_head": (EntropyHeadPatches().model_for(BLT), None),
    "hnet_by_rule": (
        replace(HNET, has_router=False, latent=stack(), ngrams=NgramConfig(rows=53, recall=(2,))),
        "global",
    ),
    "hnet_two_stages": (
        replace(HNET, middle=MIDDLE, latent=stack(width=32, mixer=("attention", "convolution"))),
        None,
    ),
    "mamba": (replace(BLT, encoder=mamba(), latent=mamba(width=32), decoder=mamba()), "global"),
    "convolution": (
        replace(
            BLT,
            encoder=convolution(activation="relu2"),
            latent=convolution(width=32),
            decoder=stack(activation="relu2"),
        ),
        "global",
    ),
    "recall": (replace(BLT, ngrams=NgramConfig((3,), rows=53, recall=(1, 2, 4))), "global"),
    "byte_recall": (replace(BYTE_LM, ngrams=NgramConfig((), recall=(1, 3))), None),
    "byte_ngrams": (
        replace(BYTE_LM, ngrams=NgramConfig((2, 5), rows=53), tie_embeddings=True, activation="relu2"),
        None,
    ),
}
RECURRENT_ENTROPY = replace(
    BYTE_LM, mixer=("mamba2", "convolution"), state_size=4, ngrams=NgramConfig((3,), rows=53, recall=(1,))
)


class EveryThirdVowel(Patcher):
    """Needs the whole segment, unlike the built-in patchers."""

    def __init__(self, every=3):
        super().__init__()
        self.every = every

    def cut(self, batch):
        vowel = torch.isin(batch.inputs - 4, batch.inputs.new_tensor(list(b"aeiou")))
        counts = torch.cat([part.cumsum(0) for part in vowel.split(batch.segments.lengths)])
        return vowel & (counts % self.every == 0)


class AfterMarkedStart(Patcher):
    """In a text that starts with "!", every byte is a patch. Any other is one patch."""

    def cut(self, batch):
        marked = [
            (part[1:2] == ord("!") + 4).any().expand(len(part))
            for part in batch.inputs.split(batch.segments.lengths)
        ]
        return torch.cat(marked)


class BeforeSpaces(Patcher):
    def cut(self, batch):
        return batch.targets == ord(" ") + 4


@cache
def tokenizer(algorithm="bpe"):
    return obtain_tokenizer(algorithm, 400, lambda: [TEXT[:20000].decode(), PROSE.decode()])


def _entropy(config=BYTE_LM, **options):
    model = initialised(config, seed=1)
    with torch.no_grad():
        model.head.weight *= 4  # Spreads the entropies, so that few lie within rounding of a threshold.
    return EntropyPatcher(EntropyConfig(**options), entropy_source(model))


_PATCHERS = {
    "global": lambda: _entropy(threshold=2.3),
    "monotonic": lambda: _entropy(rule="monotonic", threshold=0.5, max_length=6),
    "combined": lambda: _entropy(rule="combined", threshold=2.0, min_rise=0.2),
    "accumulated": lambda: _entropy(rule="accumulated", threshold=7.1, max_length=4),
    "newline_reset": lambda: _entropy(threshold=2.3, reset_at_newline=True),
    "lookup": lambda: _entropy(CNN, threshold=2.3, reset_at_newline=True),
    "recurrent": lambda: _entropy(RECURRENT_ENTROPY, threshold=2.3, reset_at_newline=True),
    "strided": lambda: StridedPatcher(StridedConfig(patch_size=4)),
    "byte": lambda: StridedPatcher(StridedConfig(patch_size=1)),
    "space": lambda: SpacePatcher(SpaceConfig(max_length=5)),
    "subword": lambda: SubwordPatcher(SubwordConfig(max_length=5), tokenizer()),
    "custom": lambda: CustomConfig(target="tests.zoo.EveryThirdVowel", max_length=9).build(None),
}
PATCHERS = list(_PATCHERS)
BYTE_MODELS = [*PATCHERS, *list(VARIANTS)[1:], "byte_lm", "byte_cnn", "megabyte", *OTHERS]
MODELS = [*BYTE_MODELS, "token_lm"]
_UNLIKE = {
    "global",
    "accumulated",
    "lookup",
    "subword",
    "custom",
    "cross_everywhere",
    "grouped",
    "own_mixers",
}
_UNLIKE |= {"byte_lm", "megabyte", "token_lm", "hnet_two_stages", "convolution", "recall"}


def partly_slow(names):
    """For a costly test: the quick suite takes the models that differ most, and the slow one the rest."""
    return [name if name in _UNLIKE else pytest.param(name, marks=pytest.mark.slow) for name in names]


@cache
def patcher(name):
    return _PATCHERS[name]()


@cache
def lm(name):
    """A BLT with the patcher of that name, a variant of BLT, or a baseline."""
    if name in ("token_lm", "token_ngrams"):
        config = TokenLMConfig(context=CONTEXT, layers=2, width=16, heads=2, ffn_multiple=8, vocab_size=400)
        if name == "token_ngrams":
            config = replace(config, ngrams=NgramConfig(sizes=(2, 3), rows=53, recall=(1, 2)))
        cuts = Tokenization(TokenizationConfig(tokenizer="bpe", vocab_size=400), tokenizer())
    elif name == "megabyte":
        config = MegabyteConfig(context=CONTEXT, patch_size=4, latent=stack(width=32), decoder=stack())
        cuts = patcher("strided")
    elif name == "own_mixers":
        mixed = partial(stack, mixer=(Plugin("examples.mixer.GatedConvolution"), "attention"))
        config = replace(BLT, encoder=mixed(), latent=mixed(width=32), decoder=mixed(window=7))
        cuts = patcher("global")
    elif name in OTHERS:
        config, cuts = OTHERS[name][0], OTHERS[name][1] and patcher(OTHERS[name][1])
    elif name in ("byte_lm", "byte_cnn"):
        config, cuts = BYTE_LM if name == "byte_lm" else CNN, None
    else:
        config, cuts = VARIANTS.get(name, BLT), patcher(name if name in PATCHERS else "global")
    model = initialised(config, seed=0)
    for weight in model.parameters() if name in OTHERS else ():
        if not weight.any():  # Or what it multiplies would go untested.
            weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    if name == "entropy_head":
        model.entropy_head.weight.data *= 4
        model.threshold.fill_(2.3)
    return LanguageModel(model, cuts)


def has_patches(name):
    return bool(lm(name).patcher or lm(name).model.config.patch_targets)


def packed(*documents):
    return Batch.pack([Segment.of(document) for document in documents])
