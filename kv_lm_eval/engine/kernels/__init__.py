"""The attention arithmetic, in two back ends behind one interface."""

from kv_lm_eval.engine.kernels.choice import choose_backend, named_backend
from kv_lm_eval.engine.kernels.interface import AttentionRule, Backend, Layout, Reader

__all__ = ["AttentionRule", "Backend", "Layout", "Reader", "choose_backend", "named_backend"]
