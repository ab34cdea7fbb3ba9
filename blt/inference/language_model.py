"""A trained model with its patcher, as users meet it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, overload

import torch
from torch import Tensor

from blt.batch import Batch, to_bytes
from blt.config.schema import parse
from blt.data.windows import BATCH_BYTES, window_batches
from blt.documents import Document
from blt.errors import require
from blt.formats.folder import describe, named_as_stored, write_model_folder
from blt.formats.load import open_model
from blt.formats.lora_merge import merged
from blt.formats.weights import stored_tensors
from blt.generation.completion import Completion, Text, Variants
from blt.generation.engine import Engine, wanted_alternatives
from blt.generation.sampling import Sampling
from blt.inference.chat_prompts import CHAT_BYTES, fitting_prompt, reply_lead, template_of
from blt.inference.labels import predictions
from blt.inference.placement import usable_device, weight_type
from blt.inference.scoring import States, entropies_of, scores, split_into_patches, states_of
from blt.models.base import Model
from blt.models.build import cast
from blt.nn.int8 import is_int8, parameters_in, to_int8
from blt.patching.base import Patcher, cuts_of
from blt.text.chat import messages_of

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class LanguageModel:
    model: Model
    patcher: Patcher | None = None
    patch_size: float | None = None  # In training, where that is known.
    step: int | None = None  # If it is a checkpoint, or a run's best model.
    _warned: set[str] = field(default_factory=set, init=False, compare=False)

    @overload
    def log_probs(self, text: str | bytes) -> Tensor: ...
    @overload
    def log_probs(self, text: list[str] | list[bytes] | list[str | bytes]) -> list[Tensor]: ...

    def log_probs(self, text: Any) -> Any:
        """[bytes]: the natural log-probability of each byte, given those before it. A list gives a list."""
        values = [each for each, _ in self.score(_documents(text))]
        return values if isinstance(text, list | tuple) else values[0]

    def loss(self, texts: str | bytes | Sequence[str | bytes]) -> Tensor:
        """The mean over all bytes of their loss in nats, ready for `backward`."""
        documents = _documents(texts)
        size = sum(len(document.data) for document in documents)
        require(size, "The loss needs at least one byte of text.")
        batches = map(self.prepare, window_batches(documents, self.model.config.context, BATCH_BYTES))
        return (
            torch.stack([(self.model.losses(batch) * batch.scored).sum() for batch in batches]).sum() / size
        )

    @overload
    def entropies(self, text: str | bytes) -> Tensor: ...
    @overload
    def entropies(self, text: list[str] | list[bytes] | list[str | bytes]) -> list[Tensor]: ...

    def entropies(self, text: Any) -> Any:
        """[bytes]: in nats, of the prediction of each byte; the entropy model's if there is one. A list gives a list."""
        values = entropies_of(self.model, self.patcher, _documents(text))
        return values if isinstance(text, list | tuple) else values[0]

    @overload
    def states(self, text: str | bytes, *, grad: bool = ...) -> States: ...
    @overload
    def states(
        self, text: list[str] | list[bytes] | list[str | bytes], *, grad: bool = ...
    ) -> list[States]: ...

    def states(self, text: Any, *, grad: bool = False) -> Any:
        """The model's state after each byte, and after each of `patches(text)`. A list gives a list.

        With `grad` they have gradients, stay on the model's device, and have dropout if the model is in training mode.
        """
        states = states_of(self.model, self.prepare, _documents(text), grad)
        return states if isinstance(text, list | tuple) else states[0]

    def embed(self, texts: str | bytes | Sequence[str | bytes], *, grad: bool = False) -> Tensor:
        """[texts, width]: the mean of each text's byte states; zero for an empty one. One text gives [width]."""
        documents = _documents(texts)
        require(documents, "There are no texts to embed.")
        means = [
            each.bytes.float().sum(0) / max(len(each.bytes), 1)
            for start in range(0, len(documents), 64)
            for each in states_of(self.model, self.prepare, documents[start : start + 64], grad)
        ]
        return torch.stack(means) if isinstance(texts, list | tuple) else means[0]

    def predict(self, texts: Any, *, probabilities: bool = False) -> Any:
        """A classifier's label for each text. A tagger's for each word of a list, or for each byte of a plain text.

        With `probabilities`, a dict of all labels stands for each, the likeliest first. One text needs no list.
        """
        is_one = isinstance(texts, str | bytes | bytearray | dict) or not isinstance(texts, Iterable)
        results = predictions(self.model, self.prepare, [texts] if is_one else list(texts), probabilities)
        return results[0] if is_one else results

    def score(
        self, documents: Sequence[Document], batch_bytes: int = BATCH_BYTES
    ) -> list[tuple[Tensor, bool]]:
        """For the bytes after each prompt: their log-probabilities, and whether all were the likeliest."""
        require(not isinstance(documents, Document), "score takes a list of documents.")
        return scores(self.model, self.patcher, documents, batch_bytes)

    def patches(self, text: str | bytes) -> list[bytes]:
        """The text's patches. Joined, they are its bytes."""
        model = self.model
        # A model that is not static may cut otherwise than its patcher.
        ends = (
            self.patcher
            if self.patcher and model.config.declares("is_static")
            else cuts_of(model, self.prepare)
        )
        return split_into_patches(to_bytes(text), ends, model.config.context, model.device)

    @overload
    def generate(self, prompt: Text, max_new_bytes: int = ..., **options: Any) -> Text: ...
    @overload
    def generate(self, prompt: list[Text], max_new_bytes: int = ..., **options: Any) -> list[Text]: ...

    def generate(self, prompt: Any, max_new_bytes: int = 256, *, batch_size: int = 32, **options: Any) -> Any:
        """The continuation of a prompt, or of each in a list. Text gives valid text; bytes give any bytes.

        Options: `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `repetition_penalty`, `repetition_length`,
        `seed`, `stop` (one string or several, left out of the result), `allow_eos`, and `draft` (bytes per round of
        self-speculative decoding). To steer it: `regex`, `choices`, `json_schema`, `logit_bias`, `logits_processor`
        and `suffix`.
        """
        Sampling.of(max_new_bytes, options)  # Those of `complete` alone would give nothing here.
        results = self.complete(prompt, max_new_bytes, batch_size=batch_size, **options)
        _require_met(results if isinstance(results, list) else [results])
        return [each.text for each in results] if isinstance(results, list) else results.text

    @overload
    def complete(self, prompt: Text, max_new_bytes: int = ..., **options: Any) -> Completion[Text]: ...
    @overload
    def complete(
        self, prompt: list[Text], max_new_bytes: int = ..., **options: Any
    ) -> list[Completion[Text]]: ...

    def complete(
        self,
        prompt: Any,
        max_new_bytes: int = 256,
        *,
        batch_size: int = 32,
        log_probs: bool = False,
        top_log_probs: int = 0,
        **options: Any,
    ) -> Any:
        """As `generate`, with each text's finish reason, its counts and on request its log-probabilities."""
        require(isinstance(batch_size, int) and batch_size > 0, "batch_size must be a positive whole number")
        sampling, alternatives = (
            Sampling.of(max_new_bytes, options),
            wanted_alternatives(log_probs, top_log_probs),
        )
        single = isinstance(prompt, str | bytes | bytearray) or not isinstance(prompt, Iterable)
        prompts = [prompt] if single else list(prompt)
        engine, variants = Engine(self, min(batch_size, len(prompts)) or 1), Variants()
        results = [
            engine.add(Completion(each, sampling, variants(to_bytes(each)), alternatives)) for each in prompts
        ]
        engine.run()
        return results[0] if single else results

    def stream(self, prompt: Text, max_new_bytes: int = 256, **options: Any) -> Iterator[Text]:
        """As `generate`, piece by piece. A piece of text never splits a character."""
        engine = Engine(self, 1)
        completion = engine.add(Completion(prompt, Sampling.of(max_new_bytes, options)))

        def pieces() -> Iterator[Text]:
            yield from engine.stream(completion)
            _require_met([completion])

        return pieces()

    def chat(
        self,
        messages: Any,
        max_new_bytes: int = CHAT_BYTES,
        *,
        stream: bool = False,
        drop_old_turns: bool = False,
        **options: Any,
    ) -> Any:
        """The assistant's reply, or with `stream` its pieces. A list of conversations gives a list.

        A message is a dict of `role` and `content`. The options are those of `generate`.
        A conversation past the context is refused, unless `drop_old_turns` lets it lose its start.
        """
        lead = reply_lead(template_of(self.model), Sampling.of(max_new_bytes, options))
        is_several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        require(not (stream and is_several), "stream takes one conversation.")
        rendered = (
            fitting_prompt(self.model, self.patcher, messages_of(each), drop_old_turns)
            for each in (messages if is_several else [messages])
        )
        # As text, so that the reply is valid text too. The template's marks stand in it as surrogates.
        prompts = [each.decode(errors="surrogateescape") for each in rendered]
        if stream:
            pieces = enumerate(self.stream(prompts[0], max_new_bytes, **options))
            return (each if index else each.removeprefix(lead) for index, each in pieces)
        replies = [each.removeprefix(lead) for each in self.generate(prompts, max_new_bytes, **options)]
        return replies if is_several else replies[0]

    def with_threshold(self, threshold: float) -> "LanguageModel":
        """The same weights under another entropy threshold. A lower one spends more compute per byte."""
        threshold = parse(float, threshold, "threshold")
        if self.patcher is None:
            return replace(self, model=self.model.with_threshold(threshold))
        return replace(self, patcher=self.patcher.with_threshold(threshold))

    def to(self, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None) -> Self:
        """Moves or casts the model in place, as torch does. The patcher follows it, and stays in fp32."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device  # type: ignore[unreachable, unused-ignore]
        model = self.model
        place = model.device if device is None else usable_device(device, dtype)
        wanted = dtype and weight_type(dtype, place)
        if is_int8(model):
            require(
                wanted in (None, torch.int8) and place.type == "cpu",
                "A model in int8 stays as it is, on the CPU. Load it again for another dtype or device.",
            )
            return self
        if wanted:
            cast(model, torch.float32 if wanted == torch.int8 else wanted)
        for part in (model, *([self.patcher] if self.patcher else [])):
            part.to(place)
        if wanted == torch.int8:
            weights = stored_tensors(model)
            to_int8(model, lambda name, rows: weights[name][rows], model.decides_patches)
        return self

    def save(self, folder: str | Path) -> None:
        """Write a model folder. The adapters of `optimizer.lora_rank` are merged in it."""
        require(
            not is_int8(self.model), "A model in int8 cannot be saved. Keep the folder that it came from."
        )
        weights = stored_tensors(self.model) | vars(self.model).get("whole_tables", dict)()
        require(
            all(type(value) is Tensor for value in weights.values()),
            "This model is sharded over a run's ranks, so one of them cannot save it. Load the run's checkpoint.",
        )
        tensors = named_as_stored(merged(weights, self.model), self.patcher)
        write_model_folder(Path(folder), describe(self.model, self.patcher, self.patch_size), tensors)

    def prepare(self, batch: Batch) -> Batch:
        """The batch on the model's device, patched if the model needs that."""
        batch = batch.to(self.model.device)
        return self.patcher.patch(batch) if self.patcher else batch

    def generates_with_cache(self) -> bool:
        """If not, it says why, once."""
        if (reason := self.model.why_uncached()) and reason not in self._warned:
            self._warned.add(reason)
            log.warning(
                f"Generating without a cache, since {reason}. The text is right, but comes more slowly."
            )
        return not reason

    def __repr__(self) -> str:
        size = parameters_in(self.model)
        return f"LanguageModel({self.model.config.kind}, {size:,} parameters, on {self.model.device})"


def load(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = torch.float32,
    trust_code: bool = False,
    context: int | None = None,
) -> LanguageModel:
    """Load a run folder, a model folder, Meta's or transformers' layout, or a hub id. A Llama loads as a token model.

    `trust_code` allows importing the classes that a model folder names: a user's model, mixer or patcher.
    `context` is the bytes in a window, if not the model's own.
    """
    require(isinstance(path, str | PathLike), f"path must name a folder or a hub id, not {path!r:.60}.")
    require(context is None or isinstance(context, int), f"context must be a whole number, not {context!r}.")
    device = usable_device(device, dtype)
    dtype = weight_type(dtype, device)
    stored = open_model(path, trust_code).with_context(context)
    return LanguageModel(
        stored.load_model(device, dtype), stored.load_patcher(device), stored.patch_size, stored.step
    )


def _require_met(completions: Sequence[Completion[Any]]) -> None:
    count = sum(each.is_unmet for each in completions)
    which = "the text" if len(completions) == 1 else f"{count:,} of {len(completions):,} texts"
    require(
        not count,
        f"The length limit has ended {which} short of the constraint.\n"
        "Raise max_new_bytes, or bound the constraint, as with {1,20} or maxLength.",
    )


def _documents(texts: Any) -> list[Document]:
    return [Document(to_bytes(text)) for text in (texts if isinstance(texts, list | tuple) else [texts])]
