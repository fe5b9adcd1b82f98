"""All that a batch runs with."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.graphs import Graphs
from kv_lm_eval.engine.kernels import Backend
from kv_lm_eval.engine.limits import Limits
from kv_lm_eval.engine.logprobs import Picked, target_logprobs
from kv_lm_eval.engine.projections import projecting
from kv_lm_eval.engine.routing import RoutedModel
from kv_lm_eval.methods.palu import Palu


@dataclass(frozen=True, eq=False)
class Runtime:
    model: RoutedModel
    anatomy: Anatomy
    backend: Backend
    limits: Limits
    tokenizer: Any
    graphs: Graphs | None  # where decode steps may be captured

    def with_long_rope(self) -> "Runtime":
        return replace(self, model=replace(self.model, anchor=self.anatomy.rope_switch))

    def projecting(self, method: Palu | None) -> AbstractContextManager[None]:
        return projecting(self.model.model, self.anatomy, method)

    def logprobs(self, hidden: Tensor, rows: Sequence[int], targets: Sequence[int]) -> Picked:
        """Scores each target after its row of hidden states. The head sees a bounded number of them at a time."""
        chunks = map(self.model.head, hidden.split(max(1, self.limits.logit_elements // self.anatomy.vocabulary)))
        return target_logprobs(chunks, self.model.tensor(rows), self.model.tensor(targets))
