"""The parts of `make gpu`, the most valuable first."""

import json
import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from gpu_test_log import outcomes

ROOT = Path(__file__).parents[1]
Command = list[str | Path]


@dataclass(frozen=True)
class Part(ABC):
    name: str
    top: Path  # The queue's folder.

    least_seconds: ClassVar[int] = 60  # With less time left, it is not worth starting.

    @property
    def folder(self) -> Path:
        return self.top / self.name

    @abstractmethod
    def commands(self) -> list[Command]: ...

    @abstractmethod
    def result(self) -> dict[str, Any]:
        """So far. Whatever is under "failed" makes the part fail."""

    def progress(self) -> object:
        """Changes when work is done that a restart will keep."""
        return None

    def reopen(self) -> None:  # noqa: B027
        """Before a part that has ended runs again."""


@dataclass(frozen=True)
class Tests(Part):
    files: list[Path]
    options: list[str]

    @property
    def log(self) -> Path:
        return self.folder / "outcomes.jsonl"

    def commands(self) -> list[Command]:
        pytest = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "gpu_test_log"]
        return [[*pytest, f"--outcomes={self.log}", *self.options, *self.files]]

    def result(self) -> dict[str, Any]:
        found = outcomes(self.log)
        return {
            "counts": Counter(each["outcome"] for each in found.values()),
            **{
                kind: {test: each["details"] for test, each in found.items() if each["outcome"] == kind}
                for kind in ("failed", "skipped", "running")
            },
        }

    def progress(self) -> object:
        return sum(each["outcome"] != "running" for each in outcomes(self.log).values())

    def reopen(self) -> None:
        passed = [
            {"test": test, **each} for test, each in outcomes(self.log).items() if each["outcome"] == "passed"
        ]
        self.log.write_text("".join(f"{json.dumps(each)}\n" for each in passed))


@dataclass(frozen=True)
class Benchmark(Part):
    script: str
    options: str

    least_seconds: ClassVar[int] = 240

    @property
    def output(self) -> Path:
        return self.folder / "result.json"

    def commands(self) -> list[Command]:
        script = ROOT / "benchmarks" / f"{self.script}.py"
        return [[sys.executable, script, "--device=cuda", f"--output={self.output}", *self.options.split()]]

    def result(self) -> dict[str, Any]:
        return json.loads(self.output.read_text()) if self.output.exists() else {}

    def reopen(self) -> None:
        self.output.unlink(missing_ok=True)


@dataclass(frozen=True)
class Study(Part):
    experiment: str
    keys: list[str]

    least_seconds: ClassVar[int] = 120

    def commands(self) -> list[Command]:
        runs, blt = self.folder / "runs", [sys.executable, "-m", "blt"]
        places = [f"run_dir={runs}", f"cache_dir={self.top / 'cache'}"]
        keys = [f"experiment={self.experiment}", "trainer.accelerator=cuda", "trainer.progress_bar=false"]
        return [
            [*blt, "train", *keys, *places, *self.keys],
            [*blt, "report", f"runs={runs}", f"output={self.folder / 'report'}"],
        ]

    def result(self) -> dict[str, Any]:
        runs = {}
        for file in sorted(self.folder.glob("runs/**/metrics.json")):
            config = json.loads(file.with_name("run.json").read_text())["config"]
            swept = [each for each in config["overrides"] if each.startswith(("arm=", "study.point="))]
            runs[" ".join([str(file.parent.relative_to(self.folder)), *swept])] = json.loads(file.read_text())
        return {"runs": runs}

    def progress(self) -> object:
        kept = ("runs/**/metrics.json", "runs/**/step_*.ckpt")
        return sorted(file for pattern in kept for file in self.folder.glob(pattern))


def all_parts(top: Path, corpus: str, toy: bool) -> list[Part]:
    """At toy size, each takes seconds on the simulated GPU."""
    return [*_tests(top, toy), *_benchmarks(top, toy), *_studies(top, corpus, toy)]


def _tests(top: Path, toy: bool) -> list[Part]:
    # Only these are collected, since the others import packages that the machine need not have.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    groups = {"training": ("gpu", "training"), "generation": ("inference",)}
    by_part: dict[str, list[Path]] = {"models": [], **{name: [] for name in groups}}
    for file in files:
        by_part[
            next((name for name, folders in groups.items() if file.parent.name in folders), "models")
        ].append(file)
    options = ["--first=2"] if toy else [f"--numprocesses={min((os.cpu_count() or 1) // 2, 6)}"]
    return [Tests(f"tests_{name}", top, files, options) for name, files in by_part.items()]


def _benchmarks(top: Path, toy: bool) -> list[Part]:
    of_toys = {
        "utilisation": "--models blt_smoke --keys trainer.batch_bytes=256 trainer.workers=0",
        "engine": "--preset experiment=smoke --new-bytes 16",
        "entropy_precision": "--model entropy_smoke --steps 2 --positions 256",
    }
    fastest = "cuda_graphs cuda_graphs+compile"
    parts = {
        "utilisation_compiled": ("utilisation", "--models blt_base --ways compiled"),
        "utilisation_plain": ("utilisation", "--models blt_base --ways plain"),
        "generation_one_sequence": ("engine", f"--parts small --modes eager {fastest}"),
        "generation_batches": ("engine", "--parts batching --modes eager cuda_graphs"),
        "generation_1b": ("engine", "--parts large --modes cuda_graphs"),
        "utilisation_1b": ("utilisation", "--models blt_1b --ways compiled"),
        "entropy_precision": ("entropy_precision", ""),
    }
    return [
        Benchmark(name, top, script, f"{options} {of_toys[script] * toy}")
        for name, (script, options) in parts.items()
    ]


def _studies(top: Path, corpus: str, toy: bool) -> list[Part]:
    of_a_toy = (
        "trainer.max_flops=null trainer.max_steps=2 trainer.batch_bytes=128 trainer.final_valid_bytes=256 "
        "trainer.valid_bytes=256 trainer.workers=0 model.context=128 optimizer=adamw control=null patcher=space "
        "model.ngrams.rows=101 model.latent.layers=1"
    )
    arms = {
        "boundaries": "blt_space,hnet_space",
        "scaling": "blt_space study.point=[1e15,32],[1e15,64] entropy.max_flops=null",
    }
    return [
        Study(
            f"study_{name}",
            top,
            f"gpu/{name}",
            [f"data.path={corpus}", *f"{of_a_toy} arm={own}".split() * toy],
        )
        for name, own in arms.items()
    ]
