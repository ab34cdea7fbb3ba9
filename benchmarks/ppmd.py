"""The bits per byte that PPMd spends on a validation text once it has compressed the training text."""

import argparse
import tempfile
from pathlib import Path

import pyppmd

from blt.data.build import StoreBuilder
from blt.data.config import Source


def text_of(path: str) -> bytes:
    with tempfile.TemporaryDirectory() as cache:
        store = StoreBuilder(Path(cache), None).whole(Source(path=path))
        return b"".join(bytes(document.data) for document in store.sample(None, 2**30))


def primed_bits_per_byte(train: bytes, valid: bytes, order: int) -> float:
    # With memory enough that the model is never discarded.
    before, after = (
        len(pyppmd.compress(each, max_order=order, mem_size=2**30)) for each in (train, train + valid)
    )
    return 8 * (after - before) / len(valid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--order", type=int, default=6)
    arguments = parser.parse_args()
    bits = primed_bits_per_byte(text_of(arguments.train), text_of(arguments.valid), arguments.order)
    print(f"{bits:.3f} bits per byte")


if __name__ == "__main__":
    main()
