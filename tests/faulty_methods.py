"""Users' methods: sound ones, and one for each mistake."""

from dataclasses import dataclass, replace

import torch

from kv_lm_eval.methods import Budget, Compressor, Eviction, Quantiser, Recoded, per_entry
from kv_lm_eval.methods.h2o import H2O


class FarFromMean(Eviction):
    """Each score depends on all the other entries."""

    has_online_form = True

    def score(self, layer, recent):
        return (layer.keys - layer.keys.mean(2, keepdim=True)).norm(dim=-1)


class FarFromMeanH2O(H2O):
    """It must not inherit H2O's promise."""

    def score(self, layer, recent):
        return FarFromMean.score(self, layer, recent)


class FarFromMeanByCompress(Compressor):
    """Its indices are in no order."""

    has_online_form = True

    def compress(self, layer, budget):
        scores = FarFromMean.score(self, layer, budget.recent)
        scores[..., : budget.sinks] = scores[..., layer.length - budget.recent :] = torch.inf
        return layer.take(scores.topk(budget.total).indices)


class LastFourQueries(Eviction):
    has_online_form = True

    def queries_read(self, total):
        return 4

    def score(self, layer, recent):
        return layer.attention(last=4)


@dataclass(frozen=True, kw_only=True)
class Rounding(Quantiser):
    widths = (8, 4)
    bits: int = 4

    def rounded(self, numbers):
        step = numbers.abs().amax(-1, keepdim=True) / (2 ** (self.bits - 1) - 1)
        return (numbers / step).round() * step

    def recode(self, layer, entries, below, above, layers):
        rounded = replace(entries, keys=self.rounded(entries.keys), values=self.rounded(entries.values))
        return [Recoded(rounded, 2 * entries.keys[0].numel() * self.bits / 8)]


class Raises(Eviction):
    def score(self, layer, recent):
        raise RuntimeError("not written yet")


class Overspends(FarFromMean):
    def split(self, length, total):
        return Budget.fit(total + 1, self.num_sink, self.num_recent or 0)


class KeepsTheStart(Compressor):
    def compress(self, layer, budget):
        return layer.take(torch.arange(budget.total).expand(*layer.keys.shape[:2], -1))


class ZeroesValues(FarFromMean):
    def compress(self, layer, budget):
        kept = super().compress(layer, budget)
        return replace(kept, values=kept.values * 0)


class ZeroesAllValues(ZeroesValues):
    has_online_form = False

    def allot(self, length, total, layers):
        return [Budget(0, length, 0)] * layers


class ZeroesAllValuesOnline(ZeroesValues):
    def split(self, length, total):
        return Budget(0, length, 0)


class MixesRows(FarFromMean):
    def score(self, layer, recent):
        return (layer.keys - layer.keys.mean(0)).norm(dim=-1)


class SharesAcrossBudgets(FarFromMean):
    def middle_scores(self, layer, budget):
        sign = layer.shared("sign", lambda: 1 if budget.total > 50 else -1)
        return sign * super().middle_scores(layer, budget)


class DrawsItsOwn(FarFromMean):
    def score(self, layer, recent):
        return torch.rand(layer.keys.shape[:3])


class FalselyPerEntry(FarFromMean):
    @per_entry
    def score(self, layer, recent):
        return super().score(layer, recent)


class RoundsNothing(Rounding):
    def rounded(self, numbers):
        return numbers


class RoundsToZero(Rounding):
    def rounded(self, numbers):
        return numbers * 0


class ClaimsTooFewBytes(Rounding):
    def recode(self, *given):
        return [replace(each, bytes=each.bytes / 2) for each in super().recode(*given)]


class RoundsTheWholeLayer(Rounding):
    def recode(self, layer, entries, *others):
        return super().recode(layer, layer.take(layer.positions), *others)
