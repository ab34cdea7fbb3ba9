"""A model's card: README.md, as the hub shows it. It names no local file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

from blt.config.plugins import TRUSTED_TARGETS, targets_in
from blt.errors import BLTError, require
from blt.formats.paths import hub_commit
from blt.io.console import in_markdown
from blt.version import __version__

CARD = "README.md"
HERE = 'name = "."  # This folder.'
_TITLES = {
    "blt": "A [Byte Latent Transformer](https://arxiv.org/abs/2412.09871)",
    "hnet": "An H-Net, which reads bytes",
    "converted": "A byte model, converted from a token model",
    "token_lm": "A language model over tokens",
}
_TASKS = {None: "text-generation", "text": "text-classification"}
_SHOWN_LABELS = 20
_BEGIN, _END = "<!-- blt export writes from here -->", "<!-- to here -->"


def card_of(
    description: Mapping[str, Any], parameters: int, facts: Mapping[str, str], hub: Mapping[str, Any]
) -> str:
    """`description` is config.json. `facts` are further rows of the table, and `hub` further metadata."""
    model, patch_size = description["model"], description.get("patch_size")
    head = model.get("task_head") or {}
    names, unit = head.get("names", ()), head.get("unit")
    rows = {
        "Parameters, without any entropy model": f"{parameters:,}",
        "Context": f"{model['context']:,} bytes",
        "Mean patch size": patch_size and f"{patch_size:.2f} bytes",
        f"Labels, one for each {unit}": names
        and ", ".join(names[:_SHOWN_LABELS])
        + f", and {len(names) - _SHOWN_LABELS:,} more" * (len(names) > _SHOWN_LABELS),
        **(facts or {"Training data and scores": "Not recorded"}),
    }
    metadata = {
        "license": "unknown",
        "library_name": "byte-latent-transformer",
        "pipeline_tag": _TASKS.get(unit, "token-classification"),
        **({} if model["kind"] == "token_lm" else {"tags": ["byte-level"]}),
        **hub,
    }
    use = 'lm.generate("The ", max_new_bytes=64)'
    if unit:
        use = 'lm.predict([["Some", "words"]])' if unit == "word" else 'lm.predict(["Some text"])'
    elif model.get("chat_template") is not None:
        use = 'lm.chat([{"role": "user", "content": "Hello"}], max_new_bytes=64)'
    code = untrusted_code(description)
    needs = f" It also needs the code {in_markdown(', '.join(code))}." * bool(code)
    table = "\n".join(
        f"| {in_markdown(name)} | {in_markdown(value)} |" for name, value in rows.items() if value
    )
    return f"""---
{yaml.safe_dump(metadata, sort_keys=False)}---

# {_TITLES.get(model["kind"], "A language model over bytes")}

Written by byte-latent-transformer {__version__}.{needs}
Weights derived from another model remain under that model's licence.

| | |
|---|---|
{table}

```python
import blt

{HERE}
lm = blt.load(name{", trust_code=True" * bool(code)})
print({use})
```
"""


def untrusted_code(description: Mapping[str, Any]) -> list[str]:
    """The classes that config.json names, but for our own."""
    patcher = description.get("patcher")
    named = [each for each in targets_in(description) if each not in TRUSTED_TARGETS]
    named += [patcher["target"]] if isinstance(patcher, dict) and "target" in patcher else []
    return list(dict.fromkeys(map(str, named)))


def for_transformers(card: str, form: Literal["native", "blt", "wrapper", "labels"], is_changed: bool) -> str:
    """With a section on how to open it there, in the place of an earlier one."""
    trust = ", trust_remote_code=True" * (form == "wrapper")
    code = f"""from transformers import pipeline

{HERE}
generator = pipeline("text-generation", name{trust})
print(generator("The ", max_new_tokens=64)[0]["generated_text"])"""
    if form == "labels":
        code = f"""from transformers import AutoModelForCausalLM

{HERE}
model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
print(model.lm.predict(["Some text"]))"""
    notes = "\nPass one unpadded text at a time, and leave `use_cache` off.\n" * (form == "blt")
    notes += (
        "\nThis copy was given another context or threshold, so the figures above may not hold.\n"
        * is_changed
    )
    section = f"{_BEGIN}\n## In transformers\n\n```python\n{code}\n```\n{notes}{_END}\n"
    before, _, rest = card.partition(_BEGIN)
    return f"{before.rstrip()}\n\n{section}{rest.partition(_END)[2].lstrip()}"


def as_published(card: str, repository: str, licence: str | None) -> str:
    metadata, text = split_card(card.replace(HERE, f'name = "{repository}"'))
    metadata |= {"license": licence} if licence else {}
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n{text}"


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """Its metadata, and its text."""
    found = re.match(r"\s*---\n(.*?)^---\n", card, re.DOTALL | re.MULTILINE)
    try:
        metadata = (yaml.safe_load(found[1]) if found else None) or {}
    except yaml.YAMLError:
        metadata = None
    require(isinstance(metadata, dict), f"The metadata at the top of the model's {CARD} is not valid YAML.")
    return dict(metadata or {}), card[found.end() if found else 0 :]


def own_card(folder: Path) -> str | None:
    """That of a folder which this package wrote, with whatever its user has changed."""
    text = _read(folder / CARD)
    is_ours = text and (_BEGIN in text or "format_version" in _read(folder / "config.json"))
    return re.sub(r'(?m)^name = "[\w./-]+"$', HERE, text) if is_ours else None


def lineage(name: str, folder: Path) -> dict[str, Any]:
    """The metadata for a model that has the weights of `name`, which lie in `folder`."""
    metadata = split_card(_read(folder / CARD))[0]
    licence = {key: value for key, value in metadata.items() if str(key).startswith("license")}
    return licence | (
        {"base_model": name.partition("@")[0]} if not Path(name).exists() and hub_commit(folder) else {}
    )


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig") if file.is_file() else ""
    except UnicodeDecodeError:
        raise BLTError(f"{file} is not in UTF-8. Save it so.") from None
