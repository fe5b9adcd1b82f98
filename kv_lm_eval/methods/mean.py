from dataclasses import dataclass

import torch
from torch import Tensor

from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import with_protected
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class Mean(Compressor):
    """Cuts the middle into runs of near-equal length and averages each run's keys and values."""

    name = "mean"

    num_sink: NonNegativeInt = 4
    num_recent: NonNegativeInt = 8

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        device, end = layer.keys.device, layer.length - budget.recent
        middle = end - budget.sinks
        edges = budget.sinks + torch.arange(budget.slots + 1, device=device) * middle // budget.slots
        members = edges[:-1, None] + torch.arange(-(-middle // budget.slots), device=device)  # (slots, longest run)
        inside = members < edges[1:, None]

        def merge(entries: Tensor) -> Tensor:
            runs = entries[:, :, members.clamp(max=end - 1)] * inside[..., None]
            means = runs.sum(3, dtype=torch.float32) / edges.diff()[:, None]
            return torch.cat([entries[:, :, : budget.sinks], means.to(entries.dtype), entries[:, :, end:]], 2)

        last_of_run = (edges[1:] - 1).expand(*layer.keys.shape[:2], -1)
        return Entries(merge(layer.keys), merge(layer.values), with_protected(last_of_run, layer.length, budget))
