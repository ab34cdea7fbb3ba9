"""Turns plain data (YAML, JSON) into the frozen dataclasses that configure everything, and back."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from blt.errors import BLTError
from blt.plugins import TARGET, Plugin

T = TypeVar("T")
# One may be given without the brackets of a list.
Texts = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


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
