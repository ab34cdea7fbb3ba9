"""What commands print: tables, and mistakes without a traceback."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from blt.console import explanation, set_up_logging
from blt.distributed import launch
from blt.errors import BLTError
from blt.legible import printable


@contextmanager
def mistakes_explained() -> Iterator[None]:
    set_up_logging(launch.is_first())
    try:
        yield
    except BrokenPipeError:  # As in `blt generate … | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if (cause := explanation(error)) is None:
            raise
        # Any rank may be the only one to meet it, as when its node lacks a file.
        if not (isinstance(error, BLTError) and error.relayed):
            print(f"Error: {cause}", file=sys.stderr)
        sys.exit(1)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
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
