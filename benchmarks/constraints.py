"""What a constraint costs: bytes per second under each, over those of free text.

python benchmarks/constraints.py MODEL

`regex_any_text` writes just what free requests do. The others write other text, with other patches.
"""

import time

from harness import parser, report

import blt
from blt.generation.constraints import Constraint

SIZE = 400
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
    for rows, rounds in ((1, 12), (8, 6)):
        seconds, own, patches = (dict.fromkeys(CONSTRAINTS, 0.0) for _ in range(3))
        for seed in range(rounds + 1):  # The first round compiles the grammars.
            for name, constraint in CONSTRAINTS.items():
                start = time.perf_counter()
                done = lm.complete(["def "] * rows, SIZE, seed=seed, allow_eos=False, **constraint)
                seconds[name] += (time.perf_counter() - start) * bool(seed)
                own[name] += sum(times) * bool(seed)
                times.clear()
                patches[name] += sum(len(lm.patches(each.text)) for each in done)
                assert all(each.new_bytes == SIZE for each in done)
        results[f"{rows} at once"] = {
            name: {
                "speed": seconds["free"] / seconds[name],
                "own_share": own[name] / seconds[name],
                "patches": patches[name] / patches["free"],
            }
            for name in CONSTRAINTS
        }
    report(results, arguments)


if __name__ == "__main__":
    main()
