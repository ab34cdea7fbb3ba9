"""Gets the hash tables' rows ready for the next pass while this one runs.

The loader's workers find the rows. A thread then tells the ranks that hold them, so the training thread only launches.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from blt.batch import Batch, on_host
from blt.distributed import ranks
from blt.distributed.hash_tables import Route, RowExchange, WantedRows, checksum, exchanges, with_plain_tables
from blt.distributed.launch import Mesh
from blt.models.base import Model
from blt.nn.hash_embedding import NgramConfig

Loaded = tuple[Batch, Sequence[WantedRows]]


class TablePrefetcher:
    def __init__(self, model: Model, mesh: Mesh | None, device: torch.device, checks: bool) -> None:
        """`checks` is for runs in which a user's code may change a batch after it has been routed."""
        self.group, self.device, self.checks = mesh.routing_group if mesh else None, device, checks
        self.embedded = model.config.embedded
        self.exchanges = list(exchanges(model).values())
        if not mesh and device.type == "cuda":
            # A GPU would have to tell the host how many rows a sparse gradient has.
            self.exchanges = [RowExchange(each) for each in with_plain_tables(model) if each.is_sparse]
        self._routes: list[Route] = []  # Of the latest batch.

    @property
    def find_rows(self) -> Callable[..., Loaded]:
        """For the loader's workers."""
        return partial(
            _with_rows, self.embedded, [each.embedding.config for each in self.exchanges], ranks.world_size()
        )

    def batches(self, loaded: Iterator[Loaded], passes: int) -> Iterator[Batch]:
        """`loaded` starts a step of so many passes."""
        if not self.exchanges:
            yield from (batch for batch, _ in loaded)
            return
        routed = self._routed(loaded, passes)
        start = partial(torch.cuda.set_device, self.device) if self.device.type == "cuda" else None
        # Always exactly one pass ahead: wherever the ranks stop, their threads have made the same collectives.
        with ThreadPoolExecutor(1, "lookahead", start) as thread:
            coming = thread.submit(next, routed, None)
            while current := coming.result():
                (batch, self._routes), coming = current, thread.submit(next, routed, None)
                yield batch

    def _routed(self, loaded: Iterator[Loaded], passes: int) -> Iterator[tuple[Batch, list[Route]]]:
        routes: list[Route] = []
        for turn, (batch, wanted) in zip(cycle(range(passes)), loaded):
            previous, routes = routes, []
            for index, (exchange, rows) in enumerate(zip(self.exchanges, wanted, strict=True)):
                route = Route.of(rows, exchange.embedding.config, ranks.world_size(), self.group)
                if exchange.embedding.is_sparse:
                    route = route.after(previous[index] if turn else None)
                routes.append(route.pin_memory() if self.device.type == "cuda" else route)
            yield batch, routes

    @contextmanager
    def following_routes(self) -> Iterator[None]:
        """Around the forward pass of the latest batch."""
        with ExitStack() as scope:
            for exchange, route in zip(self.exchanges, self._routes, strict=True):
                embedding = exchange.embedding
                scope.callback(setattr, embedding, "remote_rows", embedding.remote_rows)
                embedding.remote_rows = partial(self._look_up, exchange, route)
            yield

    def _look_up(self, exchange: RowExchange, route: Route, recent: Tensor) -> tuple[Tensor, Tensor]:
        if self.checks:
            # If one rank needs other rows, all must route again.
            has_changed = checksum(on_host(recent)) != route.checksum
            if ranks.summed(torch.tensor(int(has_changed))):
                return exchange(recent)
        return exchange.along(route, recent)


def _with_rows(
    embedded: Callable[[Batch], Batch], configs: Sequence[NgramConfig], world: int, batch: Batch
) -> Loaded:
    read = embedded(batch)
    return batch, [WantedRows.of(read.recent_ids_on_host(each.longest), each, world) for each in configs]
