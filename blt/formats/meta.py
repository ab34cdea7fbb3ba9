"""Reads Meta's layouts: the hub one, and the older params.json with consolidated.pth."""

from pathlib import Path
from typing import Any

import torch

from blt.batch import VOCAB_SIZE
from blt.config.schema import parse
from blt.errors import BLTError
from blt.formats.foreign_names import Settings, latent_window, naming
from blt.formats.weights import StoredModel, TensorFiles, Weights, refuse_extra_tensors
from blt.io.files import read_json
from blt.models.blt.model import BLTConfig
from blt.models.build import skeleton
from blt.models.byte_lm import ByteLMConfig
from blt.patching.entropy import EntropyConfig, EntropyPatcher


def open_meta(folder: Path) -> StoredModel:
    settings = _model_settings(folder)
    if settings.get("dim_global") is None:
        entropy = _entropy_config(settings)
        return StoredModel(entropy, _weights(folder, skeleton(entropy)))
    config = _blt_config(settings)
    patcher_config, entropy_folder = _patcher_config(folder), _entropy_folder(folder)
    patcher = EntropyPatcher(patcher_config, skeleton(_entropy_config(_model_settings(entropy_folder))))
    weights = _weights(folder, skeleton(config))
    return StoredModel(
        config, weights, (patcher, _weights(entropy_folder, patcher)), patcher_config.patch_size
    )


def _weights(folder: Path, module: torch.nn.Module) -> Weights:
    weights = Weights(TensorFiles(folder), module, naming(module, "meta"))
    refuse_extra_tensors(weights)
    return weights


def _settings(folder: Path, preferred: str) -> Settings:
    file = folder / preferred
    file = folder / "params.json" if not file.exists() and (folder / "params.json").exists() else file
    return Settings(read_json(file), f"{file}: ")


def _model_settings(folder: Path) -> Settings:
    settings = _settings(folder, "config.json")
    keys = ("entropy_model",) if settings.get("train_entropy_model") else ("args", "model", "entropy_model")
    for key in keys:
        if settings.get(key):
            return settings.section(key)
    raise BLTError(f"{settings.origin}this does not describe a BLT or an entropy model.")


def _entropy_folder(folder: Path) -> Path:
    for candidate in (folder / "entropy_model", folder.absolute().parent / "entropy_model"):
        if candidate.is_dir():
            return candidate
    raise BLTError(f"{folder} has no entropy model. Put the released one in {folder / 'entropy_model'}.")


def _stack(settings: Settings, layers: str, width: str, heads: str, kv_heads: str) -> dict[str, Any]:
    settings.expect(head_dim=(None, settings[width] // settings[heads]))
    hidden = int((settings.get("ffn_dim_multiplier") or 1) * int(8 * settings[width] / 3))
    return {
        "layers": settings[layers],
        "width": settings[width],
        "heads": settings[heads],
        "kv_heads": settings.get(kv_heads),
        "ffn_width": -(-hidden // settings["multiple_of"]) * settings["multiple_of"],
        "rope_theta": settings["rope_theta"],
        "norm_eps": settings["norm_eps"],
    }


def _entropy_config(settings: Settings) -> ByteLMConfig:
    settings.expect(vocab_size=VOCAB_SIZE, weight_tying=False, attn_bias_type="local_block_causal")
    stack = _stack(settings, "n_layers", "dim", "n_heads", "n_kv_heads")
    values = stack | {"window": settings["sliding_window"], "context": settings["max_seqlen"] // 2 * 2}
    return parse(ByteLMConfig, values, settings.origin)


def _blt_config(settings: Settings) -> BLTConfig:
    width = settings["dim_local_encoder"]
    settings.expect(
        vocab_size=VOCAB_SIZE,
        attn_bias_type="block_causal",
        non_linearity="swiglu",
        norm_type="rmsnorm",
        norm_affine=True,
        pre_norm=True,
        use_rope=True,
        weight_tying=False,
        tie_local_encoder_decoder=False,
        tie_local_encoder_decoder_logits=False,
        share_encoder_decoder_emb=True,
        use_local_encoder_transformer=True,
        encoder_enable_byte_ngrams=False,
        global_local_decoder_residual_layer=None,
        dim_token=(None, width),
        dim_token_emb=(None, width),
        cross_attn_encoder=True,
        cross_attn_decoder=True,
        cross_attn_init_by_pooling=True,
        cross_attn_window_encoder=None,
        cross_attn_window_decoder=None,
        downsampling_by_pooling="max",
    )

    def local(side: str) -> dict[str, Any]:
        keys = (f"n_layers_local_{side}", f"dim_local_{side}", f"n_heads_local_{side}", "n_kv_heads")
        return _stack(settings, *keys) | {"window": settings.get("local_attention_window_len")}

    context = settings["max_encoder_seq_length"] // 2 * 2
    latent = _stack(settings, "n_layers_global", "dim_global", "n_heads_global", "n_kv_heads_global")
    values = {
        "context": context,
        "encoder": local("encoder"),
        "latent": latent | {"window": latent_window(settings.get("max_seqlen"), context)},
        "decoder": local("decoder"),
        "ngrams": {
            "sizes": settings.get("encoder_hash_byte_group_size") or (),
            "rows": settings["encoder_hash_byte_group_vocab"],
            "functions": settings["encoder_hash_byte_group_nb_functions"],
            "average": False,
        },
        "cross_attention": {
            "encoder": "all" if settings.get("cross_attn_all_layers_encoder") else "last",
            "decoder": "all" if settings.get("cross_attn_all_layers_decoder") else "first",
            "k": settings["cross_attn_k"],
            "heads": settings["cross_attn_nheads"],
            "residual_scale": 2.0,
        },
    }
    return parse(BLTConfig, values, settings.origin)


def _patcher_config(folder: Path) -> EntropyConfig:
    data = _settings(folder, "train_args.json").section("data")
    data.expect(add_bos=True)
    patcher = data.section("patcher_args")
    # Meta's monotonic and combined rules treat positions 1 and 2 specially, and ours do not.
    patcher.expect(patching_mode="entropy", monotonicity=False, threshold_add=None)
    values = {
        "threshold": patcher["threshold"],
        "patch_size": patcher["patch_size"],
        "max_length": patcher.get("max_patch_length"),
    }
    return parse(EntropyConfig, values, patcher.origin)
