"""Keeps an item out of its own examples, which the harness does only where a task names one split for both."""

from copy import copy
from functools import cached_property
from typing import Any

from blt.errors import require


class OtherItems:
    """Stands in for a task's sampler. It leaves a draw as it is, unless that holds the item."""

    def __init__(self, task: Any) -> None:
        self.task, self.sampler, self.build_context = task, task.sampler, task.fewshot_context
        self.item: dict[str, Any] = {}
        task.sampler, task.fewshot_context = self, self._context

    def _context(self, doc: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        self.item = doc
        return self.build_context(doc, *arguments, **options)

    def set_rnd(self, seed: int) -> None:
        self.sampler.set_rnd(seed)

    def sample(self, n: int, **options: Any) -> Any:
        own = self._question(self.item, self.task.config)
        if n < len(self.sampler.df):
            drawn = self.sampler.sample(n=n, **options)
            if all(
                each != self.item and self._question(each, self.task.fewshot_cfg) != own for each in drawn
            ):
                return drawn
        others = [each for each, question in self._pool if each != self.item and question != own]
        require(
            len(others) >= n,
            f"num_fewshot={n} needs more examples than {self.task.config.task} has: {len(others)}, besides the item.",
        )
        return copy(self.sampler).replace_df(others).sample(n=n)

    @cached_property
    def _pool(self) -> list[tuple[dict[str, Any], object]]:
        return [(each, self._question(each, self.task.fewshot_cfg)) for each in self.sampler.df]

    def _question(self, item: dict[str, Any], templates: Any) -> object:
        """The question and its answer: the same for a copy with another id, case or wrong choices."""
        text = self.task.doc_to_text(item, templates.doc_to_text)
        target = self.task.doc_to_target(item, templates.doc_to_target)
        choices = self.task.doc_to_choice(item, templates.doc_to_choice) if templates.doc_to_choice else []
        # Either may be the number of a choice.
        return [
            str(choices[each] if isinstance(each, int) and each in range(len(choices)) else each)
            .strip()
            .casefold()
            for each in (text, target)
        ]
