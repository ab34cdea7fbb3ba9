"""Every kind of model, by the name that configs and model folders use."""

from blt.models.base import ModelConfig
from blt.models.blt_config import BLTConfig
from blt.models.byte_cnn import ByteCNNConfig
from blt.models.byte_lm import ByteLMConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig

MODEL_KINDS: dict[str, type[ModelConfig]] = {
    "blt": BLTConfig,
    "byte_lm": ByteLMConfig,
    "byte_cnn": ByteCNNConfig,
    "megabyte": MegabyteConfig,
    "token_lm": TokenLMConfig,
}
