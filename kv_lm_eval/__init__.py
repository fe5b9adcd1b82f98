"""Measure what KV-cache compression costs a language model.

Every Python process in the environment imports this file (see harness/registration.py), so its names load lazily.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine, Request
    from kv_lm_eval.methods import Setting
    from kv_lm_eval.source import Source

__all__ = ["Engine", "Request", "Setting", "Source"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HOMES = {"Engine": "engine", "Request": "engine", "Setting": "methods", "Source": "source"}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
