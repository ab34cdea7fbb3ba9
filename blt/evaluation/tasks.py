"""Runs tasks through lm-evaluation-harness, clean or noised."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from blt.errors import BLTError, first_line, require
from blt.evaluation.noise import Noise
from blt.evaluation.task_files import TaskFile, read_task_files
from blt.inference.language_model import LanguageModel


@dataclass(frozen=True)
class TaskChoice:
    task: str  # A name that the harness knows, or a local file or folder.
    num_fewshot: int | None = None

    def __post_init__(self) -> None:
        require((self.num_fewshot or 0) >= 0, "num_fewshot cannot be negative")


class Tasks:
    """Loaded up front, so that a bad task is refused before the model is read."""

    def __init__(self, choices: Sequence[TaskChoice], run_code: bool) -> None:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise BLTError('Tasks need lm-eval. In the checkout, run: pip install ".[eval]"') from None
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        if run_code:
            os.environ["HF_ALLOW_CODE_EVAL"] = "1"
        self.run_code = run_code
        self.chances: dict[str, float | None] = {}
        self.loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}, "group_map": {}}
        names = [choice.task for choice in choices if not Path(choice.task).exists()]
        for name in names:
            require(
                "/" not in name and not name.endswith((".jsonl", ".tsv", ".yaml")),
                f"No such task file: {name}",
            )
        # Indexing the harness's own tasks takes several seconds.
        self.manager = TaskManager(include_defaults=bool(names))
        for name in names:
            entry = self.manager.task_index.get(name)
            require(entry, f"{name} is neither a task of lm-eval nor a file.")
            self._check_opt_in(name, (entry.cfg or {}).get("unsafe_code"))
        for choice in choices:
            self._add(choice)

    def run(self, lm: LanguageModel, noise: Noise | None, limit: int | None) -> dict[str, dict[str, Any]]:
        """Each task's metrics, with its number of items and the score of a random guess."""
        from lm_eval.evaluator import evaluate

        from blt.evaluation.harness import HarnessModel

        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(0)
        report = evaluate(
            HarnessModel(lm, noise=noise),
            self.loaded,
            limit=limit,
            bootstrap_iters=1000,
            log_samples=False,
            confirm_run_unsafe_code=self.run_code,
        )
        return {
            name: {
                key.removesuffix(",none"): float(value)
                for key, value in metrics.items()
                if "," in key and not isinstance(value, str)
            }
            | self._items_and_chance(name)
            for name, metrics in report["results"].items()
        }

    def _items_and_chance(self, name: str) -> dict[str, Any]:
        if (task := self.loaded["tasks"].get(name)) is None:  # A group.
            return {}
        requests = Counter(instance.doc_id for instance in task.instances).values()
        has_choices = task.OUTPUT_TYPE == "multiple_choice"
        return {
            "items": len(requests),
            "chance": mean(1 / n for n in requests) if has_choices else self.chances.get(name),
        }

    def _add(self, choice: TaskChoice) -> None:
        path = Path(choice.task)
        files = read_task_files(path) if path.exists() and path.suffix not in (".yaml", ".yml") else []
        for file in files:
            require(
                (choice.num_fewshot or 0) < len(file.items),
                f"num_fewshot={choice.num_fewshot} needs more items than the {len(file.items)} of {file.name}.",
            )
        self.chances |= {file.name: file.chance for file in files}
        try:
            loaded = self.manager.load([_as_task(file) for file in files] or [choice.task])
        except Exception as error:  # The harness, datasets and the HTTP client share no base class.
            raise BLTError(f"Cannot load the task {choice.task}: {first_line(error)}") from None
        for name, task in loaded["tasks"].items():
            require(name not in self.loaded["tasks"], f"Two tasks are named {name}.")
            self._check_opt_in(name, getattr(task, "UNSAFE_CODE", False))
            shots = task.get_config("num_fewshot") if choice.num_fewshot is None else choice.num_fewshot
            task.set_config("num_fewshot", shots or 0)
        for key, found in loaded.items():
            self.loaded[key] |= found

    def _check_opt_in(self, name: str, runs_code: object) -> None:
        require(
            self.run_code or not runs_code,
            f"{name} runs the code that the model writes. To allow that, in a sandbox, add run_code=true.",
        )


def _as_task(file: TaskFile) -> Any:
    import datasets
    from lm_eval.api.task import ConfigurableTask

    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(file.items))
    config = {
        "task": file.name,
        "custom_dataset": lambda **_: splits,
        "test_split": "test",
        "fewshot_split": "test",
    }
    return ConfigurableTask(config=config | file.settings)
