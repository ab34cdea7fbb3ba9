"""How code tells torch.compile what it cannot trace. Outside of compiling, none of this changes or loads anything."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

P = ParamSpec("P")
T = TypeVar("T")


def _while_compiling(stand_in: Callable[..., Any], function: Callable[P, T]) -> Callable[P, T]:
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        return (stand_in if torch.compiler.is_compiling() else function)(*arguments, **options)

    # The compiler keeps its graphs by code object, and only a few for each.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)


def operator(like: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Registers a function as `torch.ops.blt.NAME`, so that a graph calls it and does not break at its loops.

    `like` gives empty results of the right shapes and strides. The operator has no gradient of its own.
    """

    def register(function: Callable[P, T]) -> Callable[P, T]:
        registered = torch.library.custom_op(
            f"blt::{function.__name__.strip('_')}", function, mutates_args=()
        )
        registered.register_fake(like)
        return _while_compiling(registered, function)

    return register


def between_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """For what needs the host, such as sizes that follow from values. A graph ends before it."""
    # Unlike torch.compiler.disable, this imports the compiler only when called.
    uncompiled = _disable_dynamo(lambda *arguments, **options: varying(function(*arguments, **options)))
    return _while_compiling(uncompiled, function)


def while_tracing(function: Callable[P, T]) -> Callable[P, T]:
    """The compiler really calls it, once, and leaves it out of the graph. Its arguments must be constants."""
    # As torch.compiler.assume_constant_result does, which would import the compiler.
    vars(function)["_dynamo_marked_constant"] = True
    return function


def varying(value: T) -> T:
    """Marks the first size of each tensor within `value` as one that will change, so that one graph serves all."""
    if isinstance(value, Tensor):
        torch._dynamo.maybe_mark_dynamic(value, 0)
    elif is_dataclass(value) or isinstance(value, dict):
        for each in (value if isinstance(value, dict) else vars(value)).values():
            varying(each)
    return value
