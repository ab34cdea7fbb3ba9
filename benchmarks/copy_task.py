"""The positive control for patch boundaries: a task that only a well-placed boundary can solve.

python benchmarks/copy_task.py data/copy.jsonl                        # writes the training text
python benchmarks/copy_task.py data/copy.jsonl --runs outputs/control # scores the runs of experiment=cpu/control

A letter must be repeated ten bytes later. The local layers see only seven, so it must pass through the latent model,
and for that a patch must end between the two. The only marks stand before each of them, so `patcher=space` cuts there.
"""

import argparse
import json
import random
import statistics
import string
import sys
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

from torch import Tensor

import blt
from blt.batch import BYTE_OFFSET
from blt.io.console import print_table
from blt.training.run_folder import runs_under

# Their lengths differ, so that a stride meets the letter in every place.
OPENINGS = (
    "nowlookcloselyatthenextletter",
    "hereisanotherletter",
    "keepthisoneinyourmindforawhile",
    "thelettertocopyisthisone",
)
BETWEEN = "sorepeat="


class AtLetters(blt.Patcher):
    forgets_finished_patches = True

    def cut(self, batch: blt.Batch) -> Tensor:
        return (batch.inputs >= ord("A") + BYTE_OFFSET) & (batch.inputs <= ord("Z") + BYTE_OFFSET)


def text(rng: random.Random, records: int) -> str:
    letters = rng.choices(string.ascii_uppercase, k=records)
    return "".join(f"{rng.choice(OPENINGS)}:{letter}{BETWEEN}{letter}" for letter in letters)


def scores(lm: blt.LanguageModel, texts: list[str]) -> tuple[float, float]:
    """The share of last letters that it gets right, and of those with a patch end since the letter was shown."""
    right = [
        is_best for _, is_best in lm.score([blt.Document(each.encode(), len(each) - 1) for each in texts])
    ]
    ends = ({len(each) - end for end in accumulate(map(len, lm.patches(each)))} for each in texts)
    return statistics.fmean(right), statistics.fmean(
        not each.isdisjoint(range(1, len(BETWEEN) + 2)) for each in ends
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--items", type=int, default=500)
    arguments = parser.parse_args()
    if not arguments.runs:
        rng = random.Random(0)
        arguments.file.parent.mkdir(parents=True, exist_ok=True)
        with arguments.file.open("x") as stream:
            stream.writelines(json.dumps({"text": text(rng, 6)}) + "\n" for _ in range(10_000))
        return
    sys.path.append(str(Path(__file__).parents[1]))  # One arm's patcher is in this file.
    rng, arms = random.Random(1), defaultdict(list)
    texts = [text(rng, rng.randint(2, 6)) for _ in range(arguments.items)]
    for run in runs_under(arguments.runs):
        config = run.record["config"]
        if run.is_finished and config["stage"] == "blt":
            arm = next(each for each in config["overrides"] if each.startswith("arm=")).removeprefix("arm=")
            arms[arm].append((*scores(run.load(trust_code=True), texts), run.metrics["valid_patch_size"]))
    means = {arm: [*map(statistics.fmean, zip(*runs, strict=True))] for arm, runs in arms.items()}
    low, high = means["strided"][0], means["placed"][0]
    rows = [
        (arm, right, " ".join(f"{each[0]:.2f}" for each in arms[arm]), (right - low) / (high - low), *rest)
        for arm, (right, *rest) in means.items()
    ]
    print_table(("arm", "exact match", "by seed", "share of the gain", "has a boundary", "patch size"), rows)


if __name__ == "__main__":
    main()
