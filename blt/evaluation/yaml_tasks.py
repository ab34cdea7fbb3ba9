"""Loads a task in the harness's YAML, with the checks that the harness lacks."""

import re
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from blt.data.records import listing
from blt.errors import require

_OWN_DATA = {"dataset_path", "custom_dataset", "class"}


def load_yaml_task(path: Path) -> dict[str, Any]:
    """What `TaskManager.load` gives."""
    from lm_eval import tasks as harness
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(path, resolve_func=False)
    name = config.get("group") if isinstance(config.get("task"), list) else config.get("task")
    require(isinstance(name, str), "it needs `task: NAME`, or `group: NAME` and a list under `task`.")
    index = _index(path.absolute(), config)
    unknown = [member for member in _members(config, index) if member not in index]
    manager = harness.TaskManager(include_defaults=bool(unknown))
    manager.task_index.update(index)
    for member in unknown:
        require(
            member in manager.task_index, f"its member {member!r} is neither beside it nor a task of lm-eval."
        )
    own = {name, *_members(config, index)} & index.keys()
    for each in own:
        _check_settings(index[each].cfg or {})
    try:
        loaded = manager.load([name])
    except FileNotFoundError:  # The harness looks for data in the working folder only.
        with chdir(path.parent):
            loaded = manager.load([name])
    for each, task in loaded["tasks"].items():
        if each not in unknown:
            _check_items(each, task)
    return dict(loaded)


def _index(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The file and, for a group, those beside it or one folder down."""
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    index: dict[str, Any] = {}
    is_group = isinstance(config["task"], list)
    TaskIndex.process_cfg({key: config[key] for key in config if is_group or key != "group"}, path, index)
    for file in sorted([*path.parent.glob("*.y*ml"), *path.parent.glob("*/*.y*ml")]) if is_group else ():
        with suppress(Exception):  # Not every YAML file is a task.
            TaskIndex.process_cfg(load_yaml(file, resolve_func=False), file, index)
    return index


def _members(
    config: Mapping[str, Any], index: Mapping[str, Any], above: tuple[str, ...] = ()
) -> Iterator[str]:
    """The names that a group refers to, at any depth."""
    for member in config["task"] if isinstance(config.get("task"), list) else ():
        member = member if isinstance(member, dict) else {"task": member}
        name: Any = member.get("group") or member.get("task")
        require(isinstance(name, str), f"a member of {config['group']} has no name.")
        require(name not in above, f"the group {name} holds itself.")
        if name in index:
            yield name
            # A tag has no config.
            inner = index[name].cfg or {"group": name, "task": sorted(index[name].tags)}
            yield from _members(inner, index, (*above, name))
        elif isinstance(member.get("task"), list):
            yield from _members(member, index, (*above, name))
        elif _OWN_DATA.isdisjoint({*member, *config}):
            yield name


def _check_settings(config: Mapping[str, Any]) -> None:
    from lm_eval.api.registry import metric_registry

    name = config.get("task")
    if not isinstance(name, str) or "class" in config:
        return
    require(not _OWN_DATA.isdisjoint(config), f"{name} needs dataset_path.")
    for key in ("doc_to_text", "doc_to_target"):
        require(key in config or "use_prompt" in config, f"{name} needs {key}.")
    require(
        "doc_to_choice" in config or config.get("output_type") != "multiple_choice",
        f"{name} needs doc_to_choice.",
    )
    for entry in config.get("metric_list") or ():
        require(
            isinstance(entry, dict) and "metric" in entry, "each entry of metric_list needs `metric: NAME`."
        )
        # Any other name needs its aggregation, and is then a function or is fetched from the hub.
        require(
            entry["metric"] in metric_registry or "aggregation" in entry,
            f"the metric {entry['metric']!r} is not one of lm-eval's: {listing(sorted(metric_registry.keys()))}.",
        )


def _check_items(name: str, task: Any) -> None:
    """The harness takes a mistyped column for a prompt, and an answer that is no choice for a wrong one."""
    if not hasattr(task, "features"):  # A class of the user's.
        return
    has_choices = task.OUTPUT_TYPE == "multiple_choice"
    for key in ("doc_to_text",) if has_choices else ("doc_to_text", "doc_to_target"):
        value = task.get_config(key)
        if isinstance(value, str) and "{" not in value and value not in task.features and not value.isdigit():
            require(
                not (
                    re.fullmatch(r"\w[\w.-]*", value) or get_close_matches(value, task.features, cutoff=0.8)
                ),
                f"{key} of {name} is {value!r}, which is no column. They are {listing(task.features)}. "
                f"For that very text, write \"{{{{ '{value}' }}}}\".",
            )
    for number, item in enumerate(
        task.eval_docs if has_choices and not task.config.process_results else (), 1
    ):
        choices = task.doc_to_choice(item)
        gold = task.doc_to_text(item) if task.multiple_input else task.doc_to_target(item)
        for each in gold if isinstance(gold, list) else [gold]:
            require(
                each in choices if isinstance(each, str) else each in range(len(choices)),
                f"the answer to item {number} of {name} is {each!r:.60}, which is none of its {len(choices)} choices.",
            )
