"""The one error that users are meant to see."""

GIVES_NAN = "The model gives NaN: its weights are damaged or have diverged."


class BLTError(ValueError):
    """Input that cannot be used. The message names the cause and, where there is one, the remedy."""

    relayed = False  # Passed on from the first rank, which reports it.


def require(condition: object, message: str) -> None:
    if not condition:
        raise BLTError(message)


def require_positive(config: object, *fields: str) -> None:
    """Refuse fields that are zero or less. None stands for "not set" and passes."""
    for field in fields:
        value = getattr(config, field)
        require(value is None or value > 0, f"{field} must be positive, not {value}")


def require_at_most(config: object, **limits: float) -> None:
    """Refuse sizes so large that merely trying them would hang or overflow."""
    for field, limit in limits.items():
        value = getattr(config, field)
        require(value is None or value <= limit, f"{field} can be at most {limit:,}, not {value}")


def first_line(error: BaseException) -> str:
    """What another library had to say, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
