"""The interface of every way of patching, also where the model does it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

from torch import Tensor

from blt.batch import Batch
from blt.config.plugins import reset_outdated
from blt.errors import BLTError, require, require_positive
from blt.models.base import Model, ModelConfig, evaluating
from blt.models.blt.entropy_head import EntropyHeadConfig
from blt.models.blt.model import BLTConfig
from blt.nn.layers import TensorModule
from blt.patching.entropy_model import EntropyPass, EntropySource
from blt.patching.threshold import cap_length
from blt.text.vocabulary import Tokenizer


class PatcherInputs(Protocol):
    """What a patcher may be built from. A run supplies them from its data, and a model folder from its files."""

    @property
    def calibration_tolerance(self) -> float: ...

    def entropy_source(self) -> EntropySource: ...

    def tokenizer(self, name: str, vocab_size: int) -> Tokenizer: ...


class TokenVocabulary(Protocol):
    """The ids of a model that predicts other things than plain bytes."""

    spellings: list[bytes]
    end_ids: tuple[int, ...]
    id_bytes: int  # About how many bytes an id stands for.

    def inputs(self, first_input: int, data: bytes) -> list[int]:
        """What the model reads to predict what follows `data`. A byte model would read `first_input` before it."""

    def readings(self, first_input: int, data: bytes) -> list[list[int]]:
        """All `inputs` that a longer text could begin with. Generation chooses among them by their probabilities."""


@dataclass(frozen=True, kw_only=True)
class PatcherConfig:
    kind: str = "custom"
    max_length: int | None = None

    # Whether what `fit` learns is in the patcher's buffers, and not in here.
    fits_buffers: ClassVar[bool] = False

    # Whether `model_for` gives a trained model the means to cut by itself.
    adds_layers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "max_length")

    def build(self, inputs: PatcherInputs) -> "Patcher":
        """The patcher, not yet fitted."""
        raise NotImplementedError

    def check(self, patcher: "Patcher", sample: Batch) -> None:
        """Refuse a fitted patcher that a model cannot be trained with."""

    def with_patch_size(self, patch_size: float | None) -> "PatcherConfig | None":
        """For a model that works with one kind of patcher only: that patcher for another size, if it has sizes."""
        return None

    def resized(self, patch_size: float) -> "PatcherConfig | None":
        """For `schedule.patch_size`: the config, yet to be fitted, of a patcher whose patches have that mean size."""
        return None

    @property
    def sample_scale(self) -> int:
        """How many times the usual sample `Patcher.fit` needs."""
        return 1

    @property
    def needs_entropy_model(self) -> bool:
        return False

    def model_for(self, model: ModelConfig) -> ModelConfig:
        """The model as it must be to have these patches. It may then cut them itself."""
        return model.with_patcher(self.expected_patch_size, is_learned=False)

    @property
    def needs_sample(self) -> bool:
        """Whether `Patcher.fit` does anything."""
        return False

    @property
    def expected_patch_size(self) -> float:
        """Before any data has been seen. The default is typical of English."""
        return 4.5

    def unused_keys(self) -> dict[str, str]:
        """The fields that the others leave without effect, and why."""
        return {}


class Patcher(TensorModule):
    """Says, for each position of a batch, whether a patch ends with it. Subclasses implement `cut`."""

    config: PatcherConfig = PatcherConfig()

    # True if `cut` needs no input or entropy from before the latest patch end. Generation then shows
    # it only that much, instead of the whole window at every byte.
    forgets_finished_patches: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_outdated(cls, Patcher, ("only_threshold",), by=("cut", "forward"))

    def cut(self, batch: Batch) -> Tensor:
        """[n] booleans. Entry i may depend only on the inputs of its segment up to i."""
        raise NotImplementedError

    def fit(self, sample: Batch) -> None:
        """Learn from a sample of the training data, once, before training. Keep the result in buffers."""

    def forward(self, batch: Batch) -> Tensor:
        ends = self.cut(batch) | batch.segments.starts
        return cap_length(ends, self.config.max_length) if self.config.max_length else ends

    def patch(self, batch: Batch) -> Batch:
        return batch.with_patches(self(batch))

    def entropy_pass(self) -> EntropyPass | None:
        """What gives the entropies that `cut` reads, if it reads any."""
        return None

    def only_threshold(self) -> float | None:
        """If `cut` only compares each entropy with a number, generation does that itself."""
        return None

    def with_threshold(self, threshold: float) -> "Patcher":
        raise BLTError("This model does not patch by entropy, so it has no threshold.")

    def token_vocabulary(self) -> TokenVocabulary | None:
        """If the model predicts tokens, or bytes with flags."""
        return None

    def log_line(self, patch_size: float) -> str:
        return f"Patches average {patch_size:.2f} bytes."

    def shown_entropies(self, batch: Batch) -> Tensor | None:
        """For the viewer: those by which it cuts, if any."""
        return entropy(batch) if (entropy := self.entropy_pass()) else None

    def entropy_level(self) -> float | None:
        """For the viewer: the level that an entropy is compared with, if there is one."""
        return None

    def thresholds_to_plot(self) -> list[float]:
        """For the viewer: thresholds that span the useful patch sizes."""
        return []

    def related_cuts(self, data: bytes) -> dict[str, list[bytes]]:
        """For the viewer: other ways of cutting `data` that are worth seeing beside this one, by name."""
        return {}


@dataclass(frozen=True, kw_only=True)
class LearnedConfig(PatcherConfig):
    """Only a wish that is handed to the model. Its run has no patcher."""

    kind: str = "learned"
    patch_size: float = 4.5  # What training aims at.

    def __post_init__(self) -> None:
        require(1 < self.patch_size < math.inf, f"patch_size must be above 1, not {self.patch_size}")
        require(self.max_length is None, "patches that a model cuts itself cannot have a max_length")

    def build(self, inputs: PatcherInputs) -> Patcher:
        raise BLTError("Such patches come from a trained model. Name one with checkpoint=, or as model:RUN.")

    def model_for(self, model: ModelConfig) -> ModelConfig:
        return model.with_patcher(self.patch_size, is_learned=True)

    @property
    def expected_patch_size(self) -> float:
        return self.patch_size


@dataclass(frozen=True, kw_only=True)
class EntropyHeadPatches(LearnedConfig):
    kind: str = "entropy_head"

    adds_layers = True

    def model_for(self, model: ModelConfig) -> ModelConfig:
        require(
            type(model) in (BLTConfig, EntropyHeadConfig),
            "patcher=entropy_head needs a plain BLT. For a class of your own, subclass blt.SelfPatchingBLT.",
        )
        sizes = {each.name: getattr(model, each.name) for each in fields(BLTConfig) if each.name != "kind"}
        return EntropyHeadConfig(**sizes, patch_size=self.patch_size)


def cuts_of(model: Model, prepare: Callable[[Batch], Batch], depth: int = 0) -> Patcher:
    """The patches that a model reports at one of its stages, for those who show patches."""
    return _ReportedCuts(model, prepare, depth)


class _ReportedCuts(Patcher):
    def __init__(self, model: Model, prepare: Callable[[Batch], Batch], depth: int) -> None:
        super().__init__()
        self.model, self.prepare, self.depth = model, prepare, depth

    def shown_entropies(self, batch: Batch) -> Tensor | None:
        with evaluating(self.model):
            return self.model.cutting_entropies(batch.to(self.model.device))

    def entropy_level(self) -> float | None:
        has_entropies = self.shown_entropies(Batch.filler()) is not None
        return float(self.model.get_buffer("threshold")) if has_entropies else None

    def thresholds_to_plot(self) -> list[float]:
        return [] if self.entropy_level() is None else [0.2 * index for index in range(21)]

    def with_threshold(self, threshold: float) -> Patcher:
        return _ReportedCuts(self.model.with_threshold(threshold), self.prepare, self.depth)

    def cut(self, batch: Batch) -> Tensor:
        with evaluating(self.model):
            layouts = self.model.run(self.prepare(batch)).layouts
        require(layouts, f"A model of kind {self.model.config.kind} has no patches.")
        ends = layouts[self.depth].ends
        for outer in reversed(layouts[: self.depth]):
            ends = outer.ends & ends[outer.read]
        return ends
