"""Configs: what a command was asked to do (here), their schema, and the classes that they name."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """A config's values, and where each was written."""

    values: dict[str, Any]
    overrides: tuple[str, ...] = ()
    # Dotted keys that YAML files set beyond the command's defaults: any files, and the user's own.
    in_files: frozenset[str] = field(default_factory=frozenset)
    in_own_files: frozenset[str] = field(default_factory=frozenset)
    implied: frozenset[str] = field(default_factory=frozenset)  # Keys whose value is that of a typed one.

    @property
    def typed(self) -> set[str]:
        """The keys on the command line."""
        return {each.lstrip("+~").partition("=")[0].replace("/", ".") for each in self.overrides}

    def sets(self, key: str) -> bool:
        return key in self.typed or key in self.in_files

    def warn_of_unused(self, unused: Mapping[str, str]) -> None:
        """`unused` gives a reason by key or group. A shipped preset may serve several uses, and goes unremarked."""
        for prefix, reason in unused.items():
            if keys := sorted(
                key for key in self.typed | self.in_own_files if f"{key}.".startswith(f"{prefix}.")
            ):
                log.warning(
                    f"Warning: {', '.join(keys)} {'have' if keys[1:] else 'has'} no effect: {reason}."
                )
