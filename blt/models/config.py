"""What any model's config tells before the model is built: its sizes, its costs and the patcher that it takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import nn

from blt.batch import VOCAB_SIZE, Batch
from blt.config.plugins import defining_class, reset_outdated, target_of
from blt.errors import BLTError, require, require_at_most
from blt.models.head import HeadField
from blt.nn.config import Activations, TransformerConfig, UnknownCost
from blt.nn.layers import unfilled, weights_from
from blt.nn.transformer import mixer_class
from blt.text.chat import BYTE_TEMPLATE, ChatTemplate

if TYPE_CHECKING:
    from blt.models.base import Model


@dataclass(frozen=True)
class Provenance:
    """How a model came about, as far as that decides how to prompt it and how to train it on."""

    trained_on: Literal["text", "pairs", "conversations"] = "text"  # In its latest run.
    latent_lr_scale: float | None = None  # If its latent transformer came from another model.
    fills_in_the_middle: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    kind: str = "custom"
    context: int  # Positions in a training row, and in a window when scoring longer text.
    chat_template: ChatTemplate | None = None  # Training on conversations sets it.
    provenance: Provenance = Provenance()
    task_head: HeadField | None = None

    # Whether batches must arrive patched. A model that chooses its own patches does not need that.
    needs_patches: ClassVar[bool] = False

    # Three facts that a config may declare of its model. One that replaces `build` must declare them again.
    # The constructor neither reads nor changes the weights of `blt.nn`'s layers, so they get memory only once sharded.
    builds_on_meta: ClassVar[bool] = False
    # No position reads later ones or other segments, so training need not try that first.
    is_causal: ClassVar[bool] = False
    # Each pass takes its batch as it is, and uses every weight, in the order in which they were made.
    is_static: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        outdated = ("builds_on_meta", "is_causal", "is_static", "activation_bytes")
        reset_outdated(cls, ModelConfig, outdated, by=("build",))
        counted = defining_class(cls, "flops_per_byte")
        if counted is not ModelConfig and counted is not defining_class(cls, "flops_per_byte", "build"):
            cls.flops_per_byte = _with_added_layers(counted)  # type: ignore[method-assign]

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

    def frozen_flops_per_byte(self, patch_size: float) -> float:
        """The share of `flops_per_byte` that its model's `frozen_outputs` stand for."""
        return 0.0

    def embedded(self, batch: Batch) -> Batch:
        """The batch whose inputs its hash tables read."""
        return batch.tokens or batch

    def other_flops(self, patch_size: float) -> dict[str, float]:
        """Other ways of counting a forward pass, by name, for `blt plan`."""
        return {}

    def declares(self, fact: str) -> bool:
        return bool(getattr(self, fact)) and self.mixers_declare(fact)

    def mixers_declare(self, fact: str) -> bool:
        choices = (stack.mixer_of(layer) for stack in stacks_in(self) for layer in range(stack.layers))
        return all(getattr(mixer_class(each), fact) for each in choices)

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

    def tokens_in(self, ids: Sequence[int]) -> int:
        """How many of those these inputs take."""
        return len(ids)

    @property
    def most_ids(self) -> int:
        """In a window of generation."""
        return max(self.context, self.whole_tokens or 0)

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
        return target_of(type(self))


def stacks_in(config: object) -> Iterator[TransformerConfig]:
    if isinstance(config, TransformerConfig):
        yield config
    for value in vars(config).values() if is_dataclass(config) else ():
        yield from stacks_in(value)


def _with_added_layers(parent: type[ModelConfig]) -> Callable[..., float]:
    """`flops_per_byte` for a config that builds another model than `parent`, which has the formula."""

    def flops_per_byte(config: ModelConfig, patch_size: float, *inner_sizes: float) -> float:
        if (key := f"_added_to_{parent.__qualname__}") not in vars(config):
            vars(config)[key] = _added_flops(config, parent)
        per_byte, per_patch = vars(config)[key]
        return float(
            parent.flops_per_byte(config, patch_size, *inner_sizes) + per_byte + per_patch / patch_size
        )

    return flops_per_byte


def _added_flops(config: ModelConfig, parent: type[ModelConfig]) -> tuple[float, float]:
    """Per byte and per patch. They are known if the model keeps its forward pass, and adds only linear layers."""
    with weights_from(unfilled), torch.random.fork_rng(devices=[]):
        model, plain = config.build(), parent.build(config)
    now, before = layers_of(model), layers_of(plain) if plain else {}
    added = {name: model.get_submodule(name) for name in now.keys() - before.keys()}
    others = [each for each in added.values() if not isinstance(each, nn.Linear | nn.Embedding)]
    if (
        not plain
        or type(model).forward is not type(plain).forward
        or not before.items() <= now.items()
        or any(weight.ndim > 1 for each in others for weight in each.parameters(recurse=False))
    ):
        raise UnknownCost(f"{type(config).__name__}.flops_per_byte")
    sizes = {name: each.weight.numel() for name, each in added.items() if isinstance(each, nn.Linear)}

    def flops(patch_size: float) -> float:
        runs = {name: model.runs_per_byte(name, patch_size) for name in sizes}
        return math.fsum(2 * sizes[name] * (1 if each is None else each) for name, each in runs.items())

    return flops(math.inf), flops(1) - flops(math.inf)


def layers_of(model: nn.Module) -> dict[str, object]:
    """By name, each layer's class and the shapes of its own weights."""
    return {
        name: (type(layer), [weight.shape for weight in layer.parameters(recurse=False)])
        for name, layer in model.named_modules()
        if name
    }
