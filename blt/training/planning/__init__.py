"""What a run will take, worked out without allocating it."""

from blt.training.planning.summary import plan

__all__ = ["plan"]
