"""All that touches Lightning's private parts or replaces its methods. That is why pyproject.toml bounds its version."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from blt.distributed import fsdp
from blt.distributed.hash_tables import exchanges
from blt.inference.language_model import LanguageModel
from blt.inference.sharded import in_lockstep

_HOOKS = [name for name in vars(Callback) if name.startswith("on_") and name != "on_exception"]


class UntimedDDP(DDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        wrapped = super()._setup_model(model)
        # For a log that nothing reads, DDP would time every hundredth pass, and wait for the GPU to do so.
        wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        return wrapped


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
