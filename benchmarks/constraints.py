"""What a constraint costs: bytes per second under each, over those of free text.

python benchmarks/constraints.py MODEL

`regex_any_text` writes just what free requests do. The others write other text, with other patches.
"""

import time
from operator import truediv
from statistics import median

from harness import parser, report

import blt
from blt.generation.constraints import Constraint

SIZE, ROUNDS = 400, 25
WORDS = {"type": "string", "minLength": 60, "maxLength": 80}
RECORD = {
    "type": "object",
    "properties": {"name": WORDS, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "free": {},
    "regex_any_text": {"regex": "(?s).*"},
    "regex_words": {"regex": "([a-z]{1,9}[ ,.])+"},
    "json_schema": {"json_schema": {"type": "array", "items": RECORD, "minItems": 9}},
}


def seconds_in_constraints():
    """A list that gets the time of each call to the constraint from now on."""
    times = []

    def timed(method):
        def call(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            times.append(time.perf_counter() - start)
            return result

        return call

    for name in ("__init__", "add", "biases"):
        setattr(Constraint, name, timed(getattr(Constraint, name)))
    return times


def main():
    options = parser(__doc__)
    options.add_argument("model")
    arguments = options.parse_args()
    lm, results = blt.load(arguments.model, device=arguments.device), {}
    times = seconds_in_constraints()
    for rows in (1, 8):
        seconds, own, patches = ({name: [] for name in CONSTRAINTS} for _ in range(3))
        for seed in range(ROUNDS + 1):
            for name, constraint in CONSTRAINTS.items():
                start = time.perf_counter()
                done = lm.complete(["def "] * rows, SIZE, seed=seed, allow_eos=False, **constraint)
                if seed:  # The first round compiles the grammars.
                    seconds[name].append(time.perf_counter() - start)
                    own[name].append(sum(times))
                    patches[name].append(sum(len(lm.patches(each.text)) for each in done))
                times.clear()
                assert all(each.new_bytes == SIZE for each in done)
        results[f"{rows} at once"] = {
            name: {
                "speed": median(map(truediv, seconds["free"], seconds[name])),
                "own_share": sum(own[name]) / sum(seconds[name]),
                "patches": sum(patches[name]) / sum(patches["free"]),
            }
            for name in CONSTRAINTS
        }
    report(results, arguments)


if __name__ == "__main__":
    main()
