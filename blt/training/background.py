"""Writes a copy of the training state while training goes on."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil
import torch
from torch import Tensor

from blt.distributed import ranks
from blt.distributed.sharding import local

State = Mapping[str, Tensor]


class BackgroundWriter:
    """One write at a time. The copy's memory is kept, since touching new pages takes longer than copying."""

    def __init__(self, ranks_per_node: int) -> None:
        self.ranks_per_node = ranks_per_node
        self._copy: dict[str, Tensor] = {}
        self._is_pinned = False
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def has_room(self, state: State) -> bool:
        """Whether every node can spare the memory for a copy. All ranks must ask together."""
        size = sum(local(value).nbytes for value in state.values()) * self.ranks_per_node
        return all(ranks.gathered(bool(self._copy) or size < psutil.virtual_memory().available / 2))

    def reserve(self, state: State) -> None:
        """Touches the copy's pages in the background, so that the first save need not wait for them."""
        self.wait()
        self._allocate(state)
        self._in_background(lambda: [local(each).zero_() for each in self._copy.values()])

    @torch.no_grad()
    def start(self, write: Callable[[State], None], state: State) -> None:
        self.wait()
        self._allocate(state)
        for name, value in state.items():
            local(self._copy[name]).copy_(local(value), non_blocking=True)
        if any(value.is_cuda for value in state.values()):
            torch.cuda.synchronize()
        self._in_background(lambda: write({name: self._copy[name] for name in state}))

    def _allocate(self, state: State) -> None:
        for name in state.keys() - self._copy.keys():
            self._copy[name] = torch.empty_like(state[name], device="cpu", pin_memory=state[name].is_cuda)
            self._is_pinned |= state[name].is_cuda

    def _in_background(self, task: Callable[[], object]) -> None:
        gpu = torch.cuda.current_device() if self._is_pinned else None

        def work() -> None:
            try:
                if gpu is not None:
                    torch.cuda.set_device(gpu)  # A new thread starts on the first, which is another rank's.
                task()
            except BaseException as error:
                self._failure = error

        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises what stopped the last write, if anything has."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def wait_quietly(self) -> None:
        """For when another error is on its way."""
        with suppress(Exception):
            self.wait()
