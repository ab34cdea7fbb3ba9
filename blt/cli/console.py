"""What commands print: logs, tables, and mistakes without a traceback."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from blt.errors import BLTError, first_line
from blt.reports.legible import printable

EXPECTED_FAILURES = (BLTError, OSError, torch.OutOfMemoryError)


def is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def set_up_logging() -> None:
    for logger in map(logging.getLogger, ("blt", "hydra")):
        logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    for name in (
        "lightning.pytorch.utilities.rank_zero",
        "lightning.pytorch.accelerators",
        "lightning.fabric.utilities",
    ):
        logging.getLogger(name).setLevel(logging.WARNING)


def explanation(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"Error: {first_line(error).partition(' GPU ')[0]}\n"
            "Lower trainer.micro_batch_bytes, or set trainer.activation_checkpointing=true."
        )
    return printable(f"Error: {error}")


@contextmanager
def mistakes_explained() -> Iterator[None]:
    set_up_logging()
    try:
        yield
    except BrokenPipeError:  # As in `blt generate … | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except EXPECTED_FAILURES as error:
        # Any rank may be the only one to meet it, as when its node lacks a file.
        if not (isinstance(error, BLTError) and error.relayed):
            print(explanation(error), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        # As Text, a user's "[bold]" stays "[bold]".
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 1e5 else f"{value:.3g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
