"""Converted models beside their teacher: how often each finishes a word that the prompt cuts, and how fast it runs."""

import random
import re
from collections.abc import Iterator
from functools import partial

import harness

import blt

CONTEXT = 200  # Bytes before the cut word.


def cut_words(text: bytes, count: int) -> Iterator[tuple[bytes, bytes]]:
    """Prompts that end anywhere inside a word, each with the rest of that word."""
    rng = random.Random(0)
    words = [
        each for each in re.finditer(rb"(?<= )[A-Za-z]{2,}(?=[ ,.;:!?])", text) if each.start() > CONTEXT
    ]
    for word in rng.sample(words, count):
        start = text.index(b" ", word.start() - CONTEXT) + 1
        cut = rng.randrange(word.start() + 1, word.end())
        yield text[start:cut], text[cut : word.end()]


def share_finished(lm: blt.LanguageModel, items: list[tuple[bytes, bytes]]) -> float:
    longest = max(len(rest) for _, rest in items) + 1
    options = {"temperature": 0, "stop": [b" ", b",", b".", b"\n"]}
    outputs = lm.generate([prompt for prompt, _ in items], longest, **options)
    words = (re.split(rb"[^A-Za-z]", output)[0] for output in outputs)
    return sum(word == rest for word, (_, rest) in zip(words, items, strict=True)) / len(items)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="+", help="the teacher, and then the converted models")
    parser.add_argument("--prompts", type=int, default=500, help="cut prompts; 0 for none")
    parser.add_argument("--bytes", type=int, default=400_000, help="of the data to draw prompts from")
    parser.add_argument("--repeats", type=int, default=7, help="of each timing; 0 for none")
    arguments = parser.parse_args()
    models = {name: blt.load(name, device=arguments.device) for name in arguments.models}
    text, results = harness.text(arguments.data, arguments.bytes), {name: {} for name in models}
    if items := [*cut_words(text, arguments.prompts)]:
        for name, lm in models.items():
            results[name]["words_finished"] = share_finished(lm, items)

    def sample(lm: blt.LanguageModel, seeds: Iterator[int]) -> None:
        lm.generate(text[:100].rpartition(b" ")[0], 400, seed=next(seeds), allow_eos=False)

    jobs = {
        "generated": (400, lambda lm: partial(sample, lm, iter(range(100)))),
        "scored": (2000, lambda lm: partial(lm.log_probs, text[:2000])),
    }
    for verb, (size, job) in jobs.items() if arguments.repeats else ():
        times = harness.race(
            {name: job(lm) for name, lm in models.items()}, arguments.device, arguments.repeats
        )
        for name, seconds in times.items():
            results[name][f"{verb}_bytes_per_second"] = size / seconds
            results[name][f"{verb}_over_teacher"] = times[arguments.models[0]] / seconds
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
