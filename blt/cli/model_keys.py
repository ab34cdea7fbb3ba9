"""The keys with which every command names a model."""

import logging
import re
from dataclasses import dataclass, replace

from blt.config.schema import parse
from blt.data.config import DataConfig
from blt.errors import BLTError, require
from blt.formats.paths import locate, run_folder_of
from blt.inference.language_model import LanguageModel, load
from blt.training.run_folder import Run, newest_finished

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    checkpoint: str | None
    device: str
    dtype: str = "float32"
    threshold: float | None
    trust_code: bool
    context: int | None

    def __post_init__(self) -> None:
        require(
            self.context is None or (self.context >= 2 and self.context % 2 == 0),
            "context must be even and at least 2",
        )

    def model_name(self) -> str:
        if self.checkpoint:
            return self.checkpoint
        run = newest_finished(lambda run: _is_a_result(run) and not run.record["config"]["smoke"])
        if (run := run or newest_finished(_is_a_result)) is None:
            raise BLTError(
                "There is no finished model under outputs/. Train one, or name one with checkpoint=DIR."
            )
        log.info(f"Using the newest model: {run.folder}")
        return str(run.folder)

    def load(self, name: str, device: str | None = None) -> LanguageModel:
        lm = load(
            name,
            device=device or self.device,
            dtype=self.dtype,
            trust_code=self.trust_code,
            context=self.context,
        )
        return self.with_threshold(lm)

    def with_threshold(self, lm: LanguageModel) -> LanguageModel:
        return lm if self.threshold is None else lm.with_threshold(self.threshold)


def _is_a_result(run: Run) -> bool:
    """And not the stage 1 of a run or a sweep that has both."""
    return not re.fullmatch("entropy_lm(-[0-9a-f]{8})?", run.folder.name)


def run_of(name: str) -> Run | None:
    """The run that made the model, if the model still lies in its folder."""
    run = Run(run_folder_of(locate(name)))
    return run if run.is_started else None


def training_data(name: str) -> DataConfig | None:
    run = run_of(name)
    return parse(DataConfig, run.config_from_here()["data"], "data") if run else None


def with_the_runs_labels(data: DataConfig, name: str, unit: str) -> DataConfig:
    """Reads a file as a classifier's or a tagger's run has read its own. Keys that are typed come first."""
    trained = training_data(name)
    own = next(iter(trained.named_sources().values())) if trained else data
    return replace(
        data,
        column=data.column or own.column,
        label_column=data.label_column or own.label_column or ("label" if unit == "text" else "tags"),
        tagged=unit != "text",
        long_texts="cut" if (data.long_texts, own.long_texts) == ("refuse", "cut") else data.long_texts,
    )
