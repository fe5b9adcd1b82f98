"""All that a batch runs with."""

from dataclasses import dataclass

from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.kernels import Backend
from kv_lm_eval.engine.limits import Limits
from kv_lm_eval.engine.logprobs import Picked, target_logprobs
from kv_lm_eval.engine.routing import Attend, RoutedModel


@dataclass(frozen=True)
class Runtime:
    model: RoutedModel
    anatomy: Anatomy
    backend: Backend
    limits: Limits
    graphs: bool  # whether decode steps may be captured as CUDA graphs

    def logprobs(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor, picks: Tensor) -> Picked:
        """Runs a pass and scores `picks`, (2, count): indices into `rows`, and their target tokens."""
        size = max(1, self.limits.logit_elements // self.anatomy.vocabulary)
        return target_logprobs(self.model.logit_chunks(tokens, positions, attend, rows, size), picks[0], picks[1])
