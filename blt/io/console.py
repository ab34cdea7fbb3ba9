"""What reaches a terminal: the log, tables, the few lines that stand in for a traceback, and escaped bytes."""

import errno
import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from blt.config.plugins import arose_in_users_code
from blt.errors import BLTError, first_line

_CHATTY = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators",
    "lightning.fabric.utilities",
)
_VISIBLE = {"\n": "↵", "\t": "⇥", "\r": "␍"}
_UNSAFE = ("Cc", "Cs", "Zl", "Zp")
_REORDERING = {*map(chr, range(0x202A, 0x202F)), *map(chr, range(0x2066, 0x206A))}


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


def _escaped(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:  # A byte that is not part of a character.
        return f"\\x{code - 0xDC00:02x}"
    if unicodedata.category(character) in _UNSAFE or character in _REORDERING or character in "\ufffe\uffff":
        return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"
    return character


def printable(text: str) -> str:
    """Without control codes, except for newlines and tabs."""
    return "".join(character if character in "\n\t" else _escaped(character) for character in text)


def legible(data: bytes) -> str:
    """On one line. Bytes of a character that a boundary has split appear in hexadecimal."""
    return "".join(_VISIBLE.get(each) or _escaped(each) for each in data.decode(errors="surrogateescape"))


def in_markdown(text: str) -> str:
    """On one line, and with no markup."""
    return re.sub(r"([\\`*_|<>\[\]$&~])", r"\\\1", re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(Text(printable(column)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        # As Text, a user's "[bold]" stays "[bold]".
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 1e5 else f"{value:.3g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
