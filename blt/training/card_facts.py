"""What a run tells the card of its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blt.data.build import Corpus
from blt.data.config import Source
from blt.formats.folder import CardFacts
from blt.models.label_head import LABEL_SCORES
from blt.training.config import RunConfig
from blt.training.run_folder import Run

_SCORES = {"bpb": "bits per byte", **LABEL_SCORES}


def card_facts(
    config: RunConfig, corpora: Mapping[str, Corpus], metrics: Mapping[str, Any], valid_bytes: int | None
) -> CardFacts:
    """`metrics` has `train_bytes`, and the scores on at most `valid_bytes` of each source."""
    run, sources = Run(config.run_dir), config.data.named_sources()
    data = (f"{_name(sources[name])} ({len(each.train):,} bytes)" for name, each in corpora.items())
    start = config.init_from or config.latent_from
    on_the_hub = start in run.record.get("hub_commits", {})
    origin = (
        "An earlier run" if config.continue_from else start and (start if on_the_hub else "A local model")
    )
    facts = {
        **({"Started from": origin} if origin else {}),
        "Training data": "; ".join(data),
        "Bytes read in training": f"{int(metrics['train_bytes']):,}",
    }
    if not run.scored_copies:  # Or the scores are not of held-out text.
        size = sum(min(len(each.scored), valid_bytes or len(each.scored)) for each in corpora.values())
        facts["Held-out data"] = f"About {size:,} bytes"
        facts |= {
            f"Held-out {label}": f"{metrics[f'valid_{key}']:.3f}"
            for key, label in _SCORES.items()
            if f"valid_{key}" in metrics and (key != "bpb" or "valid_accuracy" not in metrics)
        }
    hub = {
        "datasets": [each.hub for each in sources.values() if _is_on_the_hub(each)],
        "base_model": on_the_hub and str(start).partition("@")[0],
    }
    return CardFacts(facts, {key: value for key, value in hub.items() if value})


def _is_on_the_hub(source: Source) -> bool:
    return bool(source.hub) and not Path(str(source.hub)).exists()


def _name(source: Source) -> str:
    if _is_on_the_hub(source):
        return str(source.hub)
    return "Local files" if source.path or source.hub else "Python's standard library"
