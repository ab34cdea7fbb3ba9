"""Each second implementation beside the plain path: NumPy steps, shared prefixes, and imports without collections."""

import subprocess
import sys
from unittest import mock

import harness

import blt
from blt.generation import engine
from blt.models.base import Model
from blt.nn.numpy_twins import NoTwin

NEW, CHOICE, QUESTIONS = 64, 24, 16
IMPORT = "import importlib, blt.config.plugins as plugins; {}('blt.training.fit')"


def speed_over_plain(work, plain):
    times = harness.race({"fast": work, "plain": plain}, harness.CPU, repeats=3)
    return times["plain"] / times["fast"]


def numpy_steps(lm, data, requests):
    prompts = [data[start : start + 16] for start in range(0, 100 * requests, 100)]

    def work():
        lm.generate(prompts, NEW, seed=0, allow_eos=False)

    return speed_over_plain(
        work, mock.patch.object(engine, "NumpyBackend", mock.Mock(side_effect=NoTwin))(work)
    )


def shared_prefixes(lm, data, size):
    """Four choices for each question of `size` bytes."""
    documents = [
        blt.Document(data[start : start + size] + data[start + 500 + at :][:CHOICE], size)
        for start in range(0, 600 * QUESTIONS, 600)
        for at in range(0, 4 * CHOICE, CHOICE)
    ]

    def work():
        lm.score(documents)

    return speed_over_plain(work, mock.patch.object(Model, "shares_prefixes", False)(work))


def imports():
    """Of a whole process that imports what training needs."""
    return speed_over_plain(
        *(
            lambda how=how: subprocess.run([sys.executable, "-c", IMPORT.format(how)], check=True)
            for how in ("plugins.import_quickly", "importlib.import_module")
        )
    )


def main():
    arguments = harness.parser(__doc__).parse_args()
    data, results = harness.text(arguments.data, 2**15), {"imports": imports()}
    for preset in ("blt_tiny", "blt_small"):
        lm = blt.build(f"model={preset}", "patcher=space")
        results[preset] = {
            "numpy_steps": {f"{count}_requests": numpy_steps(lm, data, count) for count in (1, 8)},
            "shared_prefixes": {f"{size}_bytes": shared_prefixes(lm, data, size) for size in (160, 448)},
        }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
