"""Under DDP a user's callback may use the model on one rank alone, though its tables lie on all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from lightning.pytorch import Callback

from blt.distributed import fsdp
from blt.distributed.tables import exchanges
from blt.inference.language_model import LanguageModel
from blt.inference.sharded import in_lockstep

_HOOKS = [name for name in vars(Callback) if name.startswith("on_") and name != "on_exception"]


@contextmanager
def tables_served(callbacks: Sequence[Callback], lm: LanguageModel) -> Iterator[None]:
    """No rank leaves a hook of these callbacks while another may still ask it for rows."""
    with ExitStack() as scope:
        for callback in callbacks if exchanges(lm.model) and not fsdp.is_sharded(lm.model) else ():
            for name in _HOOKS:
                # Lightning's own callbacks never run the model.
                if not getattr(type(callback), name).__module__.startswith("lightning."):
                    setattr(callback, name, _in_lockstep(getattr(callback, name), lm))
                    scope.callback(delattr, callback, name)
        yield


def _in_lockstep(hook: Callable[..., None], lm: LanguageModel) -> Callable[..., None]:
    @wraps(hook)
    def wrapped(*arguments: Any, **options: Any) -> None:
        with in_lockstep(lm):
            hook(*arguments, **options)

    return wrapped
