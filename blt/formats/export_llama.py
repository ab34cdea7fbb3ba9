"""Writes a token model that came from the Llama family back in the layout of transformers."""

import json
from pathlib import Path

from blt import vocabulary
from blt.files import write_json
from blt.formats.export import no_equivalent, renamed, require_stock, stack_settings, write_chat_template
from blt.formats.folder import write_tensors
from blt.formats.llama import FAMILIES
from blt.formats.llama_tokenizer import rewriting_of, space_as
from blt.models.base import Model
from blt.models.token_lm import TokenLM
from blt.patching.base import Patcher


def write_llama(folder: Path, model: Model, patcher: Patcher | None) -> None:
    if not (isinstance(model, TokenLM) and model.config.special_ids and patcher):
        raise no_equivalent("it is a token model with ids for bytes, and not a BLT or a Llama")
    require_stock(model, patcher)
    config, ids = model.config, model.config.special_ids
    features = {key: True for key in ("qkv_bias", "qk_norm", "qk_gain") if getattr(config, key)}
    family = "mistral" if config.window else next(name for name, each in FAMILIES.items() if each == features)
    special = {"bos_token_id": ids.begin, "eos_token_id": list(ids.ends)}
    scaling = config.rope_scaling
    # transformers wants at least this many positions.
    scaled = int(scaling.factor * (scaling.original_context or 0)) if scaling else 0
    settings = {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "dtype": str(model.embedding.weight.dtype).removeprefix("torch."),
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_embeddings,
        "head_dim": config.head_width,
        "sliding_window": config.window,
    }
    write_json(
        folder / "config.json",
        settings | stack_settings(config, config.positions or max(config.context, scaled)) | special,
    )
    kept, tokens = json.loads(config.export_settings), patcher.token_vocabulary()
    assert tokens is not None
    # We never generate an id that has no bytes, unless it ends the text.
    unused = [each for each, spelling in enumerate(tokens.spellings) if not spelling and each not in ids.ends]
    generation = special | kept.get("generation_config", {}) | {"eos_token_id": list(ids.ends)}
    write_json(folder / "generation_config.json", generation | {"suppress_tokens": unused or None})
    write_tensors(folder, renamed(model, model.state_dict(), "model."), format="pt")

    tokenizer, template = vocabulary.from_tensor(patcher.get_buffer("tokenizer_json")), config.chat_template
    if template and not template.rewriting and rewriting_of(tokenizer).space in ("always", "missing"):
        space_as(tokenizer, "first")  # It was trained with no space after a special token.
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "bos_token": ids.added_begin or None,
        "eos_token": tokenizer.id_to_token(ids.ends[0]),
    }
    names |= kept.get("tokenizer_config", {})
    if template:  # It must write what it wrote in training.
        names["bos_token"] = template.bos_token or None
    write_json(folder / "tokenizer_config.json", names)
    write_chat_template(folder, template)
