"""`blt export`: writes a model for transformers, and measures how far the result is from the original."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys, run_of
from blt.errors import require
from blt.files import atomic_folder
from blt.formats.export import write_transformers
from blt.formats.export_llama import write_llama
from blt.formats.locating import locate
from blt.inference.language_model import LanguageModel, load
from blt.schema import parse
from blt.version import __version__

log = logging.getLogger(__name__)

_SAMPLE = (
    "The ferry left before dawn, and nobody on the quay could say when it would return.\n\n"
    "def mean(values):\n    return sum(values) / len(values)  # 3.14, ünïcödé, 字节\n"
)
_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ModelKeys):
    output: Path


def main(arguments: Sequence[str]) -> None:
    config = parse(ExportConfig, single_request("export", arguments).values)
    output, name = config.output.expanduser().absolute(), config.model_name()
    require(not output.exists() or not any(output.iterdir()), f"{output} exists already. Name a new folder.")
    lm = config.load(name)
    with atomic_folder(output) as draft:
        reads_tokens = bool(lm.patcher and lm.patcher.token_vocabulary())
        (write_llama if reads_tokens else write_transformers)(draft, lm.model, lm.patcher)
        exported = load(draft, device=config.device, dtype=config.dtype, context=lm.model.config.context)
        error = (exported.log_probs(_SAMPLE) - lm.log_probs(_SAMPLE)).abs().max().item()
        run = run_of(name)
        (draft / "README.md").write_text(
            _model_card(
                lm,
                reads_tokens,
                error,
                run.metrics if run and run.is_finished and locate(name).name == "model" else {},
            ),
            "utf-8",
        )
    log.info(
        f"Written to {output}. On a sample, its log-probabilities differ from the original's by at most {error:.1e}."
    )
    if error > _TOLERANCE:
        log.warning(
            "For an exact export, use dtype=float32, and train with model.cross_attention.residual_scale=2."
        )


def _model_card(lm: LanguageModel, reads_tokens: bool, error: float, metrics: dict[str, float]) -> str:
    facts = {
        "Parameters, without the entropy model": f"{sum(weight.numel() for weight in lm.model.parameters()):,}",
        "Context": f"{lm.model.config.context:,} bytes",
        "Mean patch size": lm.patch_size and f"{lm.patch_size:.2f} bytes",
        "Trained on": metrics and f"{metrics['train_bytes']:,} bytes",
        "Held-out bits per byte": metrics and f"{metrics['valid_bpb']:.3f}",
        "Largest change of a log-probability in export": f"{error:.1e}",
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items() if value)
    title, tags, caution = (
        ("A language model over tokens", "llama", "")
        if reads_tokens
        else (
            "A [Byte Latent Transformer](https://arxiv.org/abs/2412.09871)",
            "blt, byte-level",
            "\nIn transformers, pass one unpadded text at a time, and leave `use_cache` off.\n",
        )
    )
    chat = "\nIt has a chat template, for `tokenizer.apply_chat_template`.\n" * bool(
        lm.model.config.chat_template
    )
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [{tags}]
---

# {title}

Exported by byte-latent-transformer {__version__}. Weights derived from another model remain under that model's licence.

| | |
|---|---|
{table}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
ids = model.generate(**tokenizer("A BLT has", return_tensors="pt"), max_new_tokens=64)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
{chat}{caution}"""
