"""What the trainer, the scorer and the generator need from any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, PatchLayout
from blt.config.plugins import is_ours, still_applies
from blt.errors import BLTError, require, require_at_most
from blt.models.cache import Cache
from blt.nn.cache import CacheSize
from blt.nn.config import Activations, TransformerConfig, UnknownCost
from blt.nn.kernels.fused import cross_entropy
from blt.nn.layers import is_stock
from blt.nn.mixers.base import Mixer
from blt.nn.shared_prefix import share_prefixes
from blt.text.chat import BYTE_TEMPLATE, ChatTemplate


@dataclass(frozen=True)
class Provenance:
    """How a model came about, as far as that decides how to prompt it and how to train it on."""

    trained_on: Literal["text", "pairs", "conversations"] = "text"  # In its latest run.
    latent_lr_scale: float | None = None  # If its latent transformer came from another model.


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    kind: str = "custom"
    context: int  # Positions in a training row, and in a window when scoring longer text.
    chat_template: ChatTemplate | None = None  # Training on conversations sets it.
    provenance: Provenance = Provenance()

    # Whether batches must arrive patched. A model that chooses its own patches does not need that.
    needs_patches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(
            self.context >= 2 and self.context % 2 == 0,
            f"context must be even and at least 2, since windows advance by half of it, not {self.context}",
        )
        require_at_most(self, context=2**24)

    @abstractmethod
    def build(self) -> "Model": ...

    def flops_per_byte(self, patch_size: float) -> float:
        """The matrix products of a forward pass over full rows. Training costs three times this."""
        raise UnknownCost(f"{type(self).__name__}.flops_per_byte")

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        """What the forward pass keeps for the backward pass, per byte."""
        raise UnknownCost(f"{type(self).__name__}.activation_bytes")

    def other_flops(self, patch_size: float) -> dict[str, float]:
        """Other ways of counting a forward pass, by name, for `blt plan`."""
        return {}

    def ask_cost(self, method: str, *arguments: Any) -> float:
        """Calls one of the methods above, unless it was written for another model than `build` makes."""
        if not still_applies(self, method, to="build"):
            raise UnknownCost(f"{type(self).__name__}.{method}")
        return float(getattr(self, method)(*arguments))

    def resolved(self) -> Self:
        """With the sizes that follow from files which it names."""
        return self

    def required_patcher(self) -> dict[str, Any] | None:
        """The config of the only patcher that the model works with, if there is such."""
        return None

    def with_patcher(self, patch_size: float, is_learned: bool) -> Self:
        """For a model whose layers depend on how the run patches."""
        require(not is_learned, "patcher=learned needs a model with a router, such as model=hnet_tiny.")
        return self

    @property
    def patch_targets(self) -> tuple[float | None, ...]:
        """For each of its layouts: the size that a router aims at, or None. `flops_per_byte` takes as many sizes."""
        return ()

    def with_latent(self, stack: TransformerConfig) -> Self:
        raise BLTError("latent_from needs a BLT")

    @property
    def ids(self) -> int:
        """How many logits a position has."""
        return VOCAB_SIZE

    @property
    def whole_tokens(self) -> int | None:
        """For a pretrained token model: a text of up to this many tokens is read whole, whatever `context` says."""
        return None

    def with_context(self, context: int) -> Self:
        """With windows of exactly that many bytes."""
        return replace(self, context=context)

    @property
    def template_for_training(self) -> ChatTemplate:
        return self.chat_template or BYTE_TEMPLATE

    @property
    def takes_any_patcher(self) -> bool:
        return self.needs_patches and self.required_patcher() is None

    @property
    def stage(self) -> str:
        """The stage that trains it unless another is named."""
        return "blt" if self.takes_any_patcher else "baseline"

    @property
    def _target_(self) -> str | None:
        cls = type(self)
        return None if is_ours(cls) else f"{cls.__module__}.{cls.__qualname__}"


@dataclass(frozen=True)
class Term:
    """A loss term. A step minimises `weight · total / count`, each summed over its passes and ranks."""

    total: Tensor
    count: Tensor | float | None = None  # By default, the batch's scored targets.
    weight: float = 1.0


@dataclass(frozen=True)
class Output:
    """What `forward` returns if it has more to say than its logits."""

    logits: Tensor  # [n, vocab]
    terms: Mapping[str, Term] = field(default_factory=dict)  # Added to the loss, never to bits per byte.
    layouts: tuple[PatchLayout, ...] = ()  # The patches that it used, finest first. By default the batch's.
    # "bytes": [n, width]; "patches": [slots, width]
    states: Mapping[str, Tensor] = field(default_factory=dict)
    losses: Tensor = field(default_factory=lambda: torch.empty(0))  # [n], in nats. `Model.run` fills it in.


class Model(nn.Module, ABC):
    """Subclasses implement `forward`. All else has a default that works."""

    __call__: Callable[..., Any]
    config: ModelConfig
    # Whether `forward` mixes positions only through mixers, `recent` and the patch layout.
    can_share_prefixes: ClassVar[bool] = False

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
        """A user's forward pass may rely on each segment being whole."""
        cls = type(self)
        is_known = still_applies(self, "can_share_prefixes", to="forward") and cls.run.__module__.startswith(
            "blt."
        )
        return self.can_share_prefixes and is_known and not self.why_uncached()

    def state_layers(self) -> dict[str, nn.Module]:
        """The layers whose outputs are the states called "bytes" and "patches"."""
        return {}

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
        cls = type(self)
        if cls.new_cache is Model.new_cache:
            return f"{cls.__name__} has no new_cache"
        if not still_applies(self, "new_cache", to="forward"):
            return f"{cls.__name__} changes forward and not new_cache"
        if hasattr(self, "unshard"):  # FSDP gathers weights around `forward`, which a cache does not call.
            return "the model is sharded"
        if self._forward_hooks or self._forward_pre_hooks or "forward" in vars(self):
            return "the model has a hook"
        if not cls.new_cache.__module__.startswith("blt."):
            return None  # Its author answers for it.
        mixers = [
            module for _, module in self.named_modules(remove_duplicate=False) if isinstance(module, Mixer)
        ]
        if len(set(mixers)) < len(mixers):
            return "one layer serves at several depths"
        changed = next(_changed_layers(self), None)
        return changed and f"the cache does not know the layer {changed}, or its hook"

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _noting(states: dict[str, Tensor], name: str) -> Callable[..., None]:
    return lambda layer, inputs, output: states.update({name: output})


def _changed_layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(child, Mixer) and type(child).forward is Mixer.forward and not child._forward_hooks:
            # Whatever its `mix` does, a cache can run it again. The layers around that must be ours.
            around = (
                getattr(child, each, None) for each in ("attention_norm", "ffn_norm", "gate_up", "down")
            )
            if child._forward_pre_hooks or not all(is_stock(each) for each in around if each is not None):
                yield prefix + name
        elif is_stock(child):
            yield from _changed_layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name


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
