"""A model's card: README.md, as the hub shows it. It names no local file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from blt.config.plugins import TRUSTED_TARGETS, targets_in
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
_IN_TRANSFORMERS = "\n## In transformers\n"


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
    code = (
        {*targets_in(description), (description.get("patcher") or {}).get("target")}
        - TRUSTED_TARGETS
        - {None}
    )
    needs = f" It also needs the code {_escaped(', '.join(sorted(map(str, code))))}." * bool(code)
    table = "\n".join(f"| {_escaped(name)} | {_escaped(value)} |" for name, value in rows.items() if value)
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


def for_transformers(card: str, is_wrapped: bool, is_native_blt: bool) -> str:
    trust = ", trust_remote_code=True" * is_wrapped
    caution = "\nPass one unpadded text at a time, and leave `use_cache` off.\n" * is_native_blt
    return f"""{card.partition(_IN_TRANSFORMERS)[0]}{_IN_TRANSFORMERS}
```python
from transformers import pipeline

{HERE}
generator = pipeline("text-generation", name{trust})
print(generator("The ", max_new_tokens=64)[0]["generated_text"])
```
{caution}"""


def as_published(card: str, repository: str, licence: str | None) -> str:
    card = card.replace(HERE, f'name = "{repository}"')
    if licence is None:
        return card
    from huggingface_hub import ModelCard

    edited = ModelCard(card)
    edited.data["license"] = licence
    return str(edited)


def own_card(folder: Path) -> str | None:
    """That of one of our model folders, with whatever its user has added."""
    text = (folder / CARD).read_text("utf-8-sig") if (folder / CARD).is_file() else ""
    return re.sub(r'(?m)^name = "[\w./-]+"$', HERE, text) if "byte-latent-transformer" in text else None


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]$&~])", r"\\\1", re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", text))
