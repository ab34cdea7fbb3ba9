"""Each second implementation beside the plain path: NumPy steps in generation, and shared prefixes in scoring."""

from unittest import mock

import harness

import blt
from blt.generation import engine
from blt.models.base import Model
from blt.nn.numpy_twins import NoTwin

NEW, CONTEXT, CHOICE, QUESTIONS = 128, 160, 24, 32


def untrained(preset):
    lm = blt.build(f"model={preset}", "patcher=space")
    return blt.LanguageModel(lm.model.eval(), lm.patcher)


def without(target, name, replacement, work):
    def run():
        with mock.patch.object(target, name, replacement):
            work()

    return run


def speed_over_plain(work, plain, repeats):
    times = harness.race({"fast": work, "plain": plain}, harness.CPU, repeats)
    return times["plain"] / times["fast"]


def numpy_steps(lm, data, rows):
    prompts = [data[start : start + 16] for start in range(0, 100 * rows, 100)]

    def work():
        lm.generate(prompts, NEW, seed=0, allow_eos=False)

    return speed_over_plain(work, without(engine, "NumpyBackend", mock.Mock(side_effect=NoTwin), work), 5)


def shared_prefixes(lm, data, context):
    """Four choices for each question, as in ARC."""
    documents = [
        blt.Document(
            data[start : start + context] + data[start + 500 + at : start + 500 + at + CHOICE], context
        )
        for start in range(0, 600 * QUESTIONS, 600)
        for at in range(0, 4 * CHOICE, CHOICE)
    ]

    def work():
        lm.score(documents)

    return speed_over_plain(work, without(Model, "shares_prefixes", False, work), 3)


def main():
    arguments = harness.parser(__doc__).parse_args()
    data, results = harness.text(arguments.data, 2**15), {}
    for preset in ("blt_tiny", "blt_small", "blt_base"):
        lm = untrained(preset)
        results[preset] = {
            "numpy_steps": {f"{rows}_rows": numpy_steps(lm, data, rows) for rows in (1, 8)},
        }
        if preset != "blt_base":
            results[preset]["shared_prefixes"] = {
                f"{c}_bytes": shared_prefixes(lm, data, c) for c in (CONTEXT, 448)
            }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
