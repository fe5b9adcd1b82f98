"""Cuts the middle of a layer into runs of near-equal length, each of which becomes one entry."""

from collections.abc import Callable

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import with_protected
from kv_lm_eval.methods.lazy import Tensor, torch


def gather_runs(entries: Tensor, edges: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """(batch, KV heads, runs, longest, d) with zeros past a run's end, and which places are inside a run."""
    members = edges[:-1, None] + torch.arange(longest, device=edges.device)
    inside = members < edges[1:, None]
    return entries[:, :, members.clamp(max=entries.shape[2] - 1)] * inside[..., None], inside


def run_means(entries: Tensor, edges: Tensor, longest: int) -> Tensor:
    return gather_runs(entries, edges, longest)[0].sum(3, dtype=torch.float32) / edges.diff()[:, None]


def merge_runs(layer: Layer, budget: Budget, merge: Callable[[Tensor, Tensor, int], Tensor]) -> Entries:
    """`merge(pairs, edges, longest)` turns (..., n, 2d) keys and values into one pair per run between the edges."""
    end = layer.length - budget.recent
    middle = end - budget.sinks
    edges = budget.sinks + torch.arange(budget.slots + 1, device=layer.keys.device) * middle // budget.slots
    pairs = layer.shared("pairs", lambda: torch.cat([layer.keys, layer.values], -1))
    merged = merge(pairs, edges, -(-middle // budget.slots)).to(pairs.dtype)
    keys, values = torch.cat([pairs[:, :, : budget.sinks], merged, pairs[:, :, end:]], 2).chunk(2, -1)
    last_of_run = (edges[1:] - 1).expand(*layer.keys.shape[:2], -1)
    return Entries(keys, values, with_protected(last_of_run, layer.length, budget))
