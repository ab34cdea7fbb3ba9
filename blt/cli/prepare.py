"""`blt prepare`: builds the stores that the same keys would make `blt train` read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, cycle, islice, pairwise

from blt.cli.jobs import single_request
from blt.config.schema import parse
from blt.data.build import Corpus
from blt.data.hub import hub_version
from blt.data.overlap import without_copies
from blt.distributed import launch
from blt.distributed.spawn import run_on_ranks
from blt.errors import require, require_at_most, require_positive
from blt.io.console import legible, print_table
from blt.training.corpora import build_corpora
from blt.training.patcher import store_entropies_ahead
from blt.training.resolve import stages_of

_SHOWN_BYTES = 500


@dataclass(frozen=True)
class PrepareConfig:
    workers: int | None
    show: int
    refresh: bool

    def __post_init__(self) -> None:
        require_positive(self, "workers")
        require_at_most(self, workers=1024, show=10_000)
        require(self.show >= 0, "show cannot be negative")


def main(arguments: Sequence[str]) -> None:
    request = single_request("prepare", arguments)
    own = parse(
        PrepareConfig, {field.name: request.values.pop(field.name) for field in fields(PrepareConfig)}
    )
    request.values["run_dir"] = request.values["run_dir"] or "unused"
    *earlier, last = stages_of(request)
    for source in last.data.named_sources().values():
        if own.refresh and source.hub:
            hub_version(source, last.cache_dir, refresh=True)
    workers = own.workers or os.cpu_count() or 1
    corpora = build_corpora(last, workers)
    if launch.is_first():
        _show(without_copies(corpora, last.data, last.cache_dir, workers), own.show)
    if last.patcher and not earlier:
        run_on_ranks(partial(store_entropies_ahead, replace(last, entropies="stored"), corpora), last.trainer)


def _show(corpora: Mapping[str, Corpus], documents: int) -> None:
    for name, corpus in corpora.items():
        for number, document in enumerate(islice(corpus.train.documents(), documents), 1):
            data = document.data
            print(f"{legible(name.encode())}, document {number}: {len(data):,} bytes")
            edges = [0, document.prompt_bytes, *chain.from_iterable(document.gaps), len(data)]
            parts = zip(cycle(["prompt: ", "response: "]), (data[a:b] for a, b in pairwise(edges)))
            for label, part in parts if corpus.train.has_pairs else [("", data)]:
                print(f"  {label}{legible(bytes(part[:_SHOWN_BYTES]))}{'…' * (len(part) > _SHOWN_BYTES)}")
            if document.labels:
                print(
                    f"  labels: {legible(' '.join(each.name for each in document.labels).encode()[:_SHOWN_BYTES])}"
                )
    rows = [(name, len(corpus.train), len(corpus.scored)) for name, corpus in corpora.items()]
    print_table(("source", "training positions", "validation positions"), rows)
