"""Where metrics go: always metrics.csv, and wandb, TensorBoard or any Lightning logger on request."""

import csv
import io
import logging
import netrc
import os
import textwrap
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from blt.distributed import ranks
from blt.errors import BLTError, first_line, require
from blt.io.console import printable
from blt.io.files import atomic_file, require_locks
from blt.reports.metrics_file import read_rows
from blt.training.config import RunConfig
from blt.training.lightning_internals import WandbRun, survived

log = logging.getLogger(__name__)


class CSVLog(Logger):
    """Unlike Lightning's, it carries on after a resume, less the rows of steps that will be run again."""

    name, version = "csv", 0

    def __init__(self, file: Path, step: int) -> None:
        super().__init__()
        self.file = file
        self._last: dict[str, Any] = {}
        self._written: tuple[int, int] | None = None
        if ranks.rank() == 0:
            rows = [row for row in read_rows(file) if row["step"] <= step]
            # Version 1 gave the final score a row of its own, in the column of the others.
            rows = [
                row for last, row in pairwise([{}, *rows]) if row["step"] != last.get("step") or "loss" in row
            ]
            # The run goes on, so what was final is no longer.
            self._rewrite([{key: row[key] for key in row if not key.startswith("final_")} for row in rows])

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning reports a step's training and validation metrics apart, and they share a row.
        earlier = self._last if self._last.get("step") == step else {}
        row = earlier | {"step": step, **{key: value for key, value in metrics.items() if key != "epoch"}}
        # An editor or a spreadsheet may have saved it meanwhile, in a layout of its own.
        if row.keys() - set(self.columns) or self._version() != self._written:
            self._rewrite([*(each for each in self._rows() if each["step"] != step), row])
            return
        require_locks()
        with self.file.open("rb+") as file:
            file.seek(-len(self._line(earlier)) if earlier else 0, os.SEEK_END)
            file.write(self._line(row))
            file.truncate()
        self._last, self._written = row, self._version()

    def _rows(self) -> list[dict[str, float]]:
        try:
            return read_rows(self.file)
        except BLTError as error:  # No reason to stop training.
            aside = self.file.rename(self.file.with_stem(f"metrics-{uuid.uuid4().hex[:4]}"))
            log.warning(f"Warning: {first_line(error)} It is now {aside.name}, and a new one begins.")
            return []

    def _version(self) -> tuple[int, int] | None:
        return ((status := self.file.stat()).st_size, status.st_mtime_ns) if self.file.exists() else None

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    def _line(self, row: Mapping[str, Any]) -> bytes:
        csv.DictWriter(line := io.StringIO(), self.columns).writerow(row)
        return line.getvalue().encode()

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self.columns = list(dict.fromkeys(["step", *(column for row in rows for column in row)]))
        self._last = rows[-1] if rows else {}
        with atomic_file(self.file) as draft:
            draft.write_bytes(b"".join(map(self._line, [{name: name for name in self.columns}, *rows])))
        self._written = self._version()


def open_loggers(config: RunConfig, run_id: str, step: int) -> list[Logger]:
    loggers: list[Logger] = [CSVLog(config.run_dir / "metrics.csv", step)]
    if config.logger.name == "wandb":
        online = os.environ.get("WANDB_MODE", "online") == "online" and _has_wandb_key()
        wandb = WandbRun(
            name="/".join(config.run_dir.parts[-2:]),
            save_dir=config.run_dir,
            id=run_id,
            offline=not online,
            project=config.logger.project,
            entity=config.logger.entity,
            group=config.logger.group or (config.sweep_dir and config.sweep_dir.name),
            job_type=config.stage,
        )
        loggers.append(wandb)
    if config.logger.name == "tensorboard":
        # The same folder after a resume, where TensorBoard drops the steps that are run again.
        loggers.append(
            TensorBoardLogger(config.run_dir, "tensorboard", "", default_hp_metric=False, purge_step=step + 1)
        )
    return loggers


def log_sample(logger: Logger, index: int, text: str, picture: Path | None, step: int) -> None:
    """Lightning has no common interface for text and pictures."""
    with survived(logger):
        if isinstance(logger, WandbLogger):
            logger.log_text(f"sample/{index}", ["text"], [[text]], step=step)
            if picture:
                logger.log_image(f"patches/{index}", [str(picture)], step)
        elif isinstance(logger, TensorBoardLogger):
            from matplotlib.image import imread

            # Indented, since TensorBoard would read the text as Markdown.
            logger.experiment.add_text(
                f"sample/{index}", textwrap.indent(printable(text), "    ", lambda _: True), step
            )
            if picture:
                logger.experiment.add_image(f"patches/{index}", imread(picture), step, dataformats="HWC")


def check_installed(config: RunConfig) -> None:
    require(
        config.logger.name != "tensorboard" or find_spec("tensorboard"),
        'logger=tensorboard needs TensorBoard. In the checkout, run: pip install ".[tensorboard]"',
    )


def _has_wandb_key() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return any(host in os.environ.get("WANDB_BASE_URL", "api.wandb.ai") for host in hosts)
