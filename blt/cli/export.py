"""`blt export`: writes a model for transformers, and measures how far the result is from the original."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import torch

from blt.batch import BOS
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys, run_of
from blt.config.schema import parse
from blt.errors import require
from blt.formats.export import write_llama, write_transformers
from blt.formats.paths import locate
from blt.generation.sampling import alphabet_of
from blt.inference.language_model import LanguageModel, floating_type, load
from blt.io.files import atomic_folder
from blt.text.chat import EXPORTED_BYTE_TEMPLATE, ChatTemplate, Message
from blt.text.vocabulary import obtain_tokenizer
from blt.version import __version__

log = logging.getLogger(__name__)

_SAMPLE = (
    "The ferry left before dawn, and nobody on the quay could say when it would return.\n\n"
    "def mean(values):\n    return sum(values) / len(values)  # 3.14, ünïcödé, 字节\n"
)
_CHAT = [
    Message("user", "When is the ferry?"),
    Message("assistant", "At 7, ünless late."),
    Message("user", "字?"),
]
_TOLERANCE, _ROUNDINGS = (
    1e-3,
    32,
)  # In a log-probability: for fp32, and in units of a narrower type's last place.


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
        error = _checked(lm, draft, config)
        run = run_of(name)
        metrics = run.metrics if run and run.is_finished and locate(name).name == "model" else {}
        if run and run.scored_copies:
            metrics.pop("valid_bpb", None)
        (draft / "README.md").write_text(_model_card(lm, reads_tokens, error, metrics), "utf-8")
    log.info(
        f"Written to {output}. On a sample, its log-probabilities differ from the original's by at most {error:.1e}."
    )


def _checked(lm: LanguageModel, folder: Path, config: ExportConfig) -> float:
    """Refuses an export that differs in its weights, tokenizer or template. Returns the largest error of the first."""
    context = None if lm.model.config.whole_tokens else lm.model.config.context
    exported = load(folder, device=config.device, dtype=config.dtype, context=context)
    error = (exported.log_probs(_SAMPLE) - lm.log_probs(_SAMPLE)).abs().max().item()
    bound = max(_TOLERANCE, _ROUNDINGS * torch.finfo(floating_type(config.dtype)).eps)
    require(
        error <= bound,
        f"The export's log-probabilities would differ from the model's by {error:.1e}, and may by {bound:.1e}.\n"
        "For an exact export, use dtype=float32, and train with model.cross_attention.residual_scale=2.",
    )
    if template := lm.model.config.chat_template:
        theirs, tokenizer = exported.model.config.chat_template, obtain_tokenizer(str(folder), 0, list)
        assert theirs is not None
        if theirs.jinja is None:
            theirs = ChatTemplate(EXPORTED_BYTE_TEMPLATE, bos_token=tokenizer.id_to_token(BOS))
        ids = tokenizer.encode(theirs.text(_CHAT, True, datetime.now()), add_special_tokens=False).ids
        require(
            [ids] == alphabet_of(lm.patcher).windows(template.prompt(_CHAT), 0),
            "In transformers, this model's tokenizer and chat template would give other ids than it reads here, "
            "and so other replies.",
        )
    return float(error)


def _model_card(lm: LanguageModel, reads_tokens: bool, error: float, metrics: dict[str, float]) -> str:
    facts = {
        "Parameters, without the entropy model": f"{sum(weight.numel() for weight in lm.model.parameters()):,}",
        "Context": f"{lm.model.config.context:,} bytes",
        "Mean patch size": lm.patch_size and f"{lm.patch_size:.2f} bytes",
        "Trained on": metrics and f"{metrics['train_bytes']:,} bytes",
        "Held-out bits per byte": "valid_bpb" in metrics and f"{metrics['valid_bpb']:.3f}",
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
