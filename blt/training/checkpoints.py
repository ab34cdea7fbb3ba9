"""Checkpoints for resuming. Each rank writes its own shards, and any number of ranks can read them."""

import io
import logging
import shutil
import threading
import uuid
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from blt.distributed import ranks
from blt.distributed.sharding import is_first_copy, local
from blt.errors import BLTError, first_line
from blt.formats.checkpoint import (
    FORMAT_VERSION,
    DamagedCheckpoint,
    checkpoint_name,
    checkpoints_in,
    checksums_of,
    damaged_files,
    read_progress,
)
from blt.io.files import flush_to_disk, require_locks, write_error, write_record
from blt.training.optimizer import Optimizer

log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class Progress:
    step: int = 0
    totals: dict[str, float] = field(default_factory=dict)
    stopped_early: bool = False  # By a callback, so that only the final model is left to write.
    callbacks: dict[str, Any] = field(default_factory=dict)  # Their states, by state_key.


class Checkpoints:
    def __init__(self, folder: Path, model: nn.Module, optimizer: Optimizer, keep: int) -> None:
        self.folder, self.model, self.optimizer, self.keep = folder, model, optimizer, keep
        mesh = optimizer.mesh
        self.writer = BackgroundWriter(mesh.topology.per_node if mesh else 1)
        self.group = mesh.background_group if mesh else None

    def expect_background_saves(self) -> None:
        if self.writer.has_room(state := self._own_state()):
            self.writer.reserve(state)

    def save(self, progress: Progress, in_background: bool = False) -> None:
        self.writer.wait()
        write = partial(self._write, progress, ranks.on_first(lambda: _serialised(progress.callbacks)))
        state = self._own_state()
        if in_background and self.writer.has_room(state):
            self.writer.start(write, state)
        else:
            write(state)

    def _write(self, progress: Progress, callback_states: bytes | None, state: State) -> None:
        """The folder takes its name only once every rank's part is on disk."""
        draft, target = self.folder / ".partial", self.folder / checkpoint_name(progress.step)
        ranks.on_first(require_locks, self.group)
        ranks.on_first(lambda: shutil.rmtree(draft, ignore_errors=True), self.group)
        try:
            # Copying ahead would make this thread wait for the GPU, even where the state is on the host.
            files = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            dcp.save(dict(state), checkpoint_id=draft, storage_writer=files, process_group=self.group)
        except dcp.CheckpointException as error:
            ranks.on_first(lambda: shutil.rmtree(draft, ignore_errors=True), self.group)
            raise write_error(target, _cause(error)) from None
        shards = ranks.gathered(checksums_of(draft.glob(f"__{ranks.rank()}_*.distcp")), self.group)

        def publish() -> None:
            values: dict[str, Any] = vars(progress) | {"format_version": FORMAT_VERSION}
            del values["callbacks"]
            if callback_states:
                (draft / "callbacks.pt").write_bytes(callback_states)
                flush_to_disk(draft / "callbacks.pt")
            others = checksums_of(file for file in draft.iterdir() if file.suffix != ".distcp")
            write_record(draft / "progress.json", values | {"checksums": dict(ChainMap(others, *shards))})
            draft.rename(target)
            for old in checkpoints_in(self.folder.parent)[: -self.keep]:
                # On some file systems a reader's open file blocks this. The next save tries again.
                with suppress(OSError):
                    old.rename(old.with_name(f".deleted-{uuid.uuid4().hex}"))
            for old in self.folder.glob(".deleted-*"):
                shutil.rmtree(old, ignore_errors=True)

        ranks.on_first(publish, self.group)

    def restore_newest(self) -> Progress | None:
        """Load weights and optimizer state in place, from the newest checkpoint that is whole, if there is any."""
        saved, damaged = ranks.on_first(lambda: checkpoints_in(self.folder.parent)), {}
        for checkpoint in reversed(saved):
            try:
                progress = self._restore(checkpoint)
            except DamagedCheckpoint as error:
                damaged[checkpoint] = error
                continue
            for each, cause in damaged.items():
                aside = each.with_suffix(f".damaged-{uuid.uuid4().hex[:4]}")
                ranks.on_first(partial(each.rename, aside))
                log.warning(
                    f"Warning: {cause} It is now {aside.name}, and the run goes back to {checkpoint.name}."
                )
            return progress
        if damaged:
            raise BLTError(
                f"{damaged[saved[-1]]}\nNo checkpoint is whole. Delete {self.folder} to start again."
            )
        return None

    def _restore(self, checkpoint: Path) -> Progress:
        values = ranks.on_first(lambda: read_progress(checkpoint))
        mine = dict(sorted(values.get("checksums", {}).items())[ranks.rank() :: ranks.world_size()])
        if names := [name for each in ranks.gathered(damaged_files(checkpoint, mine)) for name in each]:
            raise DamagedCheckpoint(f"{checkpoint} is damaged: {names[0]} does not match its checksum.")
        try:
            dcp.load(self._state(), checkpoint_id=checkpoint)
        except dcp.CheckpointException as error:
            # With matching checksums the fault is not in the files, and an earlier checkpoint would not help.
            kind = BLTError if "checksums" in values else DamagedCheckpoint
            raise kind(f"Cannot load the checkpoint {checkpoint}: {first_line(_cause(error))}.") from None
        states = checkpoint / "callbacks.pt"
        callbacks = torch.load(states, "cpu", weights_only=True) if states.exists() else {}
        return Progress(values["step"], values["totals"], values.get("stopped_early", False), callbacks)

    def _own_state(self) -> State:
        """What all ranks hold alike need be copied and written by one only."""
        return {name: value for name, value in self._state().items() if is_first_copy(value)}

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.model.state_dict(prefix="model.")
        return state | {f"optimizer.{name}": value for name, value in self.optimizer.named_state()}


def _cause(error: Any) -> BaseException:
    cause: BaseException = next(iter(error.failures.values()))[0]
    return cause


def _serialised(states: dict[str, Any]) -> bytes | None:
    """At once, since the callbacks go on changing them."""
    if not states:
        return None
    torch.save(states, stream := io.BytesIO())
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(stream.getvalue())):
        raise BLTError(
            f"A callback's state holds a {unsafe[0]}, which a resume would not load. "
            "Keep it to numbers, strings, tensors, lists and dicts."
        )
    return stream.getvalue()
