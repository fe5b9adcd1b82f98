from dataclasses import dataclass, replace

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
    needs_rope = True

    num_sink: NonNegativeInt = 8
    num_recent: NonNegativeInt = 4
    sketch: PositiveInt = 48
    chunk: PositiveInt = 256

    def score(self, layer: Layer, recent: int) -> Tensor:
        """The attention part. `middle_scores` blends it with leverage, by the budget."""
        keys, queries = layer.keys.float(), layer.grouped(layer.queries.float())
        chunks = zip(queries.split(self.chunk, 3), keys.split(self.chunk, 2), strict=True)
        received = torch.cat([(q.flatten(2, 3) @ k.mT).softmax(-1).sum(2) for q, k in chunks], 2) / queries.shape[2]
        return F.avg_pool1d(received * layer.values.float().norm(dim=-1), 3, stride=1, padding=1)

    def _leverage(self, layer: Layer) -> Tensor:
        assert layer.rotation is not None
        keys = layer.rotation.turn(layer.keys.float(), -layer.positions)
        sketch = torch.randn(keys.shape[-1], self.sketch, generator=torch.Generator().manual_seed(0)) / self.sketch**0.5
        return leverage(keys @ sketch.to(keys.device), 0.01)

    def middle_scores(self, layer: Layer, budget: Budget) -> Tensor:
        def parts() -> tuple[Tensor, Tensor]:
            span = slice(budget.sinks, layer.length - budget.recent)
            middle = replace(
                layer,
                keys=layer.keys[:, :, span],
                values=layer.values[:, :, span],
                queries=layer.queries[:, :, span],
                positions=layer.positions[:, :, span],
            )
            return _standardised(self.score(middle, 0)), _standardised(self._leverage(middle))

        attended, outlying = layer.shared((self, budget.sinks, budget.recent), parts)
        return attended + (1 - budget.total / layer.length) * outlying
