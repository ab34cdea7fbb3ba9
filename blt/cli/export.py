"""`blt export`: writes a model for transformers, and measures how far the result is from the original."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from blt.batch import BOS
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys
from blt.config.schema import parse
from blt.errors import require
from blt.formats.card import CARD, for_transformers, lineage, own_card
from blt.formats.export import NoEquivalent, write_llama, write_transformers
from blt.formats.folder import CardFacts, card_text, describe, named_as_stored
from blt.formats.paths import locate
from blt.formats.weights import stored_tensors
from blt.formats.wrapped import write_wrapped
from blt.generation.sampling import alphabet_of
from blt.inference.language_model import LanguageModel, load
from blt.inference.placement import floating_type
from blt.io.files import atomic_folder
from blt.models.label_head import label_head_of
from blt.text.chat import EXPORTED_BYTE_TEMPLATE, ChatTemplate, Message
from blt.text.vocabulary import obtain_tokenizer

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
# In a log-probability: for fp32, and in units of a narrower type's last place.
_TOLERANCE, _ROUNDINGS = 1e-3, 32


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ModelKeys):
    output: Path
    wrapper: bool


def main(arguments: Sequence[str]) -> None:
    config = parse(ExportConfig, single_request("export", arguments).values)
    output, name = config.output.expanduser().absolute(), config.model_name()
    require(not output.exists() or not any(output.iterdir()), f"{output} exists already. Name a new folder.")
    lm = config.load(name)
    with atomic_folder(output) as draft:
        error = export(lm, name, draft, config, config.wrapper)
    log.info(
        f"Written to {output}. On a sample, its log-probabilities differ from the original's by at most {error:.1e}."
    )


def export(lm: LanguageModel, name: str, folder: Path, config: ModelKeys, wraps: bool) -> float:
    """Into an empty folder. `name` is where `lm` was loaded from. Returns the largest error in a log-probability."""
    require(config.dtype != "int8", "A model is rounded to int8 as it is loaded. Leave out dtype=int8 here.")
    reads_tokens = bool(lm.patcher and lm.patcher.token_vocabulary())
    try:
        if not wraps:
            (write_llama if reads_tokens else write_transformers)(folder, lm.model, lm.patcher)
    except NoEquivalent as reason:
        log.info(f"{reason} So it gets a wrapper, which needs this package and trust_remote_code=True.")
        wraps = True
    if wraps:
        write_wrapped(folder, lm.model, lm.patcher, lm.patch_size)
    card = own_card(source := locate(name)) or card_text(
        describe(lm.model, lm.patcher, lm.patch_size),
        named_as_stored(stored_tensors(lm.model), None),
        CardFacts(hub=lineage(name, source)),
    )
    form: Any = (
        "labels" if label_head_of(lm.model) else "wrapper" if wraps else "native" if reads_tokens else "blt"
    )
    is_changed = config.threshold is not None or config.context is not None
    (folder / CARD).write_text(for_transformers(card, form, is_changed), "utf-8")
    return _checked(lm, folder, config, checks_template=not (wraps and reads_tokens))


def _checked(lm: LanguageModel, folder: Path, config: ModelKeys, checks_template: bool) -> float:
    """Refuses an export that differs in its weights, tokenizer or template. Returns the largest error of the first."""
    context = None if lm.model.config.whole_tokens else lm.model.config.context
    exported = load(
        folder, device=config.device, dtype=config.dtype, trust_code=config.trust_code, context=context
    )
    error = (exported.log_probs(_SAMPLE) - lm.log_probs(_SAMPLE)).abs().max().item()
    bound = max(_TOLERANCE, _ROUNDINGS * torch.finfo(floating_type(config.dtype)).eps)
    require(
        error <= bound,
        f"The export's log-probabilities would differ from the model's by {error:.1e}, and may by {bound:.1e}.\n"
        "For an exact export, add wrapper=true.",
    )
    if checks_template and (template := lm.model.config.chat_template):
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
