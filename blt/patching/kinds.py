"""Every kind of patcher, by the name that configs and model folders use."""

from collections.abc import Mapping

from blt.errors import require
from blt.patching.base import PatcherConfig
from blt.patching.custom import CustomConfig
from blt.patching.entropy import EntropyConfig
from blt.patching.fixed import SpaceConfig, StridedConfig
from blt.patching.learned import LearnedConfig
from blt.patching.pretrained_tokens import PretrainedTokensConfig
from blt.patching.subword import SubwordConfig
from blt.patching.tokenization import TokenizationConfig
from blt.plugins import TARGET, Plugin
from blt.schema import parse_kind

PATCHER_KINDS: dict[str, type[PatcherConfig]] = {
    config.kind: config
    for config in (
        EntropyConfig,
        StridedConfig,
        SpaceConfig,
        SubwordConfig,
        LearnedConfig,
        TokenizationConfig,
        PretrainedTokensConfig,
        CustomConfig,
    )
}


def parse_patcher(values: object, key: str = "patcher") -> PatcherConfig:
    """Beside a `_target_`, all keys but `max_length` go to that class's constructor. Nothing is imported."""
    if isinstance(values, Mapping) and TARGET in values:
        plugin = Plugin.of(values)
        options = dict(plugin.options)
        require(options.pop("kind", "custom") == "custom", "patcher._target_ goes with patcher=custom.")
        values = {"max_length": options.pop("max_length", None)}
        values |= {"kind": "custom", "target": plugin.target, "options": options}
    return parse_kind(PATCHER_KINDS, values, key)
