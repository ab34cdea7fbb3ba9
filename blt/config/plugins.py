"""Imports by name: a user's own classes, which configs name by `_target_`, and the large libraries."""

import gc
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Self, TypeVar

from pydantic import PlainValidator

from blt.errors import BLTError, require

T = TypeVar("T")
TARGET = "_target_"
LABEL_HEAD, HEAD_LOSS = "blt.LabelHead", "blt.objective.HeadLoss"
# The classes that a stored config may name without `trust_code`.
TRUSTED_TARGETS = {
    LABEL_HEAD,
    HEAD_LOSS,
    "blt.objective.Tempered",
    "noise",
    "fill_in_the_middle",
    "reverse_complement",
}
_users_modules: set[str] = set()


@dataclass(frozen=True)
class Plugin:
    """A class, and the arguments for its constructor."""

    target: str
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, values: Any) -> Self:
        if isinstance(values, cls):
            return values
        require(
            isinstance(values, Mapping) and isinstance(values.get(TARGET), str),
            f"{TARGET} is missing: it names a class, as in my_file.MyClass",
        )
        return cls(values[TARGET], {key: value for key, value in values.items() if key != TARGET})

    def build(self, base: type[T], *arguments: Any) -> T:
        cls = self.checked_class(base, *arguments)
        return cls(*arguments, **{key: _built(value) for key, value in self.options.items()})

    def checked_class(self, base: type[T], *arguments: Any) -> type[T]:
        cls = import_class(self.target, base)
        require(
            not inspect.isabstract(cls),
            f"{self.target} must define {', '.join(sorted(getattr(cls, '__abstractmethods__', ())))}.",
        )
        try:
            inspect.signature(cls).bind(*arguments, **self.options)
        except TypeError as error:
            raise BLTError(f"{self.target} does not take these options: {error}") from None
        return cls


PluginField = Annotated[Plugin, PlainValidator(Plugin.of)]


def _built(value: Any) -> Any:
    return Plugin.of(value).build(object) if isinstance(value, Mapping) and TARGET in value else value


def import_class(target: str, base: type[T]) -> type[T]:
    """From an installed package or the working folder. An error inside the module keeps its traceback."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    parts = target.replace(":", ".").split(".")
    require(all(parts) and len(parts) > 1, f"{TARGET} must look like my_file.MyClass, not {target!r}.")
    for size in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:size])
        try:
            module = importlib.import_module(name)
            break
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    else:
        raise BLTError(f"Cannot import {target}: there is no {parts[0]}.py here, and no such package.")
    try:
        cls = reduce(getattr, parts[size:], module)
    except AttributeError as error:
        raise BLTError(f"Cannot import {target}: {error}") from None
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise BLTError(f"{target} must subclass {base.__module__.partition('.')[0]}.{base.__name__}.")
    note_users_code(cls)
    return cls


def note_users_code(cls: type) -> None:
    if (name := target_of(cls)) and not name.startswith(("lightning.", "torch.", "__main__.")):
        _users_modules.add(cls.__module__)


def arose_in_users_code(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in _users_modules for frame, _ in frames)


def targets_in(values: Any) -> Iterator[str]:
    """Every class that plain config data names, found without importing any."""
    if isinstance(values, Mapping):
        if TARGET in values:
            yield str(values[TARGET])
        values = list(values.values())
    if isinstance(values, list | tuple):
        for value in values:
            yield from targets_in(value)


def target_of(cls: type) -> str | None:
    """The name by which a folder must ask for the class, and so for the user's trust. None within this package."""
    return None if cls.__module__.startswith("blt.") else f"{cls.__module__}.{cls.__qualname__}"


def defining_class(cls: type, *names: str) -> type:
    """The nearest of a class and its bases that defines any of `names`."""
    return next(each for each in cls.__mro__ if vars(each).keys() & {*names})


def reset_outdated(cls: type, base: type, names: Sequence[str], by: Sequence[str]) -> None:
    """What was written for a method does not hold for its replacement, as `__hash__` does not for a new `__eq__`.

    So each of `names` goes back to what `base` has, unless it is defined again along with the methods `by`.
    """
    order = cls.__mro__
    for name in names:
        if order.index(defining_class(cls, name)) > order.index(defining_class(cls, *by)):
            setattr(cls, name, vars(base)[name])


def import_quickly(name: str) -> ModuleType:
    """Without the garbage collector walking, again and again, over objects that will live to the end."""
    if name not in sys.modules:
        gc.disable()
        try:
            import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[name]
