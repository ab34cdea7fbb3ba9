"""What the trainer, the scorer and the generator need from any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from blt.batch import Batch
from blt.config.plugins import reset_outdated
from blt.errors import BLTError, require
from blt.models.cache import Cache
from blt.models.config import ModelConfig
from blt.models.head import TaskHead
from blt.models.output import Output, Term
from blt.nn.cache import CacheSize
from blt.nn.kernels.fused import cross_entropy
from blt.nn.layers import has_hooks, unknown_in_steps
from blt.nn.mixers.base import Mixer
from blt.nn.shared_prefix import share_prefixes


class Model(nn.Module, ABC):
    """Subclasses implement `forward`. All else has a default that works."""

    __call__: Callable[..., Any]
    config: ModelConfig
    # Whether `forward` mixes positions only through mixers, `recent` and the patch layout.
    can_share_prefixes: ClassVar[bool] = False
    layers_in_steps: ClassVar[tuple[str, ...]] = ()  # Those that its cache calls.
    scheduled_patch_size: float | None = (
        None  # In training, what it is to aim at in place of its first target.
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_outdated(cls, Model, ("new_cache",), by=("forward",))
        reset_outdated(cls, Model, ("can_share_prefixes",), by=("forward", "run"))

    def __init__(self, config: ModelConfig | None = None) -> None:
        super().__init__()
        if config is not None:
            self.config = config

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor | Output:
        """Next-id logits, one row per position. Row i may depend only on its own segment, up to i."""

    def run(self, batch: Batch, with_states: bool = False) -> Output:
        """The forward pass, with all that follows from it."""
        states: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for name, layer in self.state_layers().items() if with_states else ():
                hooks.enter_context(layer.register_forward_hook(_noting(states, name)))
            result = self._call_forward(batch)
        output = result if isinstance(result, Output) else Output(result)
        if not isinstance(output.logits, Tensor) or output.logits.shape != (len(batch), self.config.ids):
            raise BLTError(
                f"{type(self).__name__}.forward must return logits of shape [{len(batch)}, {self.config.ids}] "
                f"or a blt.Output, not {getattr(output.logits, 'shape', type(output.logits).__name__)}."
            )
        return replace(
            output,
            layouts=output.layouts or ((batch.patches,) if batch.patches else ()),
            states={**states, **output.states},
            losses=self._cross_entropy(output.logits, batch.targets),
        )

    def extra_terms(self, output: Output, batch: Batch) -> Mapping[str, Term]:
        """The losses of added heads, which read `output.states`. Only training calls this."""
        return {}

    def run_with_terms(self, batch: Batch, with_states: bool = False) -> Output:
        head = self.task_head
        output = self.run(batch, with_states or bool(head) or type(self).extra_terms is not Model.extra_terms)
        terms = {**output.terms, **self.extra_terms(output, batch), **(head(output, batch) if head else {})}
        return replace(output, terms=terms)

    @property
    def task_head(self) -> TaskHead | None:
        """That which its config names."""
        head = self._modules.get("task_head")
        return head if isinstance(head, TaskHead) else None

    def calibrate(self, scores: Tensor) -> None:
        """Called after each step with its "patch_scores", if the forward pass gives that state."""

    def frozen_part(self) -> nn.Module | None:
        """For `store_frozen`: the layers behind `frozen_outputs`, if training cannot change what that gives."""
        return None

    def frozen_outputs(self, batch: Batch) -> Mapping[str, Tensor]:
        """Those of several batches, end to end, come back as `batch.stored` when they are packed into one."""
        raise NotImplementedError

    def cutting_entropies(self, batch: Batch) -> Tensor | None:
        """[n], in nats, if it ends a patch wherever they are above its `threshold`."""
        return None

    def with_threshold(self, threshold: float) -> Self:
        raise BLTError("This model does not patch by entropy, so it has no threshold.")

    # These two are what `trainer.compile` replaces.
    def _call_forward(self, batch: Batch) -> Any:
        return self(batch)

    _cross_entropy = staticmethod(cross_entropy)

    def losses(self, batch: Batch) -> Tensor:
        """[n]: each target's negative log-probability in nats, scored or not."""
        return self.run(batch).losses

    def losses_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The losses, and whether each target was the likeliest id."""
        shorter, sources = self.with_shared_prefixes(batch)
        output = self.run(shorter)
        if shorter is batch:
            return output.losses, output.logits.argmax(-1) == batch.targets
        logits = output.logits.float()
        losses = logits.logsumexp(-1)[sources] - logits[sources, batch.targets]
        return losses, logits.argmax(-1)[sources] == batch.targets

    def with_shared_prefixes(self, batch: Batch) -> tuple[Batch, Tensor | slice]:
        """A batch that holds each shared start once, if the model can take that, and where the old positions are."""
        return share_prefixes(batch) if self.shares_prefixes else (batch, slice(None))

    @property
    def shares_prefixes(self) -> bool:
        return self.can_share_prefixes and not self.why_uncached()

    def state_layers(self) -> dict[str, nn.Module]:
        """The layers whose outputs are the states of these names."""
        return {}

    @property
    def state_width(self) -> int:
        """Of the state "bytes"."""
        layer = self.state_layers().get("bytes")
        width = getattr(layer, "width", None) or len(getattr(layer, "weight", ()))
        require(
            width,
            f'{type(self).__name__} needs the state "bytes" for a head. Define state_layers or state_width.',
        )
        return int(width)

    def parts_of(self, name: str) -> list[str]:
        """The parts, as `optimizer.freeze` names them, that the weight `name` belongs to; narrowest first."""
        return ["hash_tables"] * (".hash_tables." in name) + [name.partition(".")[0]]

    def rate_of(self, name: str) -> float:
        """A factor on the learning rate of the weight `name`."""
        return 1.0

    def runs_per_byte(self, name: str, patch_size: float) -> float | None:
        """How often the layer `name` runs. Without that, a budget counts a frozen layer as one that trains."""
        return None

    def shard_units(self) -> list[nn.Module]:
        """The modules that FSDP gathers one at a time. The other weights are gathered together."""
        tables = [module for name, module in self.named_modules() if name.endswith(".hash_tables")]
        mixers = [module for module in self.modules() if isinstance(module, Mixer)]
        return [*(table for each in tables for table in each.children()), *mixers]

    def new_cache(self, capacity: CacheSize) -> Cache:
        raise NotImplementedError

    def why_uncached(self) -> str | None:
        """Why `new_cache` is not known to match the forward pass. None if it is."""
        if type(self).new_cache is Model.new_cache:
            return f"{type(self).__name__} has no new_cache for its forward pass"
        if hasattr(self, "unshard"):  # FSDP gathers weights around `forward`, which a cache does not call.
            return "the model is sharded"
        if has_hooks(self):
            return "the model has a hook"
        mixers = [each for _, each in self.named_modules(remove_duplicate=False) if isinstance(each, Mixer)]
        if self.layers_in_steps and len(set(mixers)) < len(mixers):
            return "one layer serves at several depths"
        unknown = next(unknown_in_steps(self, self.layers_in_steps), None)
        return unknown and f"the cache does not know the layer {unknown}, or its hook"

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _noting(states: dict[str, Tensor], name: str) -> Callable[..., None]:
    return lambda layer, inputs, output: states.update({name: output})


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turns dropout and the like off, and afterwards on again wherever it was."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
