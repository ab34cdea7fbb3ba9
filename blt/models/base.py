"""What the trainer, the scorer and the generator need from any model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch
from blt.config.plugins import defining_class, reset_outdated, target_of
from blt.errors import BLTError, require, require_at_most
from blt.models.cache import Cache
from blt.models.head import HeadField, TaskHead
from blt.models.output import Output, Term
from blt.nn.cache import CacheSize
from blt.nn.config import Activations, TransformerConfig, UnknownCost
from blt.nn.kernels.fused import cross_entropy
from blt.nn.layers import has_hooks, unfilled, unknown_in_steps, weights_from
from blt.nn.mixers.base import Mixer
from blt.nn.shared_prefix import share_prefixes
from blt.nn.transformer import mixer_class
from blt.text.chat import BYTE_TEMPLATE, ChatTemplate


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


class Model(nn.Module, ABC):
    """Subclasses implement `forward`. All else has a default that works."""

    __call__: Callable[..., Any]
    config: ModelConfig
    # Whether `forward` mixes positions only through mixers, `recent` and the patch layout.
    can_share_prefixes: ClassVar[bool] = False
    layers_in_steps: ClassVar[tuple[str, ...]] = ()  # Those that its cache calls.
    # In training, what it is to aim at in place of its first target.
    scheduled_patch_size: float | None = None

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

    def decides_patches(self, name: str) -> bool:
        """Whether the weight `name` can move a boundary. Under `dtype=int8` it then stays in fp32."""
        comes_later = name.partition(".")[0] in ("latent", "decoder", "head", "task_head")
        return any(self.config.patch_targets) and not comes_later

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
