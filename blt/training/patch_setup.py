"""Gets a run its patcher: finds stage 1, stores entropies, calibrates and checks."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from blt import ranks
from blt.batch import Batch
from blt.data.building import Corpus
from blt.data.entropy_store import EntropyStore, weights_digest
from blt.data.rows import Mixture
from blt.errors import BLTError, require
from blt.files import digest, read_json, write_json
from blt.formats.folder import open_patcher, write_patcher_folder
from blt.formats.locating import locate
from blt.formats.opening import open_model
from blt.formats.stored import filled
from blt.formats.tensors import TensorFiles
from blt.models.byte_lm import ByteLM
from blt.patching.base import Patcher
from blt.patching.calibration import calibrate, patch_size
from blt.patching.custom import CustomConfig, check_patcher
from blt.patching.entropy import EntropyConfig, EntropyPatcher, EntropySource, entropy_source
from blt.patching.kinds import from_config_alone, with_tokenizer
from blt.patching.subword import SubwordConfig
from blt.patching.tokenization import Tokenization, TokenizationConfig
from blt.patching.vocabulary import obtain_tokenizer
from blt.training.config import RunConfig
from blt.training.corpora import training_texts
from blt.training.runs import Run, data_identity, newest_finished

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_SAMPLE_POSITIONS = 2**17
_SMOKE_SAMPLE_POSITIONS = 2**14
_SAMPLE_ROWS = 64


def needs_entropy_model(config: RunConfig) -> bool:
    """Whether stage 1 must come from somewhere other than `init_from`."""
    if not isinstance(config.patcher, EntropyConfig) or config.keeps_patcher:
        return False
    stored = open_model(config.init_from, config.trust_code).patcher if config.init_from else None
    return not (stored and isinstance(stored[0], EntropyPatcher))


def find_entropy_model(config: RunConfig, corpora: Mapping[str, Corpus]) -> str | None:
    """The one named, the one that the run or its sweep began with, or the newest for this data."""
    run = Run(config.run_dir)
    named = config.entropy_model and str(locate(config.entropy_model).resolve())
    if run.is_started and (config.run_dir / "patcher").exists():
        recorded: str | None = run.record["config"]["entropy_model"]
        require(
            named in (None, recorded) or _is_the_kept_entropy_model(str(named), config),
            f"Cannot resume {run.folder} with a changed entropy_model (was {recorded}, now {named}).",
        )
        return named or recorded
    if not isinstance(config.patcher, EntropyConfig):
        return None
    if named or not needs_entropy_model(config):
        return named
    if config.sweep_dir is None:
        return _newest_entropy_model(config, corpora)
    choice = config.sweep_dir / f"entropy_model-{digest(data_identity(corpora), config.smoke)}.json"
    with FileLock(choice.with_suffix(".lock")):
        if not choice.exists():
            write_json(choice, {"entropy_model": _newest_entropy_model(config, corpora)})
    return str(read_json(choice)["entropy_model"])


def _is_the_kept_entropy_model(name: str, config: RunConfig) -> bool:
    """By its weights, since folders get moved."""
    kept = _kept_patcher(config.run_dir / "patcher", config)
    source = load_entropy_source(name, config.trust_code)
    return not isinstance(kept, EntropyPatcher) or weights_digest(kept.source) == weights_digest(source)


def _newest_entropy_model(config: RunConfig, corpora: Mapping[str, Corpus]) -> str:
    data = {name for name, _ in data_identity(corpora)}
    found = newest_finished(
        lambda record: (
            record["config"]["stage"] == "entropy_lm"
            and {name for name, _ in record["data"]} == data
            and (config.smoke or not record["config"]["smoke"])
        )
    )
    if found is None:
        raise BLTError(
            "No finished entropy model for this data under outputs/ (smoke runs serve only smoke runs).\n"
            "Train one with `python train.py stage=entropy_lm` and the same data keys, or name one with entropy_model=DIR."
        )
    return str((found.folder / "model").resolve())


def load_entropy_source(name: str, trust_code: bool = False) -> EntropySource:
    """A stage 1 model, or the entropy model inside a BLT."""
    stored = open_model(name, trust_code)
    patcher = stored.load_patcher(CPU)
    return patcher.source if isinstance(patcher, EntropyPatcher) else entropy_source(stored.load_model(CPU))


@dataclass
class Patching:
    """A run's patcher, where each part of the run needs it."""

    config: RunConfig
    mixture: Mixture
    device: torch.device
    on_host: Patcher
    size: float = 0.0  # On the calibration sample.

    def __post_init__(self) -> None:
        self.on_device = self.on_host if self.device == CPU else deepcopy(self.on_host).to(self.device)
        self.stores: list[EntropyStore] = []
        if self.runs_a_model and self.config.entropies == "stored":
            assert isinstance(self.on_host, EntropyPatcher)
            self.stores = [
                EntropyStore(self.config.cache_dir, grid, self.on_host) for grid in self.mixture.grids
            ]
        self.mixture.entropies = self.stores

    @property
    def runs_a_model(self) -> bool:
        return isinstance(self.on_host, EntropyPatcher) and isinstance(self.on_host.source, ByteLM)

    @property
    def for_loader(self) -> Patcher | None:
        return None if self.runs_a_model and not self.stores else self.on_host

    @property
    def sample_rows(self) -> int:
        """The calibration sample is the start of the run, so its entropies are needed anyway."""
        positions = _SMOKE_SAMPLE_POSITIONS if self.config.smoke else _SAMPLE_POSITIONS
        wanted = max(positions // self.config.model.context, _SAMPLE_ROWS)
        return min(wanted, sum(grid.rows for grid in self.mixture.grids))

    def store_entropies(self, rows: int) -> None:
        for store, blocks in self._blocks(rows):
            assert isinstance(self.on_device, EntropyPatcher)
            store.fill(blocks, self.on_device, self.device)

    def entropy_flops(self, rows: int) -> float:
        """What patching the run's first `rows` costs, whether or not an earlier run has paid it."""
        if not isinstance(self.on_host, EntropyPatcher):
            return 0.0
        stored = sum(store.positions(block) for store, blocks in self._blocks(rows) for block in blocks)
        return (stored if self.stores else rows * self.config.model.context) * self.on_host.flops_per_byte()

    def stage_one_flops(self) -> float:
        run = Run(Path(self.config.entropy_model or "").parent)
        return (
            run.metrics["total_flops"]
            if self.config.entropy_model and run.is_started and run.is_finished
            else 0.0
        )

    def sample(self) -> Batch:
        self.store_entropies(self.sample_rows)
        sample = self.mixture.batch(range(self.sample_rows))
        if self.for_loader is None:
            assert isinstance(self.on_device, EntropyPatcher)
            rows = (
                self.mixture.batch(range(row, row + 1)).to(self.device) for row in range(self.sample_rows)
            )
            return sample.with_entropies(torch.cat([self.on_device.entropies(row).cpu() for row in rows]))
        return sample

    def _blocks(self, rows: int) -> list[tuple[EntropyStore, list[int]]]:
        draws = self.mixture.quota.draws(max(rows, self.sample_rows))
        return [
            (store, store.grid.order.blocks(count)) for store, count in zip(self.stores, draws, strict=False)
        ]


def set_up_patching(
    config: RunConfig, corpora: Mapping[str, Corpus], mixture: Mixture, device: torch.device
) -> Patching:
    """The run keeps its patcher in its folder, so that a resume neither recalibrates nor needs stage 1."""
    folder = config.run_dir / "patcher"
    if ranks.on_first(folder.exists):
        patcher = _kept_patcher(folder, config)
    else:
        patcher = _new_patcher(config, corpora)
        if isinstance(config.patcher, CustomConfig):
            check_patcher(patcher, mixture.batch(range(4)))
        if isinstance(patcher, EntropyPatcher) and patcher.config.threshold is None:
            patcher = calibrate(
                patcher, Patching(config, mixture, device, patcher).sample(), config.calibration_tolerance
            )
        ranks.on_first(lambda: write_patcher_folder(folder, patcher))
        # Training a tokenizer is not deterministic, so all ranks take the first one's.
        patcher = _kept_patcher(folder, config)
    patching = Patching(config, mixture, device, patcher)
    patching.size = patch_size(patcher, patching.sample())
    threshold = (
        f", at threshold {patcher.config.threshold:.4f}" if isinstance(patcher, EntropyPatcher) else ""
    )
    log.info(f"Patches average {patching.size:.2f} bytes{threshold}.")
    return patching


def _kept_patcher(folder: Path, config: RunConfig) -> Patcher:
    trusted = config.trust_code or isinstance(config.patcher, CustomConfig)
    return filled(
        *open_patcher(TensorFiles(folder), read_json(folder / "config.json"), trusted), CPU, torch.float32
    )


def _new_patcher(config: RunConfig, corpora: Mapping[str, Corpus]) -> Patcher:
    wanted = config.patcher
    assert wanted is not None
    if config.keeps_patcher:
        kept = open_model(str(config.init_from), config.trust_code).load_patcher(CPU)
        assert kept is not None
        return kept
    if isinstance(wanted, EntropyConfig):
        name = str(config.entropy_model or config.init_from)
        log.info(f"Entropy model: {name}")
        return EntropyPatcher(wanted, load_entropy_source(name, config.trust_code))
    if isinstance(wanted, SubwordConfig | TokenizationConfig):
        stores = [corpus.train for corpus in corpora.values()]
        tokenizer = obtain_tokenizer(wanted.tokenizer, wanted.vocab_size, lambda: training_texts(stores))
        patcher = with_tokenizer(wanted, tokenizer)
        if isinstance(patcher, Tokenization):
            require(
                tokenizer.get_vocab_size() <= wanted.vocab_size,
                f"model.vocab_size must be at least {tokenizer.get_vocab_size()} for this tokenizer.",
            )
            share = patcher.check_lossless(training_texts(stores))
            log.info(
                f"{share:.1%} of a sample's lines cannot be tokenized exactly, and are spelt out in bytes."
            )
        return patcher
    return from_config_alone(wanted)
