"""Local task files as harness tasks: multiple choice and continuations in JSONL, and CUTE's TSV."""

from pathlib import Path
from typing import Any, NamedTuple

from blt.data.config import Source
from blt.data.discovery import content_suffix, find_files
from blt.data.readers import read_cells, read_json_lines
from blt.errors import BLTError, require
from blt.evaluation.cute import TEMPLATES


class TaskFile(NamedTuple):
    name: str
    items: list[dict[str, Any]]
    settings: dict[str, Any]  # Of the harness.
    chance: float | None = None  # For multiple choice it follows from the items.


def read_task_files(path: Path) -> list[TaskFile]:
    """One file, or each below a folder."""
    readers = {".jsonl": _json_task, ".tsv": _cute_task}
    files = find_files(str(path))
    for file in files:
        require(file.suffix not in (".yaml", ".yml"), f"Name {file} itself as a task, not its folder.")
    tasks = [readers[suffix](file) for file in files if (suffix := content_suffix(file)) in readers]
    require(tasks, f"{path} holds no task. Give a .jsonl, a .tsv of CUTE, or a .yaml of the harness.")
    return tasks


def _metrics(*names: str) -> list[dict[str, Any]]:
    return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]


def _json_task(path: Path) -> TaskFile:
    rows = list(read_json_lines(path))
    require(rows, f"{path} is empty.")
    has_choices = isinstance(rows[0][1], dict) and "choices" in rows[0][1]
    items = [(_choice_item if has_choices else _continuation_item)(row, place) for place, row in rows]
    settings: dict[str, Any] = {"doc_to_text": "prompt", "doc_to_target": "target"}
    name = path.name.partition(".")[0]
    if not has_choices:
        return TaskFile(
            name, items, settings | {"output_type": "loglikelihood", "metric_list": _metrics("acc")}, 0.0
        )
    settings |= {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "target_delimiter": "" if all(item["prompt"][-1:].isspace() for item in items) else " ",
        "metric_list": _metrics("acc", "acc_norm"),
    }
    return TaskFile(name, items, settings)


def _choice_item(row: Any, place: str) -> dict[str, Any]:
    match row:
        case {"query": str(query), "choices": list(choices), "gold": int(gold)}:
            require(
                len(choices) > 1 and all(isinstance(choice, str) and choice for choice in choices),
                f"{place}: choices must be two or more texts, none empty.",
            )
            require(
                0 <= gold < len(choices), f"{place}: gold is {gold}, but must be 0 to {len(choices) - 1}."
            )
            return {"prompt": query, "choices": choices, "target": int(gold)}
    raise BLTError(f"{place}: expected query (text), choices (a list) and gold (an index).")


def _continuation_item(row: Any, place: str) -> dict[str, Any]:
    match row:
        case {"context": str(context), "continuation": str(rest)} if rest:
            spaced = not context or context[-1].isspace() or rest[0].isspace()
            return {"prompt": context, "target": rest if spaced else f" {rest}"}
    raise BLTError(f"{place}: expected context and continuation, or else query, choices and gold.")


def _cute_task(path: Path) -> TaskFile:
    name = path.name.partition(".")[0]
    require(name in TEMPLATES, f"{path} is not named as a CUTE task is: {', '.join(TEMPLATES)}.")
    template = TEMPLATES[name]
    header = [f"input{number}" for number in range(1, len(template.examples[0]))] + ["label"]
    rows = list(read_cells(path, Source(delimiter="\t")))
    require(
        len(rows) > 1 and [cell.strip().lower() for cell in rows[0][1]] == header,
        f"{path}: expected the tab-separated header {' '.join(header)}, and rows below it.",
    )
    for place, cells in rows:
        require(len(cells) == len(header), f"{place}: {len(cells)} cells, but the header has {len(header)}.")
    items = [{"prompt": template.prompt(cells[:-1]), "target": cells[-1]} for _, cells in rows[1:]]
    settings = {
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "target",
        "generation_kwargs": {
            "until": ['"\n', "\n"],
            "do_sample": False,
            # In tokens of four bytes: room for the longest answer, and for the stop string after it.
            "max_gen_toks": (max(len(item["target"].encode()) for item in items) + 2) // 4 + 1,
        },
        "metric_list": _metrics("exact_match"),
    }
    return TaskFile(f"cute_{name}", items, settings, template.chance)
