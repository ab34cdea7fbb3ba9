"""Local task files as harness tasks: four forms in JSONL, and CUTE's TSV.

CUTE's files (Edman et al., 2024) hold no prompts. Ours are this project's, so scores do not compare with published ones.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from os.path import commonpath
from pathlib import Path
from typing import Any, NamedTuple

from blt.data.config import Source
from blt.data.files.csv import cells
from blt.data.files.discovery import find_files
from blt.data.files.json import json_lines
from blt.data.files.opened import DataFile, content_suffix
from blt.data.records import Findings
from blt.errors import BLTError, require

Item = dict[str, Any]
Settings = dict[str, Any]  # Of the harness.


class TaskFile(NamedTuple):
    name: str
    path: Path
    items: list[Item]
    settings: Settings
    chance: float | None = None  # For multiple choice it follows from the items.


def read_task_files(path: Path, delimiter: str = " ") -> list[TaskFile]:
    """One file, or each below a folder. `delimiter` goes before an answer, unless white space stands there."""
    readers: dict[str, Callable[[Path], TaskFile]] = {
        ".jsonl": partial(_json_task, delimiter=delimiter),
        ".tsv": _cute_task,
    }
    files = find_files(str(path))
    for file in files:
        require(file.suffix not in (".yaml", ".yml"), f"Name {file} itself as a task, not its folder.")
    tasks = [readers[suffix](file) for file in files if (suffix := content_suffix(file)) in readers]
    require(tasks, f"{path} holds no task. Give a .jsonl, a .tsv of CUTE, or a .yaml of the harness.")
    return tasks


def named_apart(files: list[TaskFile]) -> list[TaskFile]:
    """Files of one name, such as en/test.jsonl and ru/test.jsonl, get as much of their paths as tells them apart."""
    counts = Counter(file.name for file in files)

    def name(file: TaskFile) -> str:
        common = commonpath([each.path.parent for each in files if each.name == file.name])
        return re.sub(r"\.(jsonl|tsv)(\.\w+)?$", "", str(file.path.relative_to(common)))

    return [file._replace(name=name(file)) if counts[file.name] > 1 else file for file in files]


def _metrics(*names: str) -> list[dict[str, Any]]:
    return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]


def _json_task(path: Path, delimiter: str) -> TaskFile:
    file, rows = DataFile(path, Source(), Findings()), []
    for row in json_lines(file, "write each item on one line"):
        if isinstance(row, BLTError):
            raise row
        rows.append((file.place, row))
    require(rows, f"{path} is empty.")
    place, first = rows[0]
    form = next((form for key, form in _FORMS.items() if isinstance(first, dict) and key in first), None)
    if form is None:
        raise BLTError(f"{place}: expected {'; or '.join(each.fields for each in _FORMS.values())}.")
    items = []
    for place, row in rows:
        try:
            item = form.item(row, delimiter)
            require(item, f"expected {form.fields}.")
        except BLTError as error:
            raise BLTError(f"{place}: {error}") from None
        items.append(item)
    return TaskFile(path.name.partition(".")[0], path, items, form.settings(items, delimiter), form.chance)


def _choice_item(row: Any, _: str) -> Item:
    match row:
        case {"query": str(query), "choices": list(choices), "gold": int(gold)}:
            return {"prompt": query, "choices": choices, "target": _checked_gold(gold, choices, "choices")}
    return {}


def _context_item(row: Any, delimiter: str) -> Item:
    """The harness takes a number in the prompt's place to mean that the choices are contexts."""
    match row:
        case {"context_options": list(contexts), "continuation": str(rest), "gold": int(gold)} if rest:
            gold = _checked_gold(gold, contexts, "context_options")
            return {"prompt": gold, "choices": contexts, "target": _after(contexts[gold], rest, delimiter)}
    return {}


def _continuation_item(row: Any, delimiter: str) -> Item:
    match row:
        case {"context": str(context), "continuation": str(rest)} if rest:
            return {"prompt": context, "target": _after(context, rest, delimiter)}
    return {}


def _answer_item(row: Any, delimiter: str) -> Item:
    match row:
        case {"context": str(context), "answer": str() | int() | float() as answer} if str(answer).strip():
            aliases = row.get("aliases") or []
            require(isinstance(aliases, list), "aliases must be a list.")
            answers = [str(each).strip() for each in (answer, *aliases)]
            return {"prompt": context, "target": _after(context, answers[0], delimiter), "answers": answers}
    return {}


def _checked_gold(gold: int, options: list[Any], key: str) -> int:
    require(
        len(options) > 1 and all(isinstance(option, str) and option for option in options),
        f"{key} must be two or more texts, none empty.",
    )
    require(0 <= gold < len(options), f"gold is {gold}, but must be 0 to {len(options) - 1}.")
    return int(gold)


def _after(context: str, rest: str, delimiter: str) -> str:
    return rest if not context or context[-1].isspace() or rest[0].isspace() else delimiter + rest


def _scoring(output_type: str, *metrics: str, **settings: Any) -> Settings:
    columns = {"doc_to_text": "prompt", "doc_to_target": "target"}
    return columns | {"output_type": output_type, "metric_list": _metrics(*metrics)} | settings


def _choosing(items: list[Item], delimiter: str) -> Settings:
    delimiter = "" if all(item["prompt"][-1:].isspace() for item in items) else delimiter
    return _scoring("multiple_choice", "acc", "acc_norm", doc_to_choice="choices", target_delimiter=delimiter)


def _generating(answers: list[str], until: list[str], **settings: Any) -> Settings:
    # In tokens of four bytes: room for the longest answer, and for the stop string after it.
    tokens = (max(len(answer.encode()) for answer in answers) + 2) // 4 + 1
    options = {"until": until, "do_sample": False, "max_gen_toks": tokens}
    return _scoring("generate_until", "exact_match", generation_kwargs=options, **settings)


def _answering(items: list[Item], _: str) -> Settings:
    answers = [f" {answer}" for item in items for answer in item["answers"]]
    until = "\n\n" if any("\n" in answer for answer in answers) else "\n"
    return _generating(answers, [until], target_delimiter="", process_results=_exact_match)


def _exact_match(item: Item, results: list[str]) -> dict[str, float]:
    return {"exact_match": float(results[0].strip() in item["answers"])}


class _Form(NamedTuple):
    fields: str
    item: Callable[[Any, str], Item]  # Empty for a row of another form.
    settings: Callable[[list[Item], str], Settings]
    chance: float | None = None


# By the field that tells each from those after it.
_FORMS = {
    "choices": _Form("query (text), choices (a list) and gold (an index)", _choice_item, _choosing),
    "context_options": _Form(
        "context_options (a list), continuation and gold (an index)",
        _context_item,
        lambda *_: _scoring("multiple_choice", "acc", doc_to_choice="choices", target_delimiter=""),
    ),
    "continuation": _Form(
        "context and continuation",
        _continuation_item,
        lambda *_: _scoring("loglikelihood", "acc", target_delimiter=""),
        0.0,
    ),
    "answer": _Form("context and answer", _answer_item, _answering, 0.0),
}


def _cute_task(path: Path) -> TaskFile:
    name = path.name.partition(".")[0]
    require(name in TEMPLATES, f"{path} is not named as a CUTE task is: {', '.join(TEMPLATES)}.")
    template = TEMPLATES[name]
    header = [f"input{number}" for number in range(1, len(template.examples[0]))] + ["label"]
    file = DataFile(path, Source(), Findings())
    rows = [(file.place, row) for row in cells(file, "\t")]
    names = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    require(
        len(rows) > 1 and all(names.count(column) == 1 for column in header),
        f"{path}: expected the tab-separated header {' '.join(header)}, and records below it.",
    )
    for place, row in rows:
        require(len(row) == len(names), f"{place}: {len(row)} cells, but the header has {len(names)}.")
    table = [[row[names.index(column)] for column in header] for _, row in rows[1:]]
    items = [{"prompt": template.prompt(row[:-1]), "target": row[-1]} for row in table]
    settings = _generating([item["target"] for item in items], ['"\n', "\n"])
    return TaskFile(f"cute_{name}", path, items, settings, template.chance)


class Template(NamedTuple):
    question: str
    examples: tuple[tuple[str, ...], ...]  # The inputs, then the label.
    chance: float = 0.0

    def prompt(self, inputs: list[str]) -> str:
        solved = [
            f'{self.question.format(*example[:-1])}\nAnswer: "{example[-1]}"' for example in self.examples
        ]
        return "\n\n".join([*solved, f'{self.question.format(*inputs)}\nAnswer: "'])


_FOG, _GOAT = "fog hid the old pier", "a goat ate my hat"
_INSERT, _DELETE = 'Put "{}" after every "{}" in "{}".', 'Remove every "{}" from "{}".'
_REPLACE, _SWAP = 'Replace every "{}" with "{}" in "{}".', 'Swap "{}" and "{}" in "{}".'

TEMPLATES = {
    "spell": Template('Spell "{}".', (("lantern", "l a n t e r n"), ("fig", "f i g"))),
    "spell_inverse": Template('Join "{}".', (("l a n t e r n", "lantern"), ("f i g", "fig"))),
    "contains_char": Template('Is "{}" in "{}"?', (("r", "lantern", "Yes"), ("o", "fig", "No")), 0.5),
    "contains_word": Template('Is "{}" in "{}"?', (("old", _FOG, "Yes"), ("cow", _GOAT, "No")), 0.5),
    "orth": Template(
        'Which is spelt more like "{}": "{}" or "{}"?',
        (("lantern", "pattern", "lamp", "pattern"), ("fig", "date", "fog", "fog")),
        0.5,
    ),
    "sem": Template(
        'Which is closer in meaning to "{}": "{}" or "{}"?',
        (("lantern", "pattern", "lamp", "lamp"), ("fig", "date", "fog", "date")),
        0.5,
    ),
    "ins_char": Template(_INSERT, (("o", "n", "lantern", "lanoterno"), ("r", "f", "fig", "frig"))),
    "ins_word": Template(
        _INSERT,
        (("stone", "old", _FOG, "fog hid the old stone pier"), ("red", "my", _GOAT, "a goat ate my red hat")),
    ),
    "del_char": Template(_DELETE, (("n", "lantern", "later"), ("i", "fig", "fg"))),
    "del_word": Template(_DELETE, (("old", _FOG, "fog hid the pier"), ("a", _GOAT, "goat ate my hat"))),
    "sub_char": Template(_REPLACE, (("n", "s", "lantern", "lasters"), ("i", "o", "fig", "fog"))),
    "sub_word": Template(
        _REPLACE, (("old", "new", _FOG, "fog hid the new pier"), ("hat", "map", _GOAT, "a goat ate my map"))
    ),
    "swap_char": Template(_SWAP, (("l", "t", "lantern", "tanlern"), ("f", "g", "fig", "gif"))),
    "swap_word": Template(
        _SWAP, (("fog", "pier", _FOG, "pier hid the old fog"), ("goat", "hat", _GOAT, "a hat ate my goat"))
    ),
}
