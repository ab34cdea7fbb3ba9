"""The layers that conversion adds around the teacher."""

from torch import Tensor

from blt.batch import BYTE_OFFSET, EOS, VOCAB_SIZE
from blt.models.converted.trie import PRIOR_WIDTH, as_type, flags_of, library_of, without_flags
from blt.nn.cache import Array
from blt.nn.config import TransformerConfig
from blt.nn.hash_embedding import HashEmbedding, NgramConfig
from blt.nn.layers import RMSNorm, TensorModule, embedding, linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import Transformer

# The head has a logit for each byte with each flag, for each byte, for each flag and for EOS, and a factor on the prior.
_BYTES, _FLAGS, _EOS, _FACTOR, HEAD_WIDTH = 768, 1024, 1027, 1028, 1029
_RARE = 14.0  # Below the teacher's logit for a token's end, that of a patch going on after it starts.
_NEVER = -60.0
_A, _SMALL_A = b"Aa"
HIDDEN = 2  # The output block's width, over the decoder's.


def _is_capital(ids: Array) -> Array:
    return (ids >= BYTE_OFFSET + _A) & (ids < BYTE_OFFSET + _A + 26)


def plain_ids(symbols: Array) -> Array:
    """A byte model's ids, with ASCII in lower case."""
    ids = without_flags(symbols)
    return ids + (_SMALL_A - _A) * _is_capital(ids)


class Encoder(TensorModule):
    """Its n-grams and recall read `plain_ids`, so a word is the same however it is cut or capitalised."""

    layers_in_steps, runs_on_numpy = ("embedding", "flags", "transformer"), True

    def __init__(self, config: TransformerConfig, ngrams: NgramConfig) -> None:
        super().__init__()
        self.embedding = HashEmbedding(ngrams, VOCAB_SIZE, config.width)
        self.flags = embedding(2 * 3, config.width)  # For capitals, three more.
        self.transformer = Transformer(config)

    def forward(self, embedded: Tensor, symbols: Tensor, context: MixContext) -> Tensor:
        flags = flags_of(symbols) + 3 * _is_capital(without_flags(symbols))
        return self.transformer(embedded + self.flags(flags), context)


class Projection(TensorModule):
    """From one model's states to the other's width."""

    layers_in_steps, runs_on_numpy = ("norm", "linear"), True

    def __init__(self, inputs: int, outputs: int, zero: bool = False) -> None:
        super().__init__()
        self.norm, self.linear = RMSNorm(inputs, 1e-5), linear(inputs, outputs, zero=zero)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.norm(x))


class Decoder(TensorModule):
    """The teacher's prior enters last, so that no position needs that of an earlier one."""

    layers_in_steps = ("from_latent", "transformer", "from_prior", "ffn_norm", "up", "down", "norm", "head")
    runs_on_numpy = True

    def __init__(self, config: TransformerConfig, latent_width: int) -> None:
        super().__init__()
        width = config.width
        self.from_latent = Projection(latent_width, width, zero=True)
        self.transformer = Transformer(config)
        self.from_prior = linear(PRIOR_WIDTH, width)
        self.ffn_norm, self.up = RMSNorm(width, config.norm_eps), linear(width, HIDDEN * width)
        self.down = linear(HIDDEN * width, width, zero=True)
        self.norm, self.head = RMSNorm(width, config.norm_eps), linear(width, HEAD_WIDTH, zero=True)

    def forward(self, x: Array, prior: Array) -> Array:
        """[n, SYMBOLS] logits from its stack's output. While the head is zero, they are the teacher's."""
        xp = library_of(x)
        x = x + self.from_prior(as_type(prior**0.5, x.dtype))
        hidden = self.up(self.ffn_norm(x))
        out = as_type(self.head(self.norm(x + self.down(hidden * hidden * (hidden > 0)))), xp.float32)
        # Log-probabilities reach -20, so their factor must move more slowly than the rest.
        known = xp.log(prior) * (1 + 0.1 * out[:, _FACTOR:])
        goes_on, ends = known[:, :256], known[:, 256:512]
        # A capital has its small letter's logit, and one that all capitals share.
        by_byte = out[:, _BYTES:_FLAGS]
        capitals = by_byte[:, _SMALL_A : _SMALL_A + 26] + by_byte[:, _A, None]
        by_byte = xp.concatenate([by_byte[:, :_A], capitals, by_byte[:, _A + 26 :]], axis=1)
        own = out[:, :_BYTES].reshape(-1, 3, 256) + by_byte[:, None] + out[:, _FLAGS:_EOS, None]
        symbols = own.reshape(-1, _BYTES) + xp.concatenate([goes_on, ends - _RARE, ends], axis=1)
        never = xp.full_like(out[:, :1], _NEVER)
        special = [
            known[:, 512:] + out[:, _EOS:_FACTOR] if each == EOS else never for each in range(BYTE_OFFSET)
        ]
        return xp.concatenate([*special, symbols], axis=1)


def added_flops(decoder: TransformerConfig) -> float:
    """Of the decoder's layers after its stack, per byte."""
    return 2 * decoder.width * (PRIOR_WIDTH + 2 * HIDDEN * decoder.width + HEAD_WIDTH)
