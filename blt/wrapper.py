"""What transformers imports from an export that has no native form there. Everything is left to our own model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizer,
)
from transformers.utils.generic import ModelOutput

from blt.batch import BOS, Batch, to_bytes
from blt.data.windows import window_start
from blt.errors import BLTError, require
from blt.formats.load import open_model
from blt.formats.wrapped import MODEL_TYPE, write_wrapped
from blt.generation.following import Follower
from blt.inference.language_model import LanguageModel, load
from blt.io.files import atomic_folder
from blt.text.chat import messages_of

_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "token")

_HARMLESS = ("return_dict", "use_cache", "position_ids", "logits_to_keep")  # Positions follow from the mask.


def _folder(name: str | Path, options: Mapping[str, Any]) -> Path:
    if not Path(name).is_dir():
        name = str(
            snapshot_download(str(name), **{key: options[key] for key in _OF_THE_HUB if key in options})
        )
    return Path(name, options.get("subfolder") or "")


class ByteLatentConfig(PreTrainedConfig):
    model_type = MODEL_TYPE


@dataclass
class _Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None


class ByteLatentForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ByteLatentConfig
    accepts_loss_kwargs = False

    def __init__(self, config: ByteLatentConfig, lm: LanguageModel) -> None:
        super().__init__(config)
        self.post_init()  # First, or it would draw new weights.
        self.model, self._lm = lm.model.requires_grad_(), lm

    @classmethod
    def from_pretrained(cls, name: str | Path, *_: Any, **options: Any) -> Self:  # type: ignore[override]
        place: Any = options.get("device_map") or "cpu"
        dtype: Any = options.get("dtype") or options.get("torch_dtype")
        place = place.get("") if isinstance(place, Mapping) else place
        require(place is not None, "device_map must name one device: this model cannot be split by layers.")
        require(not options.get("quantization_config"), "transformers cannot quantise this model.")
        folder = _folder(name, options)
        config = options.get("config") or ByteLatentConfig.from_pretrained(folder)
        dtype = config.dtype if dtype in (None, "auto") else dtype
        lm = load(folder, device=place, dtype=dtype, trust_code=bool(options.get("trust_remote_code")))
        model = cls(config, lm)
        model.generation_config = GenerationConfig.from_pretrained(folder)
        model.eval()
        return model

    def save_pretrained(self, folder: str | Path, *_: Any, **__: Any) -> None:  # type: ignore[override]
        with atomic_folder(Path(folder).absolute(), file_by_file=True) as draft:
            write_wrapped(draft, self.model, self._lm.patcher, self._lm.patch_size)

    @property
    def lm(self) -> LanguageModel:
        """Its patcher is no submodule, so that it stays in fp32. Here it follows the model's device."""
        return self._lm.to()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        follower: Follower | None = None,
        **others: Any,
    ) -> _Output:
        """Padding is left out, wherever it stands, and has logits of 0."""
        asked = [
            key
            for key, value in others.items()
            if value is not None and value is not False and key not in _HARMLESS
        ]
        require(not asked, f"This model does not take {', '.join(asked)}. model.lm.states gives its states.")
        is_real = (
            torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        )
        require(is_real.any(1).all(), "Each text needs at least one id that is not padding.")
        texts = [ids[real].tolist() for ids, real in zip(input_ids.cpu(), is_real.cpu(), strict=True)]
        if follower:
            return _Output(logits=follower.next_logits(texts)[:, None].to(input_ids.device))
        flat = self._logits(texts)
        logits = flat.new_zeros(*input_ids.shape, flat.shape[1]).index_put((is_real.to(flat.device),), flat)
        if labels is None:
            return _Output(logits=logits)
        targets = labels[:, 1:].masked_fill(~(is_real[:, 1:] & is_real[:, :-1]), -100).to(flat.device)
        return _Output(F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten()), logits)

    def _logits(self, texts: Sequence[list[int]]) -> Tensor:
        lm = self.lm
        if lm.patcher and lm.patcher.token_vocabulary():  # The tokenizer has done the patcher's work.
            return lm.model.run(Batch.of_inputs(texts).to(lm.model.device)).logits
        windows, known = zip(
            *(each for ids in texts for each in _windows(ids, lm.model.config.context)), strict=True
        )
        logits = lm.model.run(lm.prepare(Batch.of_inputs(windows))).logits.split([*map(len, windows)])
        return torch.cat([each[count:] for each, count in zip(logits, known, strict=True)])

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def generate(self, *arguments: Any, **options: Any) -> Any:
        return super().generate(*arguments, **options, followers=[])

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, followers: list[Follower], attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        """`followers` gets the cache of one call to `generate`."""
        followers[:] = followers or [Follower(self.lm, len(input_ids))]
        return {"input_ids": input_ids, "attention_mask": attention_mask, "follower": followers[0]}


def _windows(ids: list[int], context: int) -> Iterator[tuple[list[int], int]]:
    """By the window rule. Each comes with the number of its positions that an earlier one has had."""
    done = 0
    while done < len(ids):
        start = window_start(done, context)
        yield ids[start : start + context], done - start
        done = start + context


class ByteLatentTokenizer(PreTrainedTokenizer):
    """For a model whose ids are tokens, or bytes with flags. A text's ids always begin with the one that starts it."""

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, folder: Path, trust_code: bool, **options: Any) -> None:
        stored = open_model(folder, trust_code)
        patcher = stored.load_patcher(torch.device("cpu"))
        ids = patcher.token_vocabulary() if patcher else None
        assert ids
        self.ids, self.template = ids, stored.config.chat_template
        end = self._convert_id_to_token(self.ids.end_ids[0])
        options = {"padding_side": "left", "chat_template": self.template and "Its own"} | options
        super().__init__(
            eos_token=end, pad_token=end, split_special_tokens=True, special_tokens_pattern="none", **options
        )

    @classmethod
    def from_pretrained(cls, name: str | Path, *_: Any, **options: Any) -> Self:  # type: ignore[override]
        own = {key: options[key] for key in ("padding_side", "model_max_length") if key in options}
        return cls(_folder(name, options), bool(options.get("trust_remote_code")), **own)

    def save_pretrained(self, *_: Any, **__: Any) -> tuple[()]:
        """It lies in the model's files."""
        return ()

    @property
    def vocab_size(self) -> int:
        return len(self.ids.spellings)

    def get_vocab(self) -> dict[str, int]:
        return {self._convert_id_to_token(each): each for each in range(self.vocab_size)}

    def tokenize(self, text: str, **_: Any) -> list[str]:  # type: ignore[override]
        return [*map(self._convert_id_to_token, self.ids.inputs(BOS, to_bytes(text)))]

    def _convert_id_to_token(self, index: int) -> str:
        return f"{index}:{self.ids.spellings[index].decode(errors='backslashreplace')}"

    def _convert_token_to_id(self, token: str) -> int:
        return int(token.partition(":")[0])

    def _decode(self, token_ids: int | list[int], *_: Any, **__: Any) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return b"".join(self.ids.spellings[each] for each in ids).decode(errors="replace")

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Any,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **options: Any,
    ) -> Any:
        if self.template is None:
            raise BLTError("This model has no chat template.")
        require(add_generation_prompt, "This template writes prompts only. Pass add_generation_prompt=True.")
        require(not options.get("tools"), "Tools are not supported.")
        is_several = isinstance(conversation[0], list | tuple)
        texts = [
            self.template.prompt(messages_of(each)).decode(errors="surrogateescape")
            for each in (conversation if is_several else [conversation])
        ]
        text = texts if is_several else texts[0]
        if not tokenize:
            return text
        encoded = self(text, **{key: options[key] for key in ("padding", "return_tensors") if key in options})
        return encoded if return_dict else encoded["input_ids"]
