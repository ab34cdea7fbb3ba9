"""The same as `blt train`. See `python train.py --help`."""

from blt.cli import main

if __name__ == "__main__":
    main("train")
