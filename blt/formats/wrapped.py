"""Writes a model folder that transformers opens too, through the classes in `blt/wrapper.py`."""

from pathlib import Path
from typing import Any

from blt.batch import BOS, EOS
from blt.formats.export import never_generated, write_byte_tokenizer
from blt.formats.folder import describe, named_as_stored, write_tensors
from blt.formats.lora_merge import merged
from blt.formats.weights import stored_tensors
from blt.io.files import write_json, write_record
from blt.models.base import Model
from blt.patching.base import Patcher
from blt.text.vocabulary import TRAINABLE

MODEL_TYPE = "byte_latent"
_MODULE = "modeling_byte_latent"
_CODE = '''"""Needs the package byte-latent-transformer."""

from blt.wrapper import ByteLatentConfig, ByteLatentForCausalLM, ByteLatentTokenizer  # noqa: F401
'''


def write_wrapped(folder: Path, model: Model, patcher: Patcher | None, patch_size: float | None) -> None:
    tokens, config = patcher.token_vocabulary() if patcher else None, model.config
    ends = list(tokens.end_ids) if tokens else [EOS]
    special = (
        {"eos_token_id": ends, "pad_token_id": ends[0]}
        if tokens
        else {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
    )
    theirs = {
        "model_type": MODEL_TYPE,
        "architectures": ["ByteLatentForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{_MODULE}.ByteLatentConfig",
            "AutoModelForCausalLM": f"{_MODULE}.ByteLatentForCausalLM",
        },
        "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
        "vocab_size": config.ids,
    }
    write_record(
        folder / "config.json", _without_paths(describe(model, patcher, patch_size)) | theirs | special
    )
    write_tensors(folder, named_as_stored(merged(stored_tensors(model), model), patcher))
    (folder / f"{_MODULE}.py").write_text(_CODE, "utf-8")
    if tokens:
        write_json(
            folder / "tokenizer_config.json",
            {"auto_map": {"AutoTokenizer": [f"{_MODULE}.ByteLatentTokenizer", None]}},
        )
    else:
        write_byte_tokenizer(folder, config.chat_template, padding_side="left")
    write_json(
        folder / "generation_config.json", special | {"suppress_tokens": never_generated(model, patcher)}
    )


def _without_paths(values: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer lies among the weights, so where it came from is of no use to others."""
    return {
        key: _without_paths(value)
        if isinstance(value, dict)
        else "stored"
        if key == "tokenizer" and value not in (*TRAINABLE, "pretrained")
        else value
        for key, value in values.items()
    }
