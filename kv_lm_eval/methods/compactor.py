from dataclasses import dataclass

from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import F, Tensor, torch
from kv_lm_eval.validation import NonNegativeInt, PositiveInt


def leverage(rows: Tensor, ridge: float) -> Tensor:
    """Of each of (..., n, d) rows, once they are centred."""
    centred = (rows - rows.mean(-2, keepdim=True)).to(torch.float32 if rows.is_mps else torch.float64)
    gram = centred.mT @ centred + ridge * torch.eye(rows.shape[-1], device=rows.device)
    return (centred @ torch.linalg.inv_ex(gram).inverse * centred).sum(-1).float()


def _standardised(scores: Tensor) -> Tensor:
    """Over a layer's heads and positions, and never over the batch."""
    spread, mean = torch.std_mean(scores, (1, 2), correction=0, keepdim=True)
    return (scores - mean) / spread.clamp(min=1e-6)


@dataclass(frozen=True, kw_only=True)
class Compactor(Eviction):
    """Keeps outlying keys, and those that their chunk attends to without a causal mask (arXiv 2507.08143)."""

    name = "compactor"
    needs_rope = scores_by_budget = True

    num_sink: NonNegativeInt = 8
    num_recent: NonNegativeInt = 4
    sketch: PositiveInt = 48
    chunk: PositiveInt = 256

    def score(self, layer: Layer, recent: int) -> Tensor:
        """The attention part, over the whole layer. Selection blends it by the budget: see `middle_scores`."""
        return self._parts(layer, slice(None))[0]

    def middle_scores(self, layer: Layer, budget: Budget) -> Tensor:
        middle = slice(budget.sinks, layer.length - budget.recent)
        attended, outlying = layer.shared((self, middle.start, middle.stop), lambda: self._parts(layer, middle))
        return attended + (1 - budget.total / layer.length) * outlying

    def _parts(self, layer: Layer, middle: slice) -> tuple[Tensor, Tensor]:
        assert layer.rotation is not None
        keys, queries = layer.keys[:, :, middle].float(), layer.grouped(layer.queries[:, :, middle].float())
        sketch = torch.randn(keys.shape[-1], self.sketch, generator=torch.Generator().manual_seed(0)) / self.sketch**0.5
        outlying = leverage(layer.rotation.turn(keys, -layer.positions[:, :, middle]) @ sketch.to(keys.device), 0.01)
        chunks = zip(queries.split(self.chunk, 3), keys.split(self.chunk, 2), strict=True)
        received = torch.cat([(q.flatten(2, 3) @ k.mT).softmax(-1).sum(2) for q, k in chunks], 2) / queries.shape[2]
        attended = F.avg_pool1d(received * layer.values[:, :, middle].float().norm(dim=-1), 3, stride=1, padding=1)
        return _standardised(attended), _standardised(outlying)
