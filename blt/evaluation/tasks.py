"""Runs tasks through lm-evaluation-harness, clean or noised.

Only the first rank holds the tasks, so that no cache or random state of another can change them.
"""

import io
import logging
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any, Self

import numpy as np
import torch

from blt.distributed import ranks
from blt.errors import BLTError, require
from blt.evaluation.noise import Noise
from blt.evaluation.task_files import TaskFile, named_apart, read_task_files
from blt.evaluation.yaml_tasks import load_yaml_task
from blt.inference.language_model import LanguageModel
from blt.models.base import Provenance

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class TaskChoice:
    task: str  # A name that the harness knows, or a local file or folder.
    num_fewshot: int | None = None

    def __post_init__(self) -> None:
        require((self.num_fewshot or 0) >= 0, "num_fewshot cannot be negative")


@dataclass(frozen=True)
class PromptForm:
    delimiter: str = " "  # Before an answer, in a local task.
    as_chat: bool = False

    @classmethod
    def for_model(cls, provenance: Provenance, choices: Sequence[TaskChoice]) -> Self:
        """A task of the harness keeps its own form, so that its scores compare with published ones."""
        as_chat = provenance.trained_on == "conversations" and all(map(_is_local, choices))
        return cls("" if as_chat or provenance.trained_on == "pairs" else " ", as_chat)


def _is_local(choice: TaskChoice) -> bool:
    path = Path(choice.task)
    return path.exists() and not (path.is_file() and path.suffix.lower() in (".yaml", ".yml"))


class Tasks:
    """Loaded up front, so that a bad task is refused before the model is read."""

    def __init__(
        self, choices: Sequence[TaskChoice], run_code: bool, form: PromptForm = PromptForm()
    ) -> None:
        require(find_spec("lm_eval"), 'Tasks need lm-eval. In the checkout, run: pip install ".[eval]"')
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        if run_code:
            os.environ["HF_ALLOW_CODE_EVAL"] = "1"
        self.run_code, self.label = run_code, ", ".join(choice.task for choice in choices)
        self.form = form
        self.chances: dict[str, float | None] = {}
        self.loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}, "group_map": {}}
        ranks.on_first(partial(self._load, choices))

    def _load(self, choices: Sequence[TaskChoice]) -> None:
        from lm_eval.tasks import TaskManager

        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        names = [choice.task for choice in choices if not Path(choice.task).exists()]
        for name in names:
            require(
                "/" not in name and not name.endswith((".jsonl", ".tsv", ".yaml", ".yml")),
                f"No such task file: {name}",
            )
        # Indexing the harness's own tasks takes several seconds.
        self.manager = TaskManager(include_defaults=bool(names))
        for name in names:
            entry = self.manager.task_index.get(name)
            require(entry, f"{name} is neither a task of lm-eval nor a file.")
            self._check_opt_in(name, (entry.cfg or {}).get("unsafe_code"))
        local = [
            read_task_files(Path(each.task), self.form.delimiter) if _is_local(each) else []
            for each in choices
        ]
        files = iter(named_apart([file for each in local for file in each]))
        for choice, own in zip(choices, local, strict=True):
            self._add(choice, [next(files) for _ in own])
        if self.form.as_chat:
            log.info("Questions are put in the model's chat template (apply_chat_template=true).")
        elif any(local):
            log.info(f"In local tasks, an answer follows {self.form.delimiter!r} (target_delimiter).")

    def run(self, lm: LanguageModel, noise: Noise | None, limit: int | None, seed: int = 0) -> Scores:
        """Each task's metrics, with its number of items and the score of a random guess."""
        from blt.evaluation.harness import HarnessModel

        model = HarnessModel(lm, noise=noise, seed=seed)
        return model.led_by_first(partial(self.scores_of, model, limit))

    def scores_of(self, model: Any, limit: int | None) -> Scores:
        """For any model of the harness."""
        from lm_eval.evaluator import evaluate

        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(0)
        with _in_the_harness(f"Cannot score {self.label}"):
            options = {
                "bootstrap_iters": 1000,
                "log_samples": False,
                "apply_chat_template": self.form.as_chat,
                "fewshot_as_multiturn": self.form.as_chat,
                "confirm_run_unsafe_code": self.run_code,
            }
            report = evaluate(model, self.loaded, limit=limit, **options)
            scores = {
                name: {
                    key.removesuffix(",none"): float(value)
                    for key, value in metrics.items()
                    if "," in key and not isinstance(value, str)
                }
                for name, metrics in report["results"].items()
            }
        for name, task in self.loaded["tasks"].items():
            require(scores.get(name), f"No metric of {name} applies to its output_type, {task.OUTPUT_TYPE}.")
        return {name: metrics | self._items_and_chance(name) for name, metrics in scores.items()}

    def _items_and_chance(self, name: str) -> dict[str, Any]:
        if (task := self.loaded["tasks"].get(name)) is None:  # A group.
            return {}
        requests = Counter(instance.doc_id for instance in task.instances).values()
        has_choices = task.OUTPUT_TYPE == "multiple_choice"
        return {
            "items": len(requests),
            "chance": mean(1 / n for n in requests) if has_choices else self.chances.get(name),
        }

    def _add(self, choice: TaskChoice, files: list[TaskFile]) -> None:
        path = Path(choice.task)
        is_yaml = path.exists() and not files
        for file in files:
            require(
                (choice.num_fewshot or 0) < len(file.items),
                f"num_fewshot={choice.num_fewshot} needs more items than the {len(file.items)} of {file.name}.",
            )
        self.chances |= {file.name: file.chance for file in files}
        with _in_the_harness(f"Cannot load the task {choice.task}"):
            specs = [_as_task(file) for file in files] or [choice.task]
            loaded = load_yaml_task(path) if is_yaml else self.manager.load(specs)
        for name, task in loaded["tasks"].items():
            require(name not in self.loaded["tasks"], f"Two tasks are named {name}.")
            self._check_opt_in(name, getattr(task, "UNSAFE_CODE", False))
            shots = task.get_config("num_fewshot") if choice.num_fewshot is None else choice.num_fewshot
            task.set_config("num_fewshot", shots or 0)
            if shots and hasattr(task, "sampler"):
                OtherItems(task)
        for key, found in loaded.items():
            self.loaded[key] |= found

    def _check_opt_in(self, name: str, runs_code: object) -> None:
        require(
            self.run_code or not runs_code,
            f"{name} runs the code that the model writes. To allow that, in a sandbox, add run_code=true.",
        )


@contextmanager
def _in_the_harness(failure: str) -> Iterator[None]:
    """Seeded as `simple_evaluate` is, and with whatever a task raises as an error that says what failed."""
    states = random.getstate(), np.random.get_state()
    # The harness draws its bars on any stream.
    with (
        torch.random.fork_rng(devices=[]),
        redirect_stderr(sys.stderr if ranks.draws_bars() else io.StringIO()),
    ):
        random.seed(0)
        np.random.seed(1234)
        torch.default_generator.manual_seed(1234)
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The harness, datasets, Jinja and the HTTP client share no base class.
            raise BLTError(f"{failure}: {_cause(error)}") from None
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())[:400]
    if isinstance(error, BLTError):
        return text
    if isinstance(error, KeyError) and " " not in text:
        return f"it names a split, column or setting {text} that does not exist."
    if isinstance(error, IndexError):
        return f"an answer's number is beyond its choices, or a split or choice is empty ({text})."
    return f"{type(error).__name__}: {text}" + (f" ({_cause(error.__cause__)})" if error.__cause__ else "")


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


class OtherItems:
    """Stands in for a task's sampler. It leaves a draw as it is, unless that holds the item."""

    def __init__(self, task: Any) -> None:
        self.task, self.sampler, self.build_context = task, task.sampler, task.fewshot_context
        self.item: dict[str, Any] = {}
        task.sampler, task.fewshot_context = self, self._context

    def _context(self, doc: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        self.item = doc
        return self.build_context(doc, *arguments, **options)

    def set_rnd(self, seed: int) -> None:
        self.sampler.set_rnd(seed)

    def sample(self, n: int, **options: Any) -> Any:
        own = self._question(self.item, self.task.config)
        if n < len(self.sampler.df):
            drawn = self.sampler.sample(n=n, **options)
            if all(
                each != self.item and self._question(each, self.task.fewshot_cfg) != own for each in drawn
            ):
                return drawn
        others = [each for each, question in self._pool if each != self.item and question != own]
        require(
            len(others) >= n,
            f"num_fewshot={n} needs more examples than {self.task.config.task} has: {len(others)}, besides the item.",
        )
        return copy(self.sampler).replace_df(others).sample(n=n)

    @cached_property
    def _pool(self) -> list[tuple[dict[str, Any], object]]:
        return [(each, self._question(each, self.task.fewshot_cfg)) for each in self.sampler.df]

    def _question(self, item: dict[str, Any], templates: Any) -> object:
        """The question and its answer: the same for a copy with another id, case or wrong choices."""
        text = self.task.doc_to_text(item, templates.doc_to_text)
        target = self.task.doc_to_target(item, templates.doc_to_target)
        choices = self.task.doc_to_choice(item, templates.doc_to_choice) if templates.doc_to_choice else []
        # Either may be the number of a choice.
        return [
            str(choices[each] if isinstance(each, int) and each in range(len(choices)) else each)
            .strip()
            .casefold()
            for each in (text, target)
        ]
