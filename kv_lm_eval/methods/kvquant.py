import math
from dataclasses import dataclass, replace

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.checkpoints import Learned
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.recoding import EXACT_BYTES, Quantiser, Recoded

_TAIL = 0.005  # of the numbers at each end are outliers
_BINS, _ROUNDS = 2048, 50


def inlier_range(numbers: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    rank = math.ceil(_TAIL * (numbers.shape[axis] - 1))
    low, high = (numbers.topk(rank + 1, axis, largest).values.narrow(axis, rank, 1) for largest in (False, True))
    return low, high


def _mapped(numbers: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """[low, high] as [-1, 1], and which numbers lie in it."""
    return (2 * numbers - low - high) / (high - low).clamp(min=1e-12), (numbers >= low) & (numbers <= high)


def nearest_levels(numbers: Tensor, low: Tensor, high: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers as they come back, and which are outliers and stay exact."""
    mapped, inside = _mapped(numbers, low, high)
    nearest = levels[torch.bucketize(mapped.contiguous(), (levels[1:] + levels[:-1]) / 2)]
    return torch.where(inside, (nearest * (high - low) + low + high) / 2, numbers), ~inside


def _k_means(mapped: Tensor, count: int) -> Tensor:
    weights, centres = mapped.histc(_BINS, -1, 1), (torch.arange(_BINS) + 0.5) * 2 / _BINS - 1
    levels = (torch.arange(count) + 0.5) * 2 / count - 1
    for _ in range(_ROUNDS):
        nearest = torch.bucketize(centres, (levels[1:] + levels[:-1]) / 2)
        mass, moment = (torch.zeros(count).index_add(0, nearest, each) for each in (weights, weights * centres))
        levels = torch.where(mass > 0, moment / mass, levels)
    return levels


def by_token(entries: Tensor) -> Tensor:
    """(batch, KV heads, n, d) -> (batch, n, all channels), in float32."""
    return entries.float().transpose(1, 2).flatten(2)


@dataclass(frozen=True, kw_only=True)
class KVQuant(Quantiser, Learned):
    """Rounds keys before RoPE, and values, to calibrated levels, and keeps outliers exact (arXiv 2401.18079)."""

    name = "kvquant"
    command = "calibrate --method kvquant"
    needs_rope = True
    widths = (4, 3, 2)
    overhead_bits = 0.32

    bits: int = 3

    @classmethod
    def calibrate(cls, index: int, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        """From one layer's unrotated keys and its values, (tokens, all channels)."""
        low, high = inlier_range(keys, 0)
        found = {f"{index}.low": low, f"{index}.high": high}
        for part, (mapped, inside) in {
            "keys": _mapped(keys, low, high),
            "values": _mapped(values, *inlier_range(values, 1)),
        }.items():
            found |= {f"{index}.{part}.{bits}": _k_means(mapped[inside], 2**bits) for bits in cls.widths}
        return found

    def recode(self, layer: Layer, entries: Entries, below: Entries | None, above: int, layers: int) -> list[Recoded]:
        assert layer.rotation is not None
        table, positions = self.tensors(entries.keys.device), layer.positions.gather(2, entries.indices)
        keys, values = by_token(layer.rotation.turn(entries.keys.float(), -positions)), by_token(entries.values)
        key_range = table[f"{layer.index}.low"], table[f"{layer.index}.high"]
        keys, odd_keys = nearest_levels(keys, *key_range, table[f"{layer.index}.keys.{self.bits}"])
        values, odd_values = nearest_levels(
            values, *inlier_range(values, 2), table[f"{layer.index}.values.{self.bits}"]
        )
        keys, values = (x.unflatten(2, (positions.shape[1], -1)).transpose(1, 2) for x in (keys, values))
        keys, values = layer.rotation.turn(keys, positions).to(entries.keys), values.to(entries.values)
        keys[:, :, 0], values[:, :, 0] = entries.keys[:, :, 0], entries.values[:, :, 0]  # the first entry stays exact
        coded, channels = odd_keys.shape[1] - 1, odd_keys.shape[2]
        outliers = odd_keys[:, 1:].sum((1, 2)) + odd_values[:, 1:].sum((1, 2))
        size = 2 * channels * (EXACT_BYTES + coded * self.bits / 8) + 4 * (outliers + coded)
        return [Recoded(replace(entries, keys=keys, values=values), size)]
