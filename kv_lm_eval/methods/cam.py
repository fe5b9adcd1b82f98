from dataclasses import dataclass, replace

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.streaming import Streaming
from kv_lm_eval.validation import PositiveInt

_BLOCK = 128  # leaving entries at a time


def _distances(rows: int, columns: int, device: "torch.device") -> Tensor:
    """How far each column lies after each row."""
    return torch.arange(columns, device=device) - torch.arange(rows, device=device)[:, None]


def _merge_chances(layer: Layer, start: int, stop: int, recent: int) -> Tensor:
    """For the entries from `start` to `stop`, as (batch, KV heads, count).

    An entry is pushed out of the window by the token `recent` places later. Its chance is that token's attention to
    it, over the mean attention to the entries that are then in the window.
    """
    skipped = layer.length - layer.queries.shape[2]  # online, only the newest queries are there
    queries = layer.grouped(layer.queries[:, :, start + recent - skipped : stop + recent - skipped].float())
    keys = layer.keys[:, :, start : stop + recent].float()
    logits = (layer.scale * queries.flatten(2, 3) @ keys.mT).unflatten(2, queries.shape[2:4])
    distances = _distances(stop - start, keys.shape[2], keys.device)
    logits.masked_fill_((distances < 0) | (distances > recent), -torch.inf)
    share = logits.softmax(-1).diagonal(dim1=-2, dim2=-1).mean(2)
    return share * recent / (1 - share).clamp(min=1e-12)


@dataclass(frozen=True, kw_only=True)
class CaM(Streaming):
    """Keeps sinks and a window, and by chance adds a value that leaves it to the next ones (Zhang et al., 2024).

    A context's entries leave one by one, as if it had been decoded.
    """

    name = "cam"
    version = 2
    recompresses = changes_entries = stochastic = True

    merge_span: PositiveInt = 32  # a merged value is shared equally among this many of the entries after it

    def queries_read(self, total: int) -> int:
        """One for each entry that can leave at a cut."""
        return max(self.decode_interval or 1, self.prefill_chunk or 1)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        values = layer.values.to(torch.float32, copy=True)
        draws = layer.random()
        window_start = layer.length - budget.recent
        reach = min(self.merge_span, budget.recent)
        for start in range(budget.sinks, window_start, _BLOCK):
            stop = min(start + _BLOCK, window_start)
            count = stop - start
            merges = draws[..., start:stop] < _merge_chances(layer, start, stop, budget.recent)
            distances = _distances(count, count + reach, values.device)
            receives = (distances > 0) & (distances <= reach)
            shares = (merges[..., None] & receives).mT / self.merge_span  # (batch, KV heads, receiver, giver)
            # An entry passes on what it has received too: leaving = own + shares @ leaving.
            leaving = torch.linalg.solve_triangular(
                -shares[:, :, :count], values[:, :, start:stop], upper=False, unitriangular=True
            )
            values[:, :, stop : stop + reach] += shares[:, :, count:] @ leaving
        return super().compress(replace(layer, values=values.to(layer.values.dtype)), budget)
