"""The only code that runs a model: prefill a context once, fork its cache per setting, run all forks as a batch."""

from kv_lm_eval.engine.api import Engine
from kv_lm_eval.engine.requests import Request
from kv_lm_eval.engine.results import CacheSize, Generation, Score

__all__ = ["CacheSize", "Engine", "Generation", "Request", "Score"]
