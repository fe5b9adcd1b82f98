import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.similarity import Groups
from kv_lm_eval.validation import Bound, NonNegativeInt

_BLOCK = 64  # queries at a time
_WINDOW_SHARE = Fraction(20, 92)  # of the budget: the authors' window is 0.2 where the rest averages 0.72
_LOG_LEAST_WEIGHT = math.log(2**-14)  # the authors add float16's smallest normal number to each merging weight


def _window_masses(layer: Layer, recent: int, newest_weight: float) -> tuple[Tensor, Tensor]:
    """An entry's mass for a query is exp(logit), with no softmax. It is averaged over a KV head's query heads.

    Gives two logarithms, (batch, KV heads, n) each: of the masses' sum over the last `recent` queries, which weigh
    from 1 up to `newest_weight`; and of their plain mean over those of these queries that see the entry.
    """
    keys = layer.keys.float()
    queries = layer.grouped(layer.queries[:, :, -max(1, recent) :])
    group, count = queries.shape[2:4]
    index = torch.arange(layer.length, device=keys.device)
    query_index = index[-count:]
    log_weights = torch.linspace(1, newest_weight, count, device=keys.device).log()

    weighted_sum = plain_sum = torch.full_like(keys[..., 0], -torch.inf)
    for start in range(0, count, _BLOCK):
        rows = slice(start, start + _BLOCK)
        scaled = layer.scale * queries[:, :, :, rows].float()
        logits = (scaled.flatten(2, 3) @ keys.mT).unflatten(2, (group, -1))
        masses = logits.logsumexp(2) - math.log(group)  # (batch, KV heads, rows, n)
        masses.masked_fill_(query_index[rows, None] < index, -torch.inf)
        weighted_sum = torch.logaddexp(weighted_sum, (masses + log_weights[rows, None]).logsumexp(2))
        plain_sum = torch.logaddexp(plain_sum, masses.logsumexp(2))
    seen_by = (layer.length - index).clamp(max=count)
    return weighted_sum, plain_sum - seen_by.log()


@dataclass(frozen=True, kw_only=True)
class KeepKV(Eviction):
    """Merges dropped entries into very similar kept ones, and counts them as votes in attention (Tian et al., 2025).

    It follows the authors' code, in which a merged key is a weighted mean. The paper also scales it.
    """

    name = "keepkv"
    version = 2
    has_online_form = recompresses = changes_entries = True

    num_sink: NonNegativeInt = 4
    sim_threshold: float = 0.8  # a dropped entry merges if its key's cosine with a kept one is at least this
    # How much the window's newest query counts in the ranking, against 1 for its oldest.
    distance_weight: Annotated[float, Bound(lambda weight: weight > 0, "above 0")] = 1.2

    def split(self, length: int, total: int) -> Budget:
        return Budget.fit(total, self.num_sink, self._window(total))

    def queries_read(self, total: int) -> int:
        return max(1, self._window(total))

    def _window(self, total: int) -> int:
        return math.ceil(total * _WINDOW_SHARE) if self.num_recent is None else self.num_recent

    def _masses(self, layer: Layer, recent: int) -> tuple[Tensor, Tensor]:
        key = ("window masses", recent, self.distance_weight)
        return layer.shared(key, lambda: _window_masses(layer, recent, self.distance_weight))

    def score(self, layer: Layer, recent: int) -> Tensor:
        weighted_sum, _ = self._masses(layer, recent)
        return weighted_sum

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept = super().compress(layer, budget)
        _, mean = self._masses(layer, budget.recent)
        log_weights = torch.logaddexp(mean, torch.full_like(mean, _LOG_LEAST_WEIGHT))
        groups = Groups(layer, kept, lambda cosines: cosines >= self.sim_threshold, log_weights)
        return groups.merged(kept, groups.weighted_mean(layer.keys), layer, biased=True)
