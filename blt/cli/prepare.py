"""`blt prepare`: builds the stores that the same keys would make `blt train` read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from blt.cli.console import print_table
from blt.cli.jobs import single_request
from blt.distributed import launch
from blt.distributed.spawning import run_on_ranks
from blt.errors import require
from blt.training.corpora import build_corpora
from blt.training.patch_setup import store_entropies_ahead
from blt.training.phases import phases_of


def main(arguments: Sequence[str]) -> None:
    request = single_request("prepare", arguments)
    workers = request.values.pop("workers")
    require(
        workers is None or (isinstance(workers, int) and workers > 0), "workers must be a positive number"
    )
    request.values["run_dir"] = request.values["run_dir"] or "unused"
    *earlier, last = phases_of(request)
    corpora = build_corpora(last, workers)
    if launch.is_first():
        rows = [(name, len(corpus.train), len(corpus.valid)) for name, corpus in corpora.items()]
        print_table(("source", "training positions", "validation positions"), rows)
    if last.patcher and not earlier:
        run_on_ranks(partial(store_entropies_ahead, replace(last, entropies="stored")), last.trainer)
