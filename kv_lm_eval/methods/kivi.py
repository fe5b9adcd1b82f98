from dataclasses import dataclass, replace

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.recoding import EXACT_BYTES, Quantiser, Recoded

GROUP, RESIDUAL = 32, 128


def rounded(groups: Tensor, bits: int, axis: int) -> Tensor:
    """Each group along `axis` as its minimum plus whole steps. Both are stored in 16 bits."""
    low, high = groups.float().amin(axis, keepdim=True), groups.float().amax(axis, keepdim=True)
    low, step = low.half().float(), ((high - low) / (2**bits - 1)).half().float()
    codes = torch.where(step > 0, (groups - low) / step, 0).round().clamp(0, 2**bits - 1)
    return (low + codes * step).to(groups.dtype)


@dataclass(frozen=True, kw_only=True)
class KIVI(Quantiser):
    """Rounds keys per channel and values per token, and leaves the newest entries exact (arXiv 2402.02750)."""

    name = "kivi"
    widths = (4, 2)
    overhead_bits = 1

    bits: int = 2

    def recode(self, layer: Layer, entries: Entries, below: Entries | None, above: int, layers: int) -> list[Recoded]:
        _, heads, length, d = entries.keys.shape
        old_keys, old_values = length - length % RESIDUAL, max(0, length - RESIDUAL)
        keys, values = entries.keys.clone(), entries.values.clone()
        by_token = keys[:, :, :old_keys].unflatten(2, (old_keys // GROUP, GROUP))
        by_channel = values[:, :, :old_values].split(GROUP, 3)
        for groups in (by_token, *by_channel):
            groups.copy_(rounded(groups, self.bits, 3))
        coded, group_count = (old_keys + old_values) * d, old_keys // GROUP * d + old_values * len(by_channel)
        per_head = coded * self.bits / 8 + (2 * group_count + 2 * length * d - coded) * EXACT_BYTES
        return [Recoded(replace(entries, keys=keys, values=values), heads * per_head)]
