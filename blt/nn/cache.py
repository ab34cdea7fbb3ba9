"""What a stack remembers between steps of generation."""

from collections.abc import Sequence

from blt.batch import Segments
from blt.nn.layers import is_stock
from blt.nn.mixers.base import InputHistory, Mixer, MixerState, Span, Step
from blt.nn.transformer import Transformer
from blt.plugins import is_ours


class StackCache:
    """The state of each mixer, for `rows` sequences of up to `capacity` positions."""

    def __init__(self, stack: Transformer, rows: int, capacity: int, slack: int = 0) -> None:
        self.states = {mixer: _new_state(mixer, rows, capacity, slack) for mixer in stack.mixers}
        self.lengths = [0] * rows

    def fill(self, row: int, segments: Segments) -> Span:
        """The span for an ordinary parallel pass, which replaces what the row held."""
        self.lengths[row] = len(segments.positions)
        return lambda mixer, x: self.states[mixer].fill(row, x, segments)

    def extend(self, rows: Sequence[int], count: int, positions: list[list[int]] | None = None) -> Span:
        step = Step(rows, [self.lengths[row] for row in rows], count, positions)
        for row in rows:
            self.lengths[row] += count
        return lambda mixer, x: self.states[mixer].extend(x, step)

    def rewind(self, row: int, count: int) -> None:
        self.lengths[row] -= count


def _new_state(mixer: Mixer, rows: int, capacity: int, slack: int) -> MixerState:
    """A built-in mixer's state is not trusted once a user has changed the mixer."""
    brings_its_own = not is_ours(type(mixer)) and "new_state" in vars(type(mixer))
    if brings_its_own or all(map(is_stock, mixer.modules())):
        return mixer.new_state(rows, capacity, slack)
    return InputHistory(mixer, rows, capacity)
