"""Gets a run its patcher: builds it, fits it, checks it, and stores the entropies that it reads."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from blt.batch import Batch
from blt.data.build import Corpus
from blt.data.entropy_store import EntropyStore
from blt.data.rows import Mixture
from blt.data.store import ByteStore
from blt.distributed import launch, ranks
from blt.errors import require
from blt.formats.folder import load_patcher_folder, write_patcher_folder
from blt.formats.load import open_model
from blt.formats.paths import locate
from blt.io.files import read_json
from blt.models.build import seeded
from blt.nn.config import UnknownCost
from blt.patching.base import Patcher, PatcherConfig, PatcherInputs
from blt.patching.entropy_model import EntropyPass, EntropySource
from blt.patching.threshold import patch_size
from blt.text.vocabulary import Tokenizer, from_tensor, obtain_tokenizer
from blt.training.config import RunConfig
from blt.training.corpora import mixture_of, with_stage_one
from blt.training.cpu_tuning import widest_products
from blt.training.entropy_model import stage_one_flops
from blt.training.flops import steps_of_run

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_SAMPLE_POSITIONS = 2**17
_SMOKE_SAMPLE_POSITIONS = 2**14
_SAMPLE_ROWS = 64
_FAR = 1.5  # A source's patch size over that of all, or the inverse.
_TOKENIZER_BYTES = 2**25


class PatchedData:
    """A run's rows, with its patcher and the entropies that the patcher reads."""

    def __init__(
        self,
        config: RunConfig,
        mixture: Mixture,
        patcher: Patcher,
        device: torch.device,
        in_bf16: bool = False,
    ) -> None:
        self.config, self.device, self.in_bf16 = config, device, in_bf16
        self.use(patcher)
        entropy = self._pass_of(patcher)
        self.runs_a_model = bool(entropy and entropy.model)
        # A transformed row is another in each epoch.
        is_stored = (
            self.runs_a_model
            and config.entropies == "stored"
            and not any(each.transforms for each in mixture.grids)
        )
        self.stores = [
            EntropyStore(config.cache_dir, grid, entropy) for grid in mixture.grids if entropy and is_stored
        ]
        self.mixture = mixture.with_entropies(self.stores)
        # The sample is the start of the run, so its entropies are needed anyway.
        positions = _SMOKE_SAMPLE_POSITIONS if config.smoke else _SAMPLE_POSITIONS
        wanted = max(positions * patcher.config.sample_scale // config.model.context, _SAMPLE_ROWS)
        self.sample_rows = min(wanted, sum(grid.rows for grid in mixture.grids))

    def use(self, patcher: Patcher) -> None:
        self.on_host = patcher
        self.on_device = patcher if self.device == CPU else deepcopy(patcher).to(self.device)

    @property
    def entropy(self) -> EntropyPass | None:
        """On the device, in the run's precision."""
        return self._pass_of(self.on_device)

    def _pass_of(self, patcher: Patcher) -> EntropyPass | None:
        entropy = patcher.entropy_pass()
        return entropy and replace(entropy, in_bf16=self.in_bf16)

    @property
    def for_loader(self) -> Patcher | None:
        """None if patching needs a model run, which is left to the training device."""
        return None if self.runs_a_model and not self.stores else self.on_host

    @cached_property
    def sample(self) -> Batch:
        self.store_entropies(self.sample_rows)
        sample = self.mixture.first_rows(range(self.sample_rows))
        return sample if self.entropy is None or self.stores else self._with_entropies(sample, self.entropy)

    def _with_entropies(self, sample: Batch, entropy: EntropyPass) -> Batch:
        rows = (
            self.mixture.first_rows(range(row, row + 1)).to(self.device) for row in range(self.sample_rows)
        )
        return sample.with_entropies(torch.cat([entropy(row).cpu() for row in rows]))

    @cached_property
    def _scheduled_configs(self) -> dict[float, PatcherConfig]:
        configs, own = {}, self.on_host
        for size in self.config.by_step.patch_sizes:
            patcher = _with_config(own, own.config.resized(size))
            patcher.fit(self.sample)
            found, configs[size] = patch_size(patcher, self.sample), patcher.config
            require(
                1 / _FAR < found / size < _FAR,
                f"schedule.patch_size asks for {size:g} bytes, and the nearest on this data is {found:.2f}.",
            )
        return configs

    def scheduled(self, patcher: Patcher) -> dict[float | None, Patcher]:
        """That on the host or the device, for each of the schedule's patch sizes."""
        return {size: _with_config(patcher, config) for size, config in self._scheduled_configs.items()}

    def moved_share(self) -> float:
        """On the sample: the positions where only this run or only fp32 ends a patch, over fp32's patches."""
        assert self.entropy is not None
        exact = self.on_host(self._with_entropies(self.sample, replace(self.entropy, in_bf16=False)))
        return float((self.on_host(self.sample) != exact).sum() / exact.sum())

    @cached_property
    def patch_size(self) -> float:
        """On the sample."""
        return patch_size(self.on_host, self.sample)

    @torch.no_grad()
    def patch_size_by_source(self) -> list[float]:
        """On each one's first rows, of which the sample may hold few or none."""
        sizes = []
        for grid in self.mixture.grids:
            rows = (
                Mixture([grid], [1]).batch(range(row, row + 1))
                for row in range(min(grid.rows, self.sample_rows // 4 + 1))
            )
            ends = torch.cat([self.on_device(row.to(self.device)) for row in rows])
            sizes.append(len(ends) / int(ends.sum()))
        return sizes

    def store_entropies(self, rows: int) -> None:
        if entropy := self.entropy:
            for store, blocks in self._blocks(rows):
                store.fill(blocks, entropy, self.device)

    def flops(self, steps: int) -> float:
        """Of stage 1 and of all that is worked out ahead of so many steps, even if an earlier run has paid for it."""
        entropy, rows = self.on_host.entropy_pass(), self.config.rows_in(steps)
        if self.config.store_frozen:
            distinct = sum(
                min(count, grid.rows)
                for count, grid in zip(self.mixture.draws(rows), self.mixture.grids, strict=True)
            )
            return (
                distinct
                * self.config.model.context
                * self.config.model.frozen_flops_per_byte(self.patch_size)
            )
        if entropy is None:
            return 0.0
        stored = sum(store.positions(block) for store, blocks in self._blocks(rows) for block in blocks)
        positions = stored if self.stores else rows * self.config.model.context
        return self._stage_one_flops + positions * entropy.flops_per_byte()

    @cached_property
    def _stage_one_flops(self) -> float:
        if (flops := stage_one_flops(self.config)) is None:
            raise UnknownCost("flops_per_byte in the entropy model's config")
        return flops

    def charged_flops(self, steps: int) -> float:
        return self.flops(steps) if self.config.trainer.budget_includes_entropy else 0.0

    def steps(self) -> int:
        return steps_of_run(self.config, self.mixture, self.patch_size, self.charged_flops)

    def _blocks(self, rows: int) -> list[tuple[EntropyStore, list[int]]]:
        draws = self.mixture.draws(max(rows, self.mixture.start.row + self.sample_rows))
        return [
            (store, store.grid.order.blocks(count)) for store, count in zip(self.stores, draws, strict=False)
        ]


def _with_config(patcher: Patcher, config: PatcherConfig | None) -> Patcher:
    """It shares the other's weights, and takes whichever size comes nearest."""
    other = copy(patcher)
    vars(other).update(config=config, tolerance=math.inf)
    return other


def set_up_patching(config: RunConfig, corpora: Mapping[str, Corpus], device: torch.device) -> PatchedData:
    """The run keeps its patcher in its folder, so that a resume fits nothing again and reads no stage 1."""
    folder, mixture = config.run_dir / "patcher", mixture_of(config, corpora)
    if ranks.on_first(folder.exists):
        # Other entropies would move some of the run's patches, and need another pass over its data.
        in_bf16 = read_json(folder / "config.json").get("entropies_in_bf16", False)
        if config.entropy_precision not in ("auto", "bf16" if in_bf16 else "fp32"):
            log.warning(
                "Warning: entropy_precision has no effect, since a run keeps the one that it began with."
            )
        data = PatchedData(
            config, mixture, load_patcher_folder(folder, config.trusts_kept_patcher), device, in_bf16
        )
    else:
        patcher = new_patcher(config, inputs_of(config, corpora))
        data = PatchedData(
            config,
            mixture,
            patcher,
            device,
            ranks.on_first(lambda: _wants_bf16(config, mixture, patcher, device)),
        )
        fit_patcher(data)
        ranks.on_first(lambda: _keep(folder, data))
        # Training a tokenizer is not deterministic, so all ranks take the first one's.
        data.use(load_patcher_folder(folder, config.trusts_kept_patcher))
        if data.in_bf16 and ranks.rank() == 0:
            log.info(
                f"Entropies are computed in bf16, which moves {data.moved_share():.2%} of fp32's patch ends."
            )
    log.info(data.on_host.log_line(data.patch_size))
    if len(corpora) > 1:
        _report_sources(dict(zip(corpora, data.patch_size_by_source(), strict=True)), data.patch_size)
    return data


def _wants_bf16(config: RunConfig, mixture: Mixture, patcher: Patcher, device: torch.device) -> bool:
    entropy = patcher.entropy_pass()
    if not (entropy and entropy.model) or config.entropy_precision == "fp32":
        return False
    if config.entropy_precision == "bf16":
        return True
    if device == CPU or launch.compute_dtype(config.trainer, device) != torch.bfloat16:
        return False
    # What was stored in fp32 is better, and paid for.
    return config.entropies == "live" or not all(
        EntropyStore(config.cache_dir, grid, entropy).folder.exists() for grid in mixture.grids
    )


def _report_sources(sizes: dict[str, float], overall: float) -> None:
    log.info(f"Bytes per patch by source: {', '.join(f'{name} {size:.2f}' for name, size in sizes.items())}.")
    for name, size in sizes.items():
        if not 1 / _FAR < size / overall < _FAR:
            log.warning(
                f"Warning: patches of {name} average {size:.2f} bytes, against {overall:.2f} over all sources, so it "
                f"gets {overall / size:.2f} times the latent steps per byte. patcher.max_length caps long patches."
            )


def fit_patcher(data: PatchedData) -> None:
    if not data.config.keeps_patcher:
        with seeded(data.config.seed):
            data.on_host.fit(data.sample)
    data.on_host.config.check(data.on_host, data.sample)


def _keep(folder: Path, data: PatchedData) -> None:
    patcher, sample, notes = data.on_host, data.sample, {"entropies_in_bf16": True} if data.in_bf16 else {}
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        write_patcher_folder(draft := Path(scratch, "patcher"), patcher, **notes)
        require(
            load_patcher_folder(draft, trust_code=True)(sample).equal(patcher(sample)),
            f"{type(patcher).__name__} cuts differently once saved and loaded. Keep what fit learns in buffers.",
        )
        draft.rename(folder)


def inputs_of(config: RunConfig, corpora: Mapping[str, Corpus]) -> PatcherInputs:
    return RunInputs(
        lambda: [corpus.train for corpus in corpora.values()],
        config.entropy_model or config.init_from,
        config.trust_code,
        config.size_tolerance,
        config.init_from,
    )


def new_patcher(config: RunConfig, inputs: PatcherInputs) -> Patcher:
    """That of `init_from`, or else one that is yet to be fitted."""
    assert config.patcher is not None
    kept = (
        open_model(str(config.init_from), config.trust_code).load_patcher(CPU)
        if config.keeps_patcher
        else None
    )
    return config.patcher.build(inputs) if kept is None else kept


def store_entropies_ahead(config: RunConfig, corpora: dict[str, Corpus]) -> None:
    """Those that the stage would read. No run is left behind."""
    device = launch.join(config.trainer)
    with tempfile.TemporaryDirectory(dir=config.cache_dir) as scratch, widest_products(device):
        config = replace(config, run_dir=Path(ranks.on_first(lambda: scratch)))
        config = with_stage_one(config, corpora)
        data = set_up_patching(config, corpora, device)
        data.store_entropies(config.rows_in(data.steps()))
        ranks.barrier()
    for store in data.stores:
        log.info(f"Entropies are in {store.folder}")


@dataclass(frozen=True)
class RunInputs:
    stores: Callable[[], Sequence[ByteStore]]  # Called only if a tokenizer is to be trained.
    entropy_model: str | None
    trust_code: bool
    calibration_tolerance: float
    init_from: str | None = None

    def entropy_source(self) -> EntropySource:
        log.info(f"Entropy model: {self.entropy_model}")
        folder = locate(str(self.entropy_model), takes_stage_one=True)
        return open_model(folder, self.trust_code).load_entropy_source(torch.device("cpu"))

    def tokenizer(self, name: str, vocab_size: int) -> Tokenizer:
        kept = open_model(self.init_from, self.trust_code).load_patcher(CPU) if self.init_from else None
        if kept and kept.token_vocabulary():  # Its ids are the model's.
            return from_tensor(kept.get_buffer("tokenizer_json"))
        return obtain_tokenizer(name, vocab_size, self._texts)

    def _texts(self) -> Iterator[str]:
        stores = self.stores()
        for store in stores:
            for document in store.sample(_TOKENIZER_BYTES // len(stores), piece=2**14):
                yield bytes(document.data).decode(errors="ignore")
