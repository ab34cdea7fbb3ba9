"""Every kind of patcher, by the name that configs and model folders use."""

from blt.patching.base import Patcher, PatcherConfig
from blt.patching.custom import CustomConfig, import_patcher
from blt.patching.entropy import EntropyConfig
from blt.patching.fixed import SpaceConfig, SpacePatcher, StridedConfig, StridedPatcher
from blt.patching.subword import SubwordConfig

PATCHER_KINDS: dict[str, type[PatcherConfig]] = {
    config.kind: config for config in (EntropyConfig, StridedConfig, SpaceConfig, SubwordConfig, CustomConfig)
}


def from_config_alone(config: PatcherConfig) -> Patcher:
    """A patcher that needs neither an entropy model nor a vocabulary."""
    if isinstance(config, StridedConfig):
        return StridedPatcher(config)
    if isinstance(config, SpaceConfig):
        return SpacePatcher(config)
    assert isinstance(config, CustomConfig)
    return import_patcher(config)
