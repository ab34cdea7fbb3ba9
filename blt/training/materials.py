"""What a new patcher is built from."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from blt.data.store import ByteStore
from blt.formats.locating import locate
from blt.formats.opening import open_model
from blt.patching.entropy_pass import EntropySource
from blt.vocabulary import Tokenizer, obtain_tokenizer

log = logging.getLogger(__name__)

_TOKENIZER_BYTES = 2**25


@dataclass(frozen=True)
class DataMaterials:
    stores: Callable[[], Sequence[ByteStore]]  # Called only if a tokenizer is to be trained.
    entropy_model: str | None
    trust_code: bool
    calibration_tolerance: float

    def entropy_source(self) -> EntropySource:
        log.info(f"Entropy model: {self.entropy_model}")
        folder = locate(str(self.entropy_model), takes_stage_one=True)
        return open_model(folder, self.trust_code).load_entropy_source(torch.device("cpu"))

    def tokenizer(self, name: str, vocab_size: int) -> Tokenizer:
        return obtain_tokenizer(name, vocab_size, self._texts)

    def _texts(self) -> Iterator[str]:
        stores = self.stores()
        for store in stores:
            for document in store.sample(_TOKENIZER_BYTES // len(stores), piece=2**14):
                yield bytes(document.data).decode(errors="ignore")
