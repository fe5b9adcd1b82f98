"""Compression methods. Each is one file in this folder, found by the registry."""

from kv_lm_eval.methods.base import Compressor, Entries, Layer, Method
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import Eviction, per_entry
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.recoding import Quantiser, Recoded, Recoder
from kv_lm_eval.methods.registry import method_class, registered_methods
from kv_lm_eval.methods.setting import DENSE, Setting

__all__ = [
    "DENSE",
    "Budget",
    "Compressor",
    "Entries",
    "Eviction",
    "Layer",
    "Method",
    "ModelFacts",
    "Quantiser",
    "Recoded",
    "Recoder",
    "Setting",
    "method_class",
    "per_entry",
    "registered_methods",
]
