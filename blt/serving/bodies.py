"""Reads any request's JSON, within the server's limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError
from pydantic_core import from_json

from blt.errors import BLTError, require, require_positive

_MOST_ITEMS = 1024  # In a list or an object. A validator would describe every bad one.
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = (
    str | Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)]
)


class Body(BaseModel):
    """Each field's description says what it must be. A null is the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Options that we lack, with the values under which they change nothing. None stands for any.
    neutral: ClassVar[Mapping[str, tuple[Any, ...] | None]] = {}
    takes_anything: ClassVar[bool] = False

    @classmethod
    def may_be_long(cls, key: str, value: Any) -> bool:
        """Only a list of ids or of messages, whose validation stops at the first bad item."""
        is_ids = (
            key in ("prompt", "input", "tokens") and isinstance(value, list) and {*map(type, value)} == {int}
        )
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


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_prompt_bytes: int
    max_tokens: int
    max_queue: int
    max_log_probs: int = 2_000_000
    max_stall_seconds: float = 5.0

    def __post_init__(self) -> None:
        require_positive(
            self, "max_body_bytes", "max_prompt_bytes", "max_tokens", "max_log_probs", "max_stall_seconds"
        )
        require(self.max_queue >= 0, "max_queue cannot be negative")


def option(expectation: str, **bounds: Any) -> Any:
    return Field(None, description=expectation, **bounds)


def prompts_field() -> Any:
    return Field(description="a text, a list of ids, or a list of either")


def listed(prompts: Any) -> Sequence[str | Ids]:
    return [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
