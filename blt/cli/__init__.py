"""The `blt` command. Each verb is a module with a Hydra config of the same name."""

import sys

from blt.config.plugins import import_quickly

VERBS = {
    "train": "train the entropy model, BLT or a baseline",
    "eval": "measure bits per byte, and run tasks",
    "generate": "continue a prompt",
    "chat": "talk to a model in the terminal",
    "predict": "label texts with a classifier or a tagger",
    "serve": "answer OpenAI's completions, chat and embeddings API over HTTP",
    "patch": "show where patches fall",
    "prepare": "build the byte and entropy stores ahead of training",
    "plan": "print a run's parameters, FLOPs, memory, disk and time",
    "convert": "turn a token model into a byte model that starts at its score",
    "export": "write a model for transformers",
    "publish": "upload a model to the hub",
    "report": "compare runs in a table and a plot",
}


def main(verb: str | None = None) -> None:
    """Run `verb`, or the one that the first argument names."""
    arguments = sys.argv[1:]
    if verb is None:
        verb = arguments.pop(0) if arguments else "--help"
    if verb in VERBS:
        from blt.distributed.launch import adopt_slurm_ranks

        adopt_slurm_ranks()
        with import_quickly("blt.cli.jobs").mistakes_explained():
            import_quickly(f"blt.cli.{verb}").main(arguments)
    elif verb in ("-h", "--help"):
        print("usage: blt VERB [key=value …]    (`blt VERB --help` lists the keys)\n")
        print("\n".join(f"  {name:<9} {purpose}" for name, purpose in VERBS.items()))
    else:
        sys.exit(f"Error: {verb!r} is not a command. Choose from {', '.join(VERBS)}.")
