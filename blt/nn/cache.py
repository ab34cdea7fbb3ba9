"""What a stack remembers between steps of generation."""

from collections.abc import Sequence
from typing import Any

from blt.batch import Segments
from blt.nn.mixers.base import InputHistory, Span, answers_for_itself
from blt.nn.stepping import Placement, Places, Room
from blt.nn.transformer import Transformer


class StackCache:
    def __init__(self, stack: Transformer, room: Room) -> None:
        self.states = {
            mixer: mixer.state_for(room)
            if answers_for_itself(mixer, "state_for")
            else InputHistory(mixer, room)
            for mixer in stack.mixers
        }
        self._twins = {mixer: room.arrays.twin(state) for mixer, state in self.states.items()}

    def filling(self, rows: Sequence[Sequence[int]], segments: Segments, lengths: Sequence[int] = ()) -> Span:
        """For a parallel pass, which replaces what the rows held. They have `lengths`, if not the segments'."""
        placement = Placement(rows, lengths or segments.lengths)
        return lambda mixer, x: self.states[mixer].fill(x, segments, placement)

    def at(self, places: Places) -> Span:
        shared: dict[str, Any] = {}
        return lambda mixer, x: self._twins[mixer].step(x, places, shared)
