"""Turns plain data (YAML, JSON) into the frozen dataclasses that configure everything, and back.

In stored things, a field that came after format version 1 counts only while it differs from its default. So adding a
field orphans no store and stops no resume. To change what users get, change a preset and not the dataclass.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from blt.config.plugins import TARGET, Plugin, target_of
from blt.errors import BLTError

T = TypeVar("T")
# One may be given without the brackets of a list.
Texts = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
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
_ADDED_TO_BASES = ("provenance", "positions", "export_settings", "task_head")


def parse(cls: type[T], data: object, key: str = "") -> T:
    """Build `cls`, or name the first bad value by its dotted path under `key`."""
    try:
        return TypeAdapter(cls).validate_python(data, extra="forbid")
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(str(part) for part in (key, *problem["loc"]) if part != "")
        match problem["type"]:
            case "unexpected_keyword_argument":
                cause = "unknown key"
            case "missing":
                cause = "this key is missing"
            case "value_error":
                cause = str(problem["ctx"]["error"])
            case _:
                cause = f"{problem['msg']}, not {problem['input']!r}"
        raise BLTError(f"{path}: {cause}" if path else cause) from None


def parse_kind(kinds: Mapping[str, type[T]], data: object, key: str) -> T:
    """Build whichever of `kinds` the data's `kind` field names."""
    kind = data.get("kind") if isinstance(data, Mapping) else None
    if not isinstance(kind, str) or kind not in kinds:
        raise BLTError(f"{key}.kind must be one of {', '.join(kinds)}, not {kind!r}")
    return parse(kinds[kind], data, key)


def default_of(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def plain(config: Any, keep: Callable[[Any, Field[Any]], bool] = lambda *_: True) -> Any:
    """A dataclass as JSON would give it back, with the fields for which `keep(owner, field)` holds."""

    def convert(value: Any) -> Any:
        if isinstance(value, Plugin):
            return {TARGET: value.target, **value.options}
        if not is_dataclass(value):
            return str(value)
        own = {TARGET: target} if (target := getattr(value, TARGET, None)) else {}
        return own | {field.name: getattr(value, field.name) for field in fields(value) if keep(value, field)}

    return json.loads(json.dumps(config, default=convert))


def flatten(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf, under its dotted key."""
    for key, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_set(owner: Any, field: Field[Any]) -> bool:
    return bool(getattr(owner, field.name) != default_of(field))


def _counts(owner: Any, field: Field[Any]) -> bool:
    released = " ".join(_VERSION_1_FIELDS.get(cls.__name__, "") for cls in type(owner).__mro__)
    # A class that a folder imports may change its defaults at any time, so all of its fields are spelt out.
    is_imported = target_of(type(owner)) is not None and field.name not in _ADDED_TO_BASES
    return is_imported or field.name in released.split() or _is_set(owner, field)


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
