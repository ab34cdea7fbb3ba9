"""The log, and the few lines that stand in for a traceback when a user has made a mistake."""

import errno
import logging
import sys

import torch

from blt.errors import BLTError, first_line
from blt.legible import printable
from blt.plugins import arose_in_users_code

_CHATTY = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators",
    "lightning.fabric.utilities",
)


class _Legible(logging.Formatter):
    """File names and other text of the user's may hold control codes."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def set_up_logging(is_first_rank: bool) -> None:
    for logger in map(logging.getLogger, ("blt", "hydra")):
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_Legible())
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO if is_first_rank else logging.ERROR)


def quieten_lightning() -> None:
    """Its notes on hardware and its tips, but none of its warnings. Importing it resets this."""
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.WARNING)


def explanation(error: BaseException) -> str | None:
    """None for a fault in code, ours or the user's, which needs its traceback."""
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"{first_line(error).partition(' GPU ')[0]}\n"
            "Lower trainer.micro_batch_bytes, or set trainer.activation_checkpointing=true."
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return printable(f"The disk is full ({error}).\nFree some space, and run the command again.")
    expected = isinstance(error, BLTError) or (isinstance(error, OSError) and not arose_in_users_code(error))
    return printable(str(error)) if expected else None
