"""Configs as stored things know them, so that adding a field orphans no store and stops no resume.

A field that came after format version 1 counts only while it differs from its default, so a stored config
that lacks it has that default. To change what users get, change a preset and not the dataclass.
"""

from collections.abc import Mapping
from dataclasses import Field
from typing import Any

from blt.schema import default_of, flatten, plain

# By class. Never add to these.
_VERSION_1_FIELDS = {
    "ShardOptions": "source held_out context",
    "Source": "path valid_path valid_fraction weight format documents encoding delimiter quoted skip_lines "
    "column prompt_column response_column skip_long_pairs max_record_bytes hub hub_config hub_revision "
    "hub_split hub_valid_split max_bytes",
    "DataConfig": "sources",
    "ModelConfig": "kind context",
    "TransformerConfig": "layers width heads kv_heads window ffn_width ffn_multiple rope_theta rope_scaling "
    "norm_eps",
    "RopeScaling": "factor original_context low_frequency_factor high_frequency_factor",
    "BLTConfig": "encoder latent decoder ngrams cross_attention pooling",
    "NgramConfig": "sizes rows functions average",
    "CrossAttentionConfig": "encoder decoder k heads residual_scale",
    "TokenLMConfig": "tokenizer vocab_size",
    "PatcherConfig": "kind max_length",
    "EntropyConfig": "rule patch_size threshold min_rise reset_at_newline",
    "StridedConfig": "patch_size",
    "SubwordConfig": "tokenizer vocab_size",
    "CustomConfig": "options",
    "OptimizerConfig": "lr name muon_lr embedding_lr_scale betas eps weight_decay embedding_weight_decay clip "
    "schedule warmup_steps decay_fraction final_lr_fraction sparse_hash_updates freeze lr_scale",
}
# Fields that the classes which users subclass have got since release 0.2.0.
_ADDED_TO_BASES = ("provenance", "positions", "export_settings")


def _is_set(owner: Any, field: Field[Any]) -> bool:
    return bool(getattr(owner, field.name) != default_of(field))


def _counts(owner: Any, field: Field[Any]) -> bool:
    released = " ".join(_VERSION_1_FIELDS.get(cls.__name__, "") for cls in type(owner).__mro__)
    # A user's class may change its defaults at any time, so all of its fields are spelt out.
    is_users = not type(owner).__module__.startswith("blt.") and field.name not in _ADDED_TO_BASES
    return is_users or field.name in released.split() or _is_set(owner, field)


def stable(config: Any) -> Any:
    """Plain data that is the same in every release, for keys and model folders."""
    return plain(config, _counts)


def changes(recorded: Mapping[str, Any], config: Any) -> dict[str, tuple[Any, Any]]:
    """By dotted key, the old and the new value wherever `config` differs from one recorded as plain data."""
    old, new = dict(flatten(recorded)), dict(flatten(plain(config)))
    known = old.keys() | dict(flatten(plain(config, _is_set))).keys()
    return {
        key: (old.get(key), new.get(key))
        for key in sorted(known & (old.keys() | new.keys()))
        if old.get(key) != new.get(key)
    }
