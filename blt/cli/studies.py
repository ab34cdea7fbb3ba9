"""The control of a study, which fits no grid and so is a sweep of its own."""

import re
from collections.abc import Sequence

from blt.composing import value_of

_CHOOSE_A_STUDY = ("experiment", "control")
_CHOOSE_A_MODEL = (
    "arm",
    "model",
    "patcher",
    "entropy",
    "entropy_model",
    "entropies",
    "init_from",
    "latent_from",
)


def control_of(arguments: Sequence[str]) -> list[str] | None:
    """Its arguments: the keys that the study gives it, and the typed ones that do not concern the study's model."""
    groups = {each: re.split("[=./@]", each.lstrip("+~"))[0] for each in arguments}
    names_a_study = any(groups[each] == "experiment" and "," not in each for each in arguments)
    if not (names_a_study and (line := value_of("control", "train", arguments, _CHOOSE_A_STUDY))):
        return None
    typed = [
        f"{each}/control" if groups[each] == "run_dir" else each
        for each in arguments
        if groups[each] not in (*_CHOOSE_A_STUDY, *_CHOOSE_A_MODEL)
    ]
    by_key = {each.partition("=")[0]: each for each in ("hydra.mode=MULTIRUN", *line.split(), *typed)}
    return list(by_key.values())
