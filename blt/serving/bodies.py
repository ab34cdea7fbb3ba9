"""Reads a request's JSON quickly, whatever it holds, and refuses it in a sentence."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from blt.errors import BLTError, require

_MOST_ITEMS = 1024  # In a list or an object. A validator would describe every bad one.


class Body(BaseModel):
    """Each field's description says what it must be. A null is the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Options that we lack, with the values under which they change nothing. None stands for any.
    neutral: ClassVar[Mapping[str, tuple[Any, ...] | None]] = {}
    takes_anything: ClassVar[bool] = False

    @classmethod
    def may_be_long(cls, key: str, value: Any) -> bool:
        """Only a list of ids or of messages, whose validation stops at the first bad item."""
        is_ids = key in ("prompt", "tokens") and isinstance(value, list) and {*map(type, value)} == {int}
        return is_ids or key == "messages"

    @classmethod
    def of(cls, data: bytes) -> Self:
        try:
            values = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise BLTError(f"The body is not valid JSON: {error}.") from None
        require(isinstance(values, dict), "The body must be a JSON object.")
        own = {}
        for key, value in values.items():
            if value is not None and key in cls.model_fields:
                is_long = isinstance(value, list | dict) and len(value) > _MOST_ITEMS
                require(not is_long or cls.may_be_long(key, value), cls._expectation(key))
                own[key] = value
            elif value is not None and not cls.takes_anything:
                cls._require_neutral(key, value)
        try:
            return cls.model_validate(own)
        except ValidationError as error:
            raise BLTError(cls._expectation(str(error.errors(include_input=False)[0]["loc"][0]))) from None

    @classmethod
    def _expectation(cls, key: str) -> str:
        return f"{key} must be {cls.model_fields[key].description}."

    @classmethod
    def _require_neutral(cls, key: str, value: object) -> None:
        require(key in cls.neutral, f"This server has no option {key!r:.80}. Leave it out.")
        allowed = cls.neutral[key]
        require(allowed is None or value in allowed, f"This server does not support {key}. Leave it out.")
