"""Another project's JSON settings, read so that whatever we cannot honour is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from blt.errors import require


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    origin: str

    def __getitem__(self, key: str) -> Any:
        require(self.values.get(key) is not None, f"{self.origin}{key} is missing.")
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def section(self, key: str) -> "Settings":
        return Settings(self[key], f"{self.origin}{key}.")

    def expect(self, **supported: Any) -> None:
        """Each key must be absent or have this value; or one of them, if given a tuple."""
        for key, allowed in supported.items():
            options = allowed if isinstance(allowed, tuple) else (allowed,)
            require(
                self.get(key, options[0]) in options,
                f"{self.origin}{key}={self.get(key)!r} is not supported. It must be {' or '.join(map(repr, options))}.",
            )


def latent_window(trained_patches: int | None, context: int) -> int | None:
    """A released model's context can hold more patches than it was trained on. It attends no further than those."""
    return trained_patches if trained_patches and trained_patches < context else None
