"""How much work goes into one pass and one batch."""

import os
import re
from dataclasses import dataclass, replace

import torch

from kv_lm_eval.engine.anatomy import Anatomy

_GIB = 2**30


@dataclass(frozen=True)
class Limits:
    pass_tokens: int  # per forward pass, unless one context or tail is longer
    batch_tokens: int  # context tokens per batch: results arrive, and can be stored, at least this often
    decode_rows: int
    score_rows: int
    logit_elements: int  # held at once
    check_interval: int  # decode steps between looks at the tokens, each of which waits for the device
    compact_share: float  # of a decode batch that must have finished before it is rebuilt without them
    cache_bytes: int = 0  # a sweep that needs more runs in groups of settings
    batch_bytes: int = 0  # no further context joins a batch beyond this

    def without_batch_limits(self) -> "Limits":
        return replace(self, **dict.fromkeys(["batch_tokens", "decode_rows", "cache_bytes", "batch_bytes"], 2**62))

    def leaving_room(self) -> "Limits":
        """For a batch that joins the slowest rows of earlier ones."""
        return replace(self, decode_rows=max(1, self.decode_rows * 3 // 4), batch_bytes=self.batch_bytes * 3 // 4)

    def halved(self, batch_bytes: int, whole_contexts: bool) -> "Limits":
        """After a batch of that size ran out of memory. With `whole_contexts`, no sweep is split into groups yet."""
        floors = {"pass_tokens": 128, "decode_rows": 1, "score_rows": 1, "logit_elements": 2**20}
        smaller = {name: max(floor, getattr(self, name) // 2) for name, floor in floors.items()}
        room = min(self.batch_bytes, batch_bytes) // 2
        return replace(self, **smaller, batch_bytes=room, cache_bytes=self.cache_bytes if whole_contexts else room)


_CPU = Limits(1024, 2**16, 128, 1024, 2**26, check_interval=1, compact_share=1 / 8)
_ACCELERATOR = Limits(8192, 2**20, 512, 4096, 2**28, check_interval=16, compact_share=1 / 2)


def pass_tokens(device: torch.device) -> int:
    return (_CPU if device.type == "cpu" else _ACCELERATOR).pass_tokens


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    said = isinstance(error, RuntimeError) and re.search(
        "(?i)can't allocate memory|out of memory|ALLOC_FAILED", str(error)
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        import psutil

        return psutil.virtual_memory().available // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((torch.cuda.mem_get_info(device)[0] + unused) * 0.9)


def plan_limits(
    anatomy: Anatomy, weight_bytes: int, width: int, longest: int, max_rows: int | None, max_cache_bytes: int | None
) -> Limits:
    """Limits from the memory that is free now. `width` is the model's hidden size, `longest` the longest request."""
    on_cpu = anatomy.devices == {torch.device("cpu")}
    limits = _CPU if on_cpu else _ACCELERATOR
    # A pass holds about 32 numbers per token and hidden unit in its MLP, and logits twice over in float32.
    working = (
        max(longest, limits.pass_tokens) * width * 32 * anatomy.layers[0].dtype.itemsize + 8 * limits.logit_elements
    )
    total = sum(layer.token_bytes for layer in anatomy.layers)
    cache_bytes = max_cache_bytes or min(
        max(_free_bytes(device) - working, _free_bytes(device) // 8)
        * total
        // sum(layer.token_bytes for layer in anatomy.layers if layer.device == device)
        for device in anatomy.devices
    )
    # Once a CPU reads far more cache than weights in a step, a larger batch only takes memory.
    batch_bytes = min(cache_bytes, max(2 * _GIB, 2 * weight_bytes)) if on_cpu else cache_bytes
    return replace(
        limits,
        cache_bytes=cache_bytes,
        batch_bytes=batch_bytes,
        decode_rows=min(limits.decode_rows, max_rows or limits.decode_rows),
        score_rows=min(limits.score_rows, max_rows or limits.score_rows),
    )
