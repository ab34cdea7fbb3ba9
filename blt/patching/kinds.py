"""Every kind of patcher, by the name that configs and model folders use."""

from blt.patching.base import Patcher, PatcherConfig
from blt.patching.custom import CustomConfig, import_patcher
from blt.patching.entropy import EntropyConfig
from blt.patching.fixed import SpaceConfig, SpacePatcher, StridedConfig, StridedPatcher
from blt.patching.subword import SubwordConfig, SubwordPatcher
from blt.patching.tokenization import Tokenization, TokenizationConfig
from blt.patching.vocabulary import Tokenizer

PATCHER_KINDS: dict[str, type[PatcherConfig]] = {
    config.kind: config
    for config in (EntropyConfig, StridedConfig, SpaceConfig, SubwordConfig, TokenizationConfig, CustomConfig)
}


def with_tokenizer(config: SubwordConfig | TokenizationConfig, tokenizer: Tokenizer) -> Patcher:
    return (
        SubwordPatcher(config, tokenizer)
        if isinstance(config, SubwordConfig)
        else Tokenization(config, tokenizer)
    )


def from_config_alone(config: PatcherConfig) -> Patcher:
    """A patcher that needs neither an entropy model nor a vocabulary."""
    if isinstance(config, StridedConfig):
        return StridedPatcher(config)
    if isinstance(config, SpaceConfig):
        return SpacePatcher(config)
    assert isinstance(config, CustomConfig)
    return import_patcher(config)
