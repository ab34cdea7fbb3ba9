"""The Byte Latent Transformer: a language model with no tokenizer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blt.batch import Batch, Segments
from blt.data.transforms import Transform, WholeDocument
from blt.documents import Document
from blt.errors import BLTError
from blt.generation.completion import Completion
from blt.generation.engine import Engine
from blt.inference.language_model import LanguageModel, load
from blt.models.base import Model, ModelConfig
from blt.models.blt.model import BLT, BLTConfig
from blt.models.blt.self_patching import SelfPatchingBLT, SelfPatchingConfig
from blt.models.head import TaskHead
from blt.models.label_head import LabelHead
from blt.models.output import Output, Term
from blt.nn.cache import CacheSize, PrefillRows, StepPositions
from blt.nn.config import TransformerConfig
from blt.nn.mixers.base import Mixer
from blt.objective import Objective
from blt.patching.base import Patcher
from blt.patching.entropy import EntropyRule
from blt.patching.entropy_tokenizer import EntropyBasedTokenizer
from blt.version import __version__ as __version__

if TYPE_CHECKING:
    from blt import lightning as lightning
    from blt.api import build, train

__all__ = [
    "BLT",
    "BLTConfig",
    "BLTError",
    "Batch",
    "CacheSize",
    "Completion",
    "Document",
    "Engine",
    "EntropyBasedTokenizer",
    "EntropyRule",
    "LabelHead",
    "LanguageModel",
    "Mixer",
    "Model",
    "ModelConfig",
    "Objective",
    "Output",
    "Patcher",
    "PrefillRows",
    "Segments",
    "SelfPatchingBLT",
    "SelfPatchingConfig",
    "StepPositions",
    "TaskHead",
    "Term",
    "Transform",
    "TransformerConfig",
    "WholeDocument",
    "build",
    "load",
    "train",
]


def __getattr__(name: str) -> Any:
    """Hydra and Lightning are imported only by those who train."""
    if name == "lightning":
        return import_module("blt.lightning")
    if name in ("build", "train"):
        return getattr(import_module("blt.api"), name)
    raise AttributeError(f"module 'blt' has no attribute {name!r}")
