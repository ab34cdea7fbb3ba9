"""Ids, segments, patches and batches.

A batch is flat: its segments lie end to end along one axis of `n` positions, with no padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from blt.compiling import between_graphs
from blt.documents import ByteData, Document, Label
from blt.errors import BLTError, require

BOS = 1
EOS = 2
BYTE_OFFSET = 4
VOCAB_SIZE = 256 + BYTE_OFFSET


def to_bytes(text: str | bytes) -> bytes:
    if isinstance(text, str):
        # Python reads invalid bytes in arguments and file names as surrogates; this gives them back.
        try:
            return text.encode(errors="surrogateescape")
        except UnicodeEncodeError as error:
            raise BLTError(f"The text holds half of a surrogate pair, at character {error.start}.") from None
    if not isinstance(text, bytes | bytearray):
        raise BLTError(f"A text must be str or bytes, not {type(text).__name__}.")
    return bytes(text)


def byte_ids(data: ByteData) -> np.ndarray:
    return np.frombuffer(data, dtype=np.uint8).astype(np.int64) + BYTE_OFFSET


@dataclass(frozen=True)
class Segment:
    """Part of one document. Inputs are `ids[:-1]` and targets `ids[1:]`."""

    ids: np.ndarray
    unscored: int = 0  # Leading positions that are context only.
    gaps: Sequence[tuple[int, int]] = ()  # The document's, counted from here.
    labels: Sequence[Label] = ()

    @classmethod
    def of(
        cls,
        document: ByteData,
        start: int = 0,
        stop: int | None = None,
        scored_from: int = 0,
        gaps: Sequence[tuple[int, int]] = (),
    ) -> Self:
        """Positions `start` to `stop` of BOS + document + EOS; all of them by default."""
        stop = len(document) + 1 if stop is None else stop
        ids = np.empty(stop - start + 1, dtype=np.int64)
        ids[0], ids[-1] = BOS, EOS
        body = byte_ids(document[max(start - 1, 0) : stop])
        first = int(start == 0)
        ids[first : first + len(body)] = body
        own_gaps = [(a - start, min(b, stop) - start) for a, b in gaps if a < stop and start < b]
        return cls(ids, min(max(scored_from - start, 0), stop - start), own_gaps)

    @classmethod
    def labelled(cls, document: Document) -> Self:
        return replace(cls.of(document.data), labels=document.labels)

    def __len__(self) -> int:
        return len(self.ids) - 1


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """From the host, without waiting for a GPU to finish its work."""
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def on_host(tensor: Tensor) -> Tensor:
    """Its values, without waiting for the device if they are a batch's ids that nothing has changed since."""
    version, make = vars(tensor).get("on_host", (None, None))
    return make() if make and version == tensor._version else tensor.cpu()


def _known_on_host(tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
    # Tensors made in inference mode do not count their changes.
    if not (torch.compiler.is_compiling() or tensor.is_inference()):
        vars(tensor)["on_host"] = tensor._version, make
    return tensor


class _HoldsTensors:
    def _map(self: Any, change: Callable[[Tensor], Tensor]) -> Any:
        changed: dict[str, Any] = {}
        for field in fields(self):
            value: Any = getattr(self, field.name)
            if isinstance(value, Tensor):
                changed[field.name] = change(value)
            elif isinstance(value, _HoldsTensors):
                changed[field.name] = value._map(change)
            elif isinstance(value, dict):
                changed[field.name] = {name: change(each) for name, each in value.items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        # A copy to a GPU is safe without waiting, and Lightning asks for that of bare tensors only.
        non_blocking = non_blocking or torch.device(device).type == "cuda"
        moved: Self = self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return moved

    def pin_memory(self) -> Self:
        pinned: Self = self._map(Tensor.pin_memory)
        return pinned


@dataclass(frozen=True)
class Segments(_HoldsTensors):
    """How a flat axis divides into runs that cannot see each other."""

    lengths: tuple[int, ...]  # On the host, so that planning attention never waits for the device.
    offsets: Tensor  # [segments + 1], int32
    positions: Tensor  # [n], counted from each segment's start

    def __post_init__(self) -> None:
        # Compiled code is tied to each number that it reads, but not to the sizes of tensors.
        vars(self).update(_ruler=torch.empty(max(self.lengths, default=0), 0, device="cpu"), _derived={})

    @property
    def count(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def longest(self) -> int:
        return self._ruler.shape[0]  # type: ignore[attr-defined, no-any-return]

    @classmethod
    @between_graphs
    def of(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> Self:
        offsets = np.array([0, *accumulate(lengths)], dtype=np.int32)
        positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        return cls(
            tuple(lengths), *(to_device(torch.from_numpy(each), device) for each in (offsets, positions))
        )

    @property
    def starts(self) -> Tensor:
        """[n]: true at each segment's first position."""
        return self.positions == 0

    @between_graphs
    def split_before(self, cuts: Tensor) -> "Segments":
        """Finer segments: a new one also begins wherever `cuts` is true."""
        starts = [*(self.starts | cuts).nonzero()[:, 0].tolist(), len(cuts)]
        return Segments.of(np.diff(starts).tolist(), cuts.device)

    def recent(self, values: Tensor, count: int) -> Tensor:
        """[n, …] to [n, …, count]: each position's last `count` values, oldest first, 0 before its segment."""
        windows = torch.cat([values.new_zeros(count - 1, *values.shape[1:]), values]).unfold(0, count, 1)
        age = torch.arange(count - 1, -1, -1, device=values.device)
        return windows * (age <= self.positions.view(-1, *[1] * values.ndim))

    def on_whole(self, compute: "Callable[[Tensor, Segments], Tensor]", values: Tensor) -> Tensor:
        """For what needs each segment from its start, which a shared prefix leaves out."""
        return compute(values, self)

    def derive(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        """What one layer works out from the positions, the others use again. A compiler sees to that itself."""
        if torch.compiler.is_compiling():
            return make()
        known: dict[object, Tensor] = vars(self)["_derived"]
        if key not in known:
            known[key] = make()
        return known[key]


def bucket_size(count: int) -> int:
    """Round up by at most a 32nd, so that allocators and compilers meet few sizes."""
    step = max(8, 1 << max(count.bit_length() - 6, 0))
    return -(-count // step) * step


@dataclass(frozen=True)
class PatchLayout(_HoldsTensors):
    """Which patch each position feeds, and which it reads.

    Only finished patches have a slot. The slots are padded to a bucket size, and the bytes of
    unfinished patches feed the last one, which no position reads.
    """

    ends: Tensor  # [n], bool: a patch ends with this position
    own: Tensor  # [n]: the slot that the encoder pools this position into
    read: Tensor  # [n]: the slot that the decoder reads, the latest finished at or before here
    segments: Segments  # over the slots; the padding is a segment of its own
    count: int  # finished patches

    @classmethod
    @between_graphs
    def of(cls, ends: Tensor, segments: Segments) -> Self:
        """`ends` must be true at each segment's first position."""
        finished = ends.cumsum(0)
        by_segment_end = finished[segments.offsets[1:].long() - 1]
        totals = [0, *by_segment_end.tolist()]
        count, slots = totals[-1], bucket_size(totals[-1] + 1)
        own = finished - ends.long()
        unfinished = own == by_segment_end[segments.starts.cumsum(0) - 1]
        slot_segments = Segments.of(np.diff([*totals, slots]).tolist(), ends.device)
        return cls(ends, own.masked_fill(unfinished, slots - 1), finished - 1, slot_segments, count)

    @classmethod
    def closed(cls, ends: Tensor, segments: Segments) -> Self:
        """Each segment's last patch gets a slot even if unfinished. No position reads such a patch."""
        forced = segments.starts.roll(-1) & ~ends
        layout = cls.of(ends | forced, segments)
        return replace(layout, ends=ends, read=layout.read - forced.long())

    @property
    def slots(self) -> int:
        return self.segments.positions.shape[0]


@dataclass(frozen=True)
class Labels(_HoldsTensors):
    """A batch's labelled spans, in order. Each is of the targets from its start to its stop."""

    names: tuple[str, ...]
    starts: Tensor  # [labels]
    stops: Tensor  # [labels]
    own: Tensor  # [n]: the span that holds each position's target; the number of spans if none does

    @classmethod
    def of(cls, labels: Sequence[Label], positions: int) -> Self:
        own = np.full(positions, len(labels))
        for index, (start, stop, _) in enumerate(labels):
            own[start:stop] = index
        starts, stops = (
            torch.tensor([each[:2] for each in labels], dtype=torch.int64).view(-1, 2).T.contiguous()
        )
        return cls(tuple(each.name for each in labels), starts, stops, torch.from_numpy(own))


@dataclass(frozen=True)
class Batch(_HoldsTensors):
    inputs: Tensor  # [n] ids
    targets: Tensor  # [n] ids
    scored: Tensor  # [n], bool: the loss mask
    segments: Segments
    entropies: Tensor | None = None  # [n], where they were stored
    patches: PatchLayout | None = None
    tokens: "Batch | None" = None  # The same segments as a token model reads them.
    token_ends: Tensor | None = None  # [tokens]: the position whose target is each token's last byte
    is_filler: bool = False
    closes_patches: bool = False  # Whether unfinished patches get a state too, for those who ask for states.
    rows: Segments | None = None  # In training: the rows that it was packed from.
    stored: dict[str, Tensor] | None = None  # What the model's `frozen_outputs` has given for it before.
    scored_only: bool = False  # Whether only the scored targets need their logits.
    labels: Labels | None = None

    @classmethod
    def pack(cls, segments: Sequence[Segment]) -> Self:
        layout = Segments.of([len(segment) for segment in segments])
        unscored = np.repeat([segment.unscored for segment in segments], layout.lengths)
        inputs = np.concatenate([segment.ids[:-1] for segment in segments])
        targets = np.concatenate([segment.ids[1:] for segment in segments])
        scored = layout.positions.numpy() >= unscored
        for segment, offset in zip(segments, layout.offsets.tolist(), strict=False):
            for start, stop in segment.gaps:
                scored[offset + max(start + 1, 0) : offset + stop] = False
                if start >= 0:
                    targets[offset + start] = EOS
        labels = [
            Label(offset + start, offset + stop, name)
            for segment, offset in zip(segments, layout.offsets.tolist(), strict=False)
            for start, stop, name in segment.labels
        ]
        batch = cls(torch.from_numpy(inputs), torch.from_numpy(targets), torch.from_numpy(scored), layout)
        return replace(batch, labels=Labels.of(labels, len(batch))) if labels else batch

    @classmethod
    def of_texts(cls, texts: Sequence[str | bytes]) -> Self:
        """One segment for each text, whole: BOS and its bytes as inputs, and its bytes and EOS as targets."""
        require(isinstance(texts, list | tuple) and texts, "of_texts takes a list of one text or more.")
        return cls.pack([Segment.of(to_bytes(text)) for text in texts])

    @classmethod
    def of_inputs(cls, inputs: Sequence[Sequence[int]]) -> Self:
        """One segment for each list of ids, where nothing is to be scored."""
        return cls.pack([Segment(np.array([*ids, EOS]), unscored=len(ids)) for ids in inputs])

    @classmethod
    def filler(cls) -> Self:
        """Counts for nothing, but lets a rank with no rows take part in collectives."""
        return replace(cls.of_inputs([[BOS]]), is_filler=True)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        moved = super().to(device, non_blocking)
        for before, after in ((self, moved), (self.tokens, moved.tokens)):
            if before and after and before.inputs.is_cpu and after.inputs is not before.inputs:
                _known_on_host(after.inputs, before.inputs.clone)
        return moved

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> Self:
        """`change` must work on any device, so that the host can know the result without waiting."""
        return replace(self, inputs=_known_on_host(change(self.inputs), lambda: change(on_host(self.inputs))))

    def by_byte(self, values: Tensor) -> Tensor:
        """From a value for each of `tokens`. A token of no bytes shares its place with the next."""
        assert self.token_ends is not None
        return values.new_zeros(len(self)).index_add(0, self.token_ends, values)

    def recent_ids(self, count: int) -> Tensor:
        """[n, count]: each position's last inputs, oldest first."""
        recent = self.segments.recent(self.inputs, count)
        return _known_on_host(recent, partial(self.recent_ids_on_host, count))

    def recent_ids_on_host(self, count: int) -> Tensor:
        """A filler has none, or sparse updates would count its rows as touched."""
        recent = Segments.of(self.segments.lengths).recent(on_host(self.inputs), count)
        return recent[:0] if self.is_filler else recent

    def with_entropies(self, entropies: Tensor) -> Self:
        return replace(self, entropies=entropies)

    def with_patches(self, ends: Tensor) -> Self:
        """`ends` is [n] booleans: whether a patch ends with each position. A segment's first always does."""
        lay_out = PatchLayout.closed if self.closes_patches else PatchLayout.of
        return replace(self, patches=lay_out(ends | self.segments.starts, self.segments))

    @property
    def layout(self) -> PatchLayout:
        assert self.patches is not None, "this model needs a patched batch"
        return self.patches

    @property
    def scored_bytes(self) -> Tensor:
        """[n]: the positions that count towards bits per byte. EOS is not a byte."""
        return self.scored & (self.targets >= BYTE_OFFSET)

    def __len__(self) -> int:
        return len(self.inputs)
