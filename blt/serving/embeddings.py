"""OpenAI's embeddings, in and out."""

import base64
from typing import Any, Literal

import numpy as np

from blt.errors import require
from blt.models.base import Model
from blt.serving.bodies import Body, Limits, Prompts, listed, option, prompts_field
from blt.serving.completions import bytes_of
from blt.serving.worker import Piece


class EmbeddingRequest(Body):
    model: str | None = option("the model's name")
    input: Prompts = prompts_field()
    encoding_format: Literal["float", "base64"] | None = option("float or base64")

    neutral = {"user": None}  # noqa: RUF012

    def texts(self, model: Model, limits: Limits) -> list[bytes]:
        texts = [bytes_of(each) for each in listed(self.input)]
        require(texts and all(texts), "input cannot be empty, or hold an empty text.")
        require(
            sum(map(len, texts)) <= limits.max_prompt_bytes,
            f"A request's inputs can hold at most {limits.max_prompt_bytes:,} bytes.",
        )
        # One pass keeps all other requests waiting.
        most = model.config.context - 1
        require(
            max(map(len, texts)) <= most,
            f"An input can have at most {most:,} bytes, which the model's context holds.",
        )
        return texts


class EmbeddingReply:
    def __init__(self, request: EmbeddingRequest, texts: list[bytes], model: str) -> None:
        self.request, self.model, self.size = request, model, sum(map(len, texts))
        self._data: list[dict[str, Any]] = []

    def add(self, piece: Piece) -> None:
        vector = np.array(piece.embedding, "<f4")
        as_text = self.request.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()
        self._data.append({"object": "embedding", "index": piece.index, "embedding": embedding})

    def whole(self) -> dict[str, Any]:
        usage = {"prompt_tokens": self.size, "total_tokens": self.size}
        return {"object": "list", "data": self._data, "model": self.model, "usage": usage}
