from dataclasses import dataclass

from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import F, Tensor, torch
from kv_lm_eval.validation import NonNegativeInt, PositiveInt


@dataclass(frozen=True, kw_only=True)
class ExpectedAttention(Eviction):
    """Keeps what future queries, taken to be Gaussian like the past ones, would attend to (arXiv 2510.00636)."""

    name = "expected_attention"
    needs_rope = True

    num_sink: NonNegativeInt = 4
    num_recent: NonNegativeInt = 0
    future: PositiveInt = 512  # positions after the context, whose rotations are averaged
    epsilon: float = 0.0

    def score(self, layer: Layer, recent: int) -> Tensor:
        assert layer.rotation is not None
        skipped, positions = min(self.num_sink, layer.length - 1), layer.positions[0, 0]
        unturned = layer.rotation.turn(layer.queries[:, :, skipped:].float(), -positions[skipped:])
        ahead = positions[-1] + 1 + torch.arange(self.future, device=positions.device)
        queries = layer.scale * layer.grouped(layer.rotation.mean_turn(unturned, ahead))  # (..., group, n, d)
        mean = queries.mean(3, keepdim=True)
        covariance = (queries - mean).mT @ (queries - mean) / queries.shape[3]
        keys = layer.keys[:, :, None, skipped:].float()
        expected = (keys * (mean + keys @ covariance / 2)).sum(-1).softmax(-1).mean(2)
        scores = (expected + self.epsilon) * layer.values[:, :, skipped:].float().norm(dim=-1)
        return F.pad(scores, (skipped, 0), value=-torch.inf)  # the budget protects those sinks that fit
