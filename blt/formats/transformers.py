"""Reads the layout of the transformers library, without that library."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from blt.batch import VOCAB_SIZE
from blt.config.schema import parse
from blt.formats.foreign_names import Settings, latent_window, naming
from blt.formats.weights import StoredModel, TensorFiles, Weights, refuse_extra_tensors
from blt.models.blt.model import BLTConfig
from blt.models.build import skeleton
from blt.models.byte_lm import ByteLMConfig
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.text.chat import BYTE_TEMPLATE, EXPORTED_BYTE_TEMPLATE

# The released 1B's config names neither of its windows.
_RELEASED_WINDOW = 512


def stack_values(settings: Settings, default_theta: float) -> dict[str, Any]:
    """A TransformerConfig's values, from any Llama-like config."""
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    settings.expect(hidden_act="silu", attention_bias=False, mlp_bias=False)
    stored = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    rope = Settings({"rope_type": stored.get("type", "default")} | stored, settings.origin)
    rope.expect(rope_type=("default", "linear", "llama3"), partial_rotary_factor=1.0)
    scaling = None if rope["rope_type"] == "default" else {"factor": rope["factor"]}
    if scaling and rope["rope_type"] == "llama3":
        scaling["original_context"] = rope["original_max_position_embeddings"]
        scaling["low_frequency_factor"] = rope["low_freq_factor"]
        scaling["high_frequency_factor"] = rope["high_freq_factor"]
    return {
        "layers": settings["num_hidden_layers"],
        "width": width,
        "heads": heads,
        "head_size": None if settings.get("head_dim") == width / heads else settings.get("head_dim"),
        "kv_heads": settings.get("num_key_value_heads"),
        "ffn_width": settings.get("intermediate_size") or 8 * width // 3,
        "rope_theta": rope.get("rope_theta", settings.get("rope_theta", default_theta)),
        "rope_scaling": scaling,
        "norm_eps": settings.get("rms_norm_eps", 1e-5),
    }


def open_transformers(folder: Path, description: dict[str, Any]) -> StoredModel:
    settings = Settings(description, f"{folder / 'config.json'}: ")
    settings.expect(model_type="blt", patching_mode="entropy", patch_in_forward=True, vocab_size=VOCAB_SIZE)
    config, template = _blt_config(settings), folder / "chat_template.jinja"
    if template.exists() and template.read_text("utf-8") == EXPORTED_BYTE_TEMPLATE:
        config = replace(config, chat_template=BYTE_TEMPLATE)
    entropy = settings.section("patcher_config")
    entropy_values = stack_values(entropy, 10_000.0) | {
        "window": entropy.get("sliding_window", _RELEASED_WINDOW),
        "context": entropy["max_position_embeddings"] // 2 * 2,
    }
    rule = {"threshold": settings["patching_threshold"], "max_length": settings.get("max_patch_length")}
    source = skeleton(parse(ByteLMConfig, entropy_values, entropy.origin))
    patcher = EntropyPatcher(parse(EntropyConfig, rule, settings.origin), source)

    files, model = TensorFiles(folder), skeleton(config)
    weights = Weights(files, model, naming(model, "transformers", "model."))
    patcher_weights = Weights(files, patcher, naming(patcher, "transformers", "model.patcher."))
    refuse_extra_tensors(weights, patcher_weights)
    return StoredModel(config, weights, (patcher, patcher_weights))


def _blt_config(settings: Settings) -> BLTConfig:
    encoder, decoder = settings.section("encoder_config"), settings.section("decoder_config")
    heads, k = encoder["num_attention_heads"], settings.get("cross_attn_k", 2)
    for side in (encoder, decoder):
        # There, these also shape the cross-attention.
        side.expect(num_attention_heads=heads, num_key_value_heads=(heads, None), cross_attn_k=k)
    window = {"window": settings.get("local_attention_window_len", _RELEASED_WINDOW)}
    context, latent = encoder["max_position_embeddings"] // 2 * 2, settings.section("global_config")
    values = {
        "context": context,
        "encoder": stack_values(encoder, 500_000.0) | window,
        "latent": stack_values(latent, 500_000.0)
        | {"window": latent_window(latent.get("max_position_embeddings"), context)},
        "decoder": stack_values(decoder, 500_000.0) | window,
        "ngrams": {
            "sizes": settings["encoder_hash_byte_group_size"],
            "rows": settings["encoder_hash_byte_group_vocab"],
            "functions": settings["encoder_hash_byte_group_nb_functions"],
            "average": False,
        },
        "cross_attention": {
            "encoder": "all" if encoder.get("cross_attn_all_layers") else "last",
            "decoder": "all" if decoder.get("cross_attn_all_layers", True) else "first",
            "k": k,
            "residual_scale": 2.0,
        },
    }
    return parse(BLTConfig, values, settings.origin)
