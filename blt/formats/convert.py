"""From a stored token model to the folder of a byte model that starts equal to it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from blt.config.schema import parse
from blt.errors import BLTError, require
from blt.formats.folder import describe, named_as_stored
from blt.formats.weights import StoredModel, stored_tensors
from blt.models.build import deferred_weights, new_model
from blt.models.converted.model import ConvertedConfig
from blt.models.token_lm import TokenLMConfig
from blt.nn.config import TransformerConfig
from blt.nn.hash_embedding import NgramConfig
from blt.patching.flagged_bytes import FlaggedBytes, FlaggedBytesConfig
from blt.text import vocabulary

CPU = torch.device("cpu")


@dataclass(frozen=True)
class LocalSizes:
    encoder: TransformerConfig
    decoder: TransformerConfig
    ngrams: NgramConfig


def converted(stored: StoredModel, sizes: LocalSizes, seed: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What config.json and model.safetensors hold."""
    teacher, tokenization = stored.config, stored.load_patcher(CPU)
    require(not isinstance(teacher, ConvertedConfig), "This model is converted already.")
    if type(teacher) is not TokenLMConfig or tokenization is None:
        raise BLTError(
            f"Only a plain token model can be converted, and this is a {teacher._target_ or teacher.kind}.\n"
            "Name a model of the Llama family, or one that model=token_tiny or its like has trained."
        )
    patcher = FlaggedBytes(
        parse(FlaggedBytesConfig, teacher.required_patcher() | {"kind": FlaggedBytesConfig.kind}),
        vocabulary.from_tensor(tokenization.get_buffer("tokenizer_json")),
    )
    trie = patcher.trie_tensors()
    config = ConvertedConfig(
        context=teacher.context,
        chat_template=teacher.chat_template,
        provenance=teacher.provenance,
        latent=replace(teacher, chat_template=None),
        trie_nodes=len(trie["hashes"]),
        positions=teacher.positions,
        **vars(sizes),
    )
    weights = {f"latent.{name}": _narrowed(value) for name, value in stored.weights.items(CPU, torch.float32)}
    weights |= {f"trie.{name}": value for name, value in trie.items()}
    model = new_model(config, seed)
    held = {name: value for name, value in stored_tensors(model).items() if not value.is_meta}
    weights = held | dict(deferred_weights(model, seed, {}, but_for=weights)) | weights
    return describe(model, patcher, stored.patch_size), named_as_stored(weights, patcher)


def _narrowed(value: Tensor) -> Tensor:
    """Most teachers come in bf16, and then take half the memory and disk."""
    return (
        narrow if value.is_floating_point() and (narrow := value.bfloat16()).float().equal(value) else value
    )
