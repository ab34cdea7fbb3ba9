"""The same as `blt eval`. See `python eval.py --help`."""

from blt.cli import main

if __name__ == "__main__":
    main("eval")
