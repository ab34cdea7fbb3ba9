"""`blt prepare`: builds the stores that the same keys would make `blt train` read."""

from collections.abc import Sequence
from dataclasses import replace

from blt.cli.composing import compose
from blt.cli.console import is_first_rank, print_table
from blt.cli.rank import run_on_ranks
from blt.cli.stages import stages_of
from blt.errors import require
from blt.schema import plain
from blt.training.corpora import build_corpora


def main(arguments: Sequence[str]) -> None:
    values = compose("prepare", arguments)
    workers = values.pop("workers")
    require(
        workers is None or (isinstance(workers, int) and workers > 0), "workers must be a positive number"
    )
    stages = stages_of(values | {"run_dir": values["run_dir"] or "unused"}, arguments)
    corpora = build_corpora(stages[-1], workers)
    if is_first_rank():
        rows = [(name, len(corpus.train), len(corpus.valid)) for name, corpus in corpora.items()]
        print_table(("source", "training positions", "validation positions"), rows)
    if len(stages) == 1 and stages[0].patcher:
        run_on_ranks("prepare", plain(replace(stages[0], entropies="stored")), stages[0].trainer)
