"""Adds up what was measured, for lm-eval's results file."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from kv_lm_eval.engine import CacheSize

PADDING = "(padding)"  # the task of a request that only evens out the processes' shares


class Usage:
    def __init__(self) -> None:
        self.by_task: dict[str, Counter[str]] = {}

    def add(self, task: str, size: CacheSize, truncated: bool, scored: int = 0, scored_before: int = 0) -> None:
        """`scored` tokens were predicted from the compressed cache, and `scored_before` during prefill."""
        if task == PADDING:
            return
        counts = vars(size) | {"requests": 1, "truncated": truncated, "scored": scored, "before": scored_before}
        self.by_task.setdefault(task, Counter()).update(counts)

    @classmethod
    def total(cls, usages: Iterable["Usage"]) -> "Usage":
        total = cls()
        for usage in usages:
            for task, sums in usage.by_task.items():
                total.by_task.setdefault(task, Counter()).update(sums)
        return total

    def describe(self) -> dict[str, Any]:
        by_task = {task: _describe(sums) for task, sums in self.by_task.items()}
        return _describe(sum(self.by_task.values(), Counter())) | {"by_task": by_task}


def _describe(sums: Counter[str]) -> dict[str, Any]:
    def share(part: str, whole: float) -> float | None:
        return sums[part] / whole if whole else None

    requests = sums["requests"]
    return {
        "requests": requests,
        "kept_fraction": share("kept", sums["seen"]),
        "mean_kept_entries": share("kept", requests),
        "mean_bytes": share("bytes", requests),
        "mean_dense_bytes": share("dense_bytes", requests),
        "mean_position_bytes": share("position_bytes", requests),
        "bytes_are_computed": bool(sums["computed"]),
        "shrunk_share": share("shrunk", requests),
        "scored_after_compression": share("scored", sums["scored"] + sums["before"]),
        "truncated_requests": int(sums["truncated"]),
    }
