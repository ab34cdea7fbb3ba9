"""Writes spelling exercises in the form of the CUTE tasks on characters, from words that none of its files holds."""

import argparse
import json
import random
import re
import string
from collections.abc import Iterator
from pathlib import Path

import harness

from blt.evaluation.task_files import TEMPLATES

SHARES = {"spell": 4, "spell_inverse": 4} | dict.fromkeys(
    ("contains_char", "ins_char", "del_char", "sub_char", "swap_char"), 1
)


def solved(task: str, word: str, rng: random.Random) -> tuple[str, ...]:
    """The inputs, then the label."""
    own, second = rng.sample(sorted(set(word)), 2)
    other = rng.choice([each for each in string.ascii_lowercase if each not in word])
    return {
        "spell": (word, " ".join(word)),
        "spell_inverse": (" ".join(word), word),
        "contains_char": rng.choice([(own, word, "Yes"), (other, word, "No")]),
        "ins_char": (other, own, word, word.replace(own, own + other)),
        "del_char": (own, word, word.replace(own, "")),
        "sub_char": (own, other, word, word.replace(own, other)),
        "swap_char": (own, second, word, word.translate(str.maketrans(own + second, second + own))),
    }[task]


def documents(words: list[str], tested: set[str], rng: random.Random) -> Iterator[str]:
    """A few exercises of one task. Half of the words are random letters, which can only be copied."""

    def word() -> str:
        made_up = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))
        chosen = rng.choice([rng.choice(words), made_up])
        return chosen if chosen not in tested and len(set(chosen)) > 1 else word()

    while True:
        (task,) = rng.choices([*SHARES], [*SHARES.values()])
        items = (solved(task, word(), rng) for _ in range(rng.randint(4, 12)))
        yield "".join(
            f'{TEMPLATES[task].question.format(*each[:-1])}\nAnswer: "{each[-1]}"\n\n' for each in items
        )


def words_in(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+", text.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cute", type=Path, help="the folder of CUTE's files")
    parser.add_argument("output", type=Path, help="a JSONL file")
    parser.add_argument("--data", help="the text that the words come from; by default the built-in corpus")
    parser.add_argument("--bytes", type=int, default=400_000, help="to write, and to read words from")
    arguments = parser.parse_args()
    tested = words_in(" ".join(file.read_text() for file in arguments.cute.glob("*.tsv")))
    if not tested:
        raise SystemExit(f"{arguments.cute} holds no .tsv file.")
    known = words_in(harness.text(arguments.data, arguments.bytes).decode(errors="ignore"))
    words, size = sorted(each for each in known if 3 <= len(each) <= 8), 0
    with arguments.output.open("w") as file:
        for document in documents(words, tested, random.Random(0)):
            print(json.dumps({"text": document}), file=file)
            if (size := size + len(document)) >= arguments.bytes:
                break


if __name__ == "__main__":
    main()
