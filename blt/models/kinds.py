"""Every kind of model, by the name that configs and model folders use."""

from collections.abc import Mapping

from blt.models.base import ModelConfig
from blt.models.blt.model import BLTConfig
from blt.models.byte_cnn import ByteCNNConfig
from blt.models.byte_lm import ByteLMConfig
from blt.models.hnet.model import HNetConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig
from blt.plugins import TARGET, Plugin, import_class
from blt.schema import parse, parse_kind

MODEL_KINDS: dict[str, type[ModelConfig]] = {
    "blt": BLTConfig,
    "byte_lm": ByteLMConfig,
    "byte_cnn": ByteCNNConfig,
    "hnet": HNetConfig,
    "megabyte": MegabyteConfig,
    "token_lm": TokenLMConfig,
}


def parse_model(values: object, key: str = "model") -> ModelConfig:
    """A built-in kind's config, or a user's. This imports the class that `_target_` names."""
    if not isinstance(values, Mapping) or TARGET not in values:
        return parse_kind(MODEL_KINDS, values, key)
    plugin = Plugin.of(values)
    return parse(import_class(plugin.target, ModelConfig), plugin.options, key)  # type: ignore[type-abstract]
