"""A head that a config adds to any model, for a task other than the next byte."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import PlainValidator
from torch import nn

from blt.batch import Batch
from blt.config.plugins import LABEL_HEAD, TARGET, Plugin
from blt.models.output import Output, Term


class TaskHead(nn.Module, ABC):
    """The constructor gets the width of the state "bytes", and then the keys beside its `_target_`."""

    __call__: Callable[..., Mapping[str, Term]]

    @abstractmethod
    def forward(self, output: Output, batch: Batch) -> Mapping[str, Term]:
        """Its loss terms. It may read all of a segment, since the next byte's logits do not depend on it."""


def _head(values: Any) -> Plugin:
    return Plugin.of({TARGET: LABEL_HEAD, **values} if isinstance(values, Mapping) else values)


HeadField = Annotated[Plugin, PlainValidator(_head)]
