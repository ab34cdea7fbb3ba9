"""Writes a BLT, or a token model from the Llama family, in the layout of the transformers library."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from blt.batch import BOS, BYTE_OFFSET, EOS, VOCAB_SIZE
from blt.errors import BLTError
from blt.formats.folder import write_tensors
from blt.formats.foreign_names import naming
from blt.formats.llama import FAMILIES, rewriting_of, space_as
from blt.io.files import write_json
from blt.models.base import Model, layers_of
from blt.models.blt.model import BLT, BLTConfig
from blt.models.build import skeleton
from blt.models.byte_lm import ByteLM, ByteLMConfig
from blt.models.token_lm import TokenLM
from blt.nn.config import TransformerConfig
from blt.nn.layers import has_hooks
from blt.patching.base import Patcher
from blt.patching.entropy import EntropyPatcher
from blt.text import vocabulary
from blt.text.chat import EXPORTED_BYTE_TEMPLATE, EXPORTED_NAMES, MARK, ChatTemplate
from blt.text.vocabulary import byte_characters

_SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<unused>"]


def never_generated(model: Model, patcher: Patcher | None) -> list[int]:
    """The ids that have no bytes and end no text, and the mark of a chat template."""
    if tokens := patcher.token_vocabulary() if patcher else None:
        return [
            each
            for each, spelling in enumerate(tokens.spellings)
            if not spelling and each not in tokens.end_ids
        ]
    return [0, BOS, 3, *[BYTE_OFFSET + ord(MARK)] * bool(model.config.chat_template)]


def write_transformers(folder: Path, model: Model, patcher: Patcher | None) -> None:
    config, tensors = transformers_form(model, patcher)
    write_json(folder / "config.json", config)
    write_tensors(folder, tensors, format="pt")
    generation = {
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": 0,
        "suppress_tokens": never_generated(model, None),
        "use_cache": False,  # Its cache is wrong after the first byte.
    }
    write_json(folder / "generation_config.json", generation)
    write_byte_tokenizer(folder, model.config.chat_template)


def write_chat_template(folder: Path, template: ChatTemplate | None) -> None:
    if template:
        (folder / "chat_template.jinja").write_text(template.jinja or EXPORTED_BYTE_TEMPLATE, "utf-8")


def transformers_form(model: Model, patcher: Patcher | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors of the equivalent `BltForCausalLM`."""
    if not isinstance(model, BLT):
        raise no_equivalent(f"it is of kind {model.config.kind}, not a BLT")
    require_unchanged(model, BLT)
    if type(patcher) is not EntropyPatcher or has_hooks(patcher) or not isinstance(patcher.source, ByteLM):
        raise no_equivalent("its patches do not come from a transformer entropy model")
    require_unchanged(patcher.source, ByteLM)
    _check_equivalent(model.config, patcher, patcher.source.config)
    if (window := model.config.latent.window) and window < model.config.context:
        raise no_equivalent(
            f"its latent transformer sees {window:,} patches, and theirs sees all, so they would differ "
            f"beyond context={window // 2 * 2}"
        )
    tensors = renamed(model, _rescaled(model), "model.")
    tensors |= renamed(patcher, patcher.state_dict(), "model.patcher.")
    return _config(model, patcher, patcher.source), tensors


class NoEquivalent(BLTError):
    pass


def no_equivalent(reason: str) -> NoEquivalent:
    return NoEquivalent(f"transformers has no equivalent of this model: {reason}.")


def require_unchanged(model: Model, cls: type[Model]) -> None:
    if (
        type(model) is not cls
        or model.task_head
        or layers_of(model) != layers_of(skeleton(model.config))
        or any(map(has_hooks, model.modules()))
    ):
        raise no_equivalent("it has a task head, or layers or hooks of your own")


def _check_equivalent(config: BLTConfig, patcher: EntropyPatcher, entropy: ByteLMConfig) -> None:
    encoder, decoder, rule = config.encoder, config.decoder, patcher.config
    heads = {encoder.heads, encoder.key_heads, decoder.heads, decoder.key_heads, config.cross_heads}
    stacks = (encoder, config.latent, decoder, entropy)
    obstacles = {
        f"it patches by the {rule.rule} rule, not the global one": rule.rule != "global",
        "its patches have a maximum length": rule.max_length is not None,
        "its entropy model resets at newlines": rule.reset_at_newline,
        "it has no hash n-grams": not config.ngrams.tables,
        f"its pooling is {config.pooling}, not max": config.pooling != "max",
        "its encoder does not have exactly one cross-attention": config.encoder_cross_layers != 1,
        "its decoder has no cross-attention": not config.decoder_cross_layers,
        "its local and cross-attention heads are grouped, or differ in number": len(heads) > 1,
        "its encoder and decoder differ in window": encoder.window != decoder.window,
        "its encoder and decoder differ in norm_eps": encoder.norm_eps != decoder.norm_eps,
        "it normalises queries and keys": any(each.qk_norm for each in stacks),
        "it has mixers other than attention": any(each.mixer != "attention" for each in stacks),
        "it has ReLU²": any(each.activation != "swiglu" for each in stacks),
        "it recalls earlier bytes": config.ngrams.recall,
        "its entropy model has n-grams": entropy.ngrams.are_used,
        "its attention has biases, a head_size or rope_halves": any(
            each.qkv_bias or each.head_size or each.rope_halves for each in stacks
        ),
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        raise no_equivalent("; ".join(reasons))


def _rescaled(model: BLT) -> dict[str, Tensor]:
    """Weights for a model that sums its embeddings and whose cross-attention returns 2x + attention.

    RMSNorm ignores scale, so the decoder's residual stream may grow if all that is added to it grows
    alike. Only the norm's eps keeps this from being exact.
    """
    config, weights = model.config, model.state_dict()
    growth = 2 / config.cross_attention.residual_scale
    factors = {"encoder.patch_projection.weight": 1 / growth}
    if config.ngrams.average:
        embeddings = [name for name in weights if name.startswith("encoder.embedding.")]
        factors |= dict.fromkeys(embeddings, 1 / len(embeddings))
    for layer in range(config.decoder.layers):
        block = f"decoder.transformer.layers.{layer}"
        for added in (f"decoder.cross_attention.{layer}.out", f"{block}.out", f"{block}.down"):
            factors[f"{added}.weight"] = growth ** min(layer + 1, config.decoder_cross_layers)
    return {
        name: value if factors.get(name, 1) == 1 else value * factors[name] for name, value in weights.items()
    }


def renamed(module: nn.Module, weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    pieces_of = naming(module, "transformers", prefix)
    parts: dict[str, list[Tensor]] = {}
    for name, value in weights.items():
        pieces = pieces_of(name)
        for piece, part in zip(
            pieces, value.split([each.rows or len(value) for each in pieces]), strict=True
        ):
            parts.setdefault(piece.name, []).append(part)
    return {name: torch.cat(each) for name, each in parts.items()}


def stack_settings(config: TransformerConfig, context: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": config.rope_theta}
    if scaling := config.rope_scaling:
        rope |= {"rope_type": "linear", "factor": scaling.factor}
        if scaling.original_context:
            rope |= {
                "rope_type": "llama3",
                "original_max_position_embeddings": scaling.original_context,
                "low_freq_factor": scaling.low_frequency_factor,
                "high_freq_factor": scaling.high_frequency_factor,
            }
    return {
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "intermediate_size": config.hidden_width,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": rope,
        "max_position_embeddings": context,
    }


def _config(model: BLT, patcher: EntropyPatcher, source: ByteLM) -> dict[str, Any]:
    config, cross = model.config, model.config.cross_attention

    def local(stack: TransformerConfig, everywhere: bool) -> dict[str, Any]:
        return stack_settings(stack, config.context) | {
            "cross_attn_all_layers": everywhere,
            "cross_attn_k": cross.k,
            "hidden_size_global": config.latent.width,
        }

    return {
        "model_type": "blt",
        "architectures": ["BltForCausalLM"],
        "dtype": str(model.decoder.head.weight.dtype).removeprefix("torch."),
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": config.context,
        "use_cache": False,
        "cross_attn_k": cross.k,
        "local_attention_window_len": config.encoder.window,
        "encoder_hash_byte_group_size": list(config.ngrams.sizes),
        "encoder_hash_byte_group_vocab": config.ngrams.rows,
        "encoder_hash_byte_group_nb_functions": config.ngrams.functions,
        "patch_in_forward": True,
        "patching_mode": "entropy",
        "patching_threshold": patcher.config.threshold,
        "encoder_config": local(config.encoder, False),
        "global_config": stack_settings(config.latent, config.latent.window or config.context),
        "decoder_config": local(config.decoder, cross.decoder == "all"),
        "patcher_config": stack_settings(source.config, source.config.context)
        | {"sliding_window": source.config.window},
    }


def write_byte_tokenizer(folder: Path, template: ChatTemplate | None, **more: str) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    has_mark = template is not None
    special = list(EXPORTED_NAMES) if has_mark else _SPECIAL_TOKENS
    tokens = special[:BYTE_OFFSET] + byte_characters()
    if has_mark:
        tokens[BYTE_OFFSET + ord(MARK)] = special[-1]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[tokens[BOS], "$A"], special_tokens=[(tokens[BOS], BOS)]
    )
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": tokens[0],
        "bos_token": tokens[BOS],
        "eos_token": tokens[EOS],
        "split_special_tokens": not has_mark,  # "<s>" in a text is three bytes.
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", settings | more)
    write_chat_template(folder, template)


def write_llama(folder: Path, model: Model, patcher: Patcher | None) -> None:
    if not (isinstance(model, TokenLM) and model.config.special_ids and patcher):
        raise no_equivalent(f"it is of kind {model.config.kind} with ids for bytes, and not a BLT or a Llama")
    require_unchanged(model, TokenLM)
    if model.config.provenance.fills_in_the_middle:
        raise no_equivalent("its tokenizer there cannot write the marks around a suffix")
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
    generation = special | kept.get("generation_config", {}) | {"eos_token_id": list(ids.ends)}
    write_json(
        folder / "generation_config.json",
        generation | {"suppress_tokens": never_generated(model, patcher) or None},
    )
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
