"""The Byte Latent Transformer: a language model with no tokenizer."""

from blt.batch import Batch
from blt.errors import BLTError
from blt.inference.language_model import LanguageModel, load
from blt.patching.base import Patcher
from blt.patching.entropy_tokenizer import EntropyBasedTokenizer

__version__ = "0.1.0"

__all__ = ["BLTError", "Batch", "EntropyBasedTokenizer", "LanguageModel", "Patcher", "load"]
