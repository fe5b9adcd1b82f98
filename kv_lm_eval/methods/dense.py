from dataclasses import dataclass

from kv_lm_eval.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class Dense(Method):
    """Keeps everything: the baseline."""

    name = "dense"
