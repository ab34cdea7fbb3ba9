"""Gives each architecture the same search: one setting at a time, until neither neighbour of any is better.

Runs are scored on text held out of the training file. Finished ones are found again, so the search can be resumed.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import blt
from blt.io.console import print_table
from blt.training.run_folder import Run

Point = dict[str, float]

LADDERS: dict[str, Sequence[float]] = {
    "width": (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024),
    "depth": (1, 2, 3, 4, 6, 8, 12, 16),
    "vocabulary": (256, 512, 1024, 2048, 4096, 8192, 16384, 32768),
    "patch_size": (2, 3, 4.5, 6, 8, 12),
    "rate": (0.125, 0.25, 0.5, 1, 2, 4, 8),
}
# Of bits per byte. A smaller gain is not worth the runs that a move would bring.
LEAST_GAIN = 0.003

_FLAT = "model.width={width} model.layers={depth}"
_TOKENS = _FLAT + " model.vocab_size={vocabulary}"
_PATCHED = (
    "model.encoder.width={width} model.latent.width=${{times:2,{width}}} model.latent.layers={depth} "
    "patcher.patch_size={patch_size}"
)
_TABLES = " optimizer.sparse_hash_updates=true"


@dataclass(frozen=True)
class Space:
    keys: str
    start: Point


SPACES = {
    "token": Space("model=token_tiny " + _TOKENS, {"width": 48, "depth": 2, "vocabulary": 2048, "rate": 1}),
    "token_ngrams": Space(
        "model=token_ngrams_tiny " + _TOKENS + _TABLES,
        {"width": 32, "depth": 1, "vocabulary": 2048, "rate": 2},
    ),
    "blt": Space(
        "model=blt_tiny entropy.max_flops='${{times:0.05,${{trainer.max_flops}}}}' " + _PATCHED + _TABLES,
        {"width": 32, "depth": 1, "patch_size": 6, "rate": 1},
    ),
    "hnet": Space("model=hnet_tiny " + _PATCHED, {"width": 32, "depth": 1, "patch_size": 6, "rate": 0.5}),
}


def neighbours(point: Point, name: str) -> list[Point]:
    ladder, at = LADDERS[name], LADDERS[name].index(point[name])
    return [point | {name: ladder[index]} for index in (at - 1, at + 1) if 0 <= index < len(ladder)]


def descend(start: Point, score: Callable[[Point], float]) -> Point:
    best, before = start, None
    while best != before:
        before = best
        for name in start:
            while better := next(
                (each for each in neighbours(best, name) if score(each) < score(best) - LEAST_GAIN), None
            ):
                best = better
    return best


def tune(arm: str, shared: Sequence[str], folder: Path) -> list[object]:
    def score(point: Point) -> float:
        run = Run(folder / arm / "_".join(f"{name}={value}" for name, value in point.items()))
        run = next((each for each in (run, Run(run.folder / "blt")) if each.is_finished), run)
        if not run.is_finished:
            rates = [f"optimizer.muon_lr={0.02 * point['rate']}", f"optimizer.lr={3e-3 * point['rate']}"]
            run = blt.train(
                *shared, *SPACES[arm].keys.format(**point).split(), *rates, f"run_dir={run.folder}"
            )
        return float(run.metrics["valid_bpb"])

    best = descend(SPACES[arm].start, score)

    def around(name: str) -> str:
        losses = (f"{each[name]}: {score(each) - score(best):+.3f}" for each in neighbours(best, name))
        return f"{name} {best[name]} ({', '.join(losses)})"

    return [arm, score(best), len(list((folder / arm).iterdir())), "; ".join(map(around, best))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="for every run, such as data.path=FILE")
    parser.add_argument("--arms", nargs="+", choices=SPACES, default=list(SPACES))
    parser.add_argument("--runs", type=Path, default=Path("outputs/tuning"))
    arguments = parser.parse_args()
    shared = ["experiment=cpu/base", "trainer.max_flops=1e12", "trainer.progress_bar=false", *arguments.keys]
    rows = [tune(arm, shared, arguments.runs) for arm in arguments.arms]
    print_table(("arm", "bits per byte", "runs", "the best, and what its neighbours lose"), rows)


if __name__ == "__main__":
    main()
