"""What the engine asks of a back end. Tokens of all rows are packed along one axis, without padding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kv_lm_eval.engine.cache import Cache

# cuDNN plans anew for each length. So only long contexts use it, padded at the end to a few lengths.
_CUDNN_FROM_LENGTH = 4096
_CUDNN_LENGTH_STEP = 256
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionRule:
    scale: float
    softcap: float | None = None
    window: int | None = None  # a query sees this many positions, its own included
    sinks: Tensor | None = None  # per query head: a logit that joins every softmax, and has no value

    def with_sinks(self, log_totals: Tensor, head_axis: int) -> Tensor:
        """Log-sum-exps over keys, with the sink added."""
        if self.sinks is None:
            return log_totals
        return log_totals.logaddexp(self.sinks.float().view(-1, *[1] * (log_totals.dim() - 1 - head_axis)))

    def drained(self, out: Tensor, log_totals: Tensor) -> Tensor:
        """Attention's output, (batch, heads, queries, d), less the share that goes to the sink."""
        if self.sinks is None:
            return out
        return (out * (log_totals - self.with_sinks(log_totals, 1)).exp()[..., None]).to(out.dtype)

    def softmax(self, logits: Tensor) -> Tensor:
        """Of (batch, KV heads, group, queries, keys)."""
        if self.sinks is None:
            return logits.softmax(-1)
        totals = self.with_sinks(logits.logsumexp(-1).flatten(1, 2), 1)
        return (logits - totals.view(*logits.shape[:4], 1)).exp()


@dataclass(frozen=True)
class Layout:
    """The rows of one pass. Each row reads one fork of the cache, and its own run of slots in a store.

    A row's slots form a tree in depth-first order: slot i sees slot j of its row when j <= i < ends[j]. Answer
    choices with a common start share those slots, and a plain sequence is a tree without branches.
    """

    forks: Sequence[int]  # per row, ascending
    counts: Sequence[int]  # per row: its tokens in this pass
    first_slots: Sequence[int]  # per row
    slots: Tensor  # per token; a decode loop advances it in place
    positions: Tensor  # per slot
    ends: Tensor  # per slot
    capacity: int | None = None  # slots per row when decoding; otherwise the slots are just this pass's tokens


class Reader(ABC):
    """Attention for one layout, with its index tables worked out once for all layers and steps."""

    def __init__(self, cache: Cache, layout: Layout) -> None:
        self.cache, self.layout = cache, layout

    @abstractmethod
    def attend(self, layer: int, q: Tensor, own_keys: Tensor, own_values: Tensor, rule: AttentionRule) -> Tensor:
        """q is (heads, tokens, d) and the store (KV heads, slots, d). Returns (tokens, heads, d)."""

    def retire(self, rows: Sequence[int]) -> None:  # noqa: B027
        """Says that these rows' output is no longer wanted, so that their reads may be skipped."""


class Backend(ABC):
    name: ClassVar[str]
    capturable: ClassVar[bool]  # whether its reader may run inside a CUDA graph

    def causal(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule, skipped: int = 0) -> Tensor:
        """Prefill attention, as (batch, n - skipped, heads, d). q is (batch, heads, n, d); k and v have KV heads."""
        length = q.shape[2]
        plain = not rule.softcap and rule.sinks is None and (rule.window or length) >= length
        if not (plain and (q.is_cuda or (q.is_cpu and not skipped))):
            return self.general_causal(q, k, v, rule, skipped)
        if q.is_cuda and (q.dtype == torch.float32 or torch.cuda.get_device_capability(q.device) < (8, 0)):
            # Only the memory-efficient kernel serves these; with grouped heads SDPA would build the n x n matrix.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        cudnn = q.is_cuda and length >= _CUDNN_FROM_LENGTH
        if cudnn and (padding := -length % _CUDNN_LENGTH_STEP):
            q, k, v = (F.pad(x, (0, 0, 0, padding)) for x in (q, k, v))
        with sdpa_kernel(WITHOUT_CUDNN + [SDPBackend.CUDNN_ATTENTION] * cudnn):
            out = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=rule.scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        return out[:, :, skipped:length].transpose(1, 2)

    @abstractmethod
    def general_causal(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule, skipped: int = 0) -> Tensor:
        """`causal` for what fused SDPA cannot do in linear memory."""

    @abstractmethod
    def column_sums(self, q: Tensor, k: Tensor, rule: AttentionRule) -> Tensor:
        """Causal attention summed over q, which holds the sequences' last queries, and averaged over each group of
        heads. Returns (batch, KV heads, n) in float32, using memory linear in n."""

    @abstractmethod
    def reader(self, cache: Cache, layout: Layout) -> Reader: ...


def merge_parts(outputs: Tensor, log_totals: Tensor, rule: AttentionRule) -> Tensor:
    """Joins attention over disjoint sets of keys: (parts, tokens, heads, d), with each part's log-sum-exp."""
    if rule.sinks is not None:
        log_totals = torch.cat([log_totals, rule.sinks.to(log_totals).expand_as(log_totals[:1])])
    return (outputs * log_totals.softmax(0)[: len(outputs), ..., None]).sum(0)
