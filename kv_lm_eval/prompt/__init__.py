"""Prompt compressors: they cut a context's text before any reader sees it. Importing them loads no torch."""

from kv_lm_eval.prompt.base import Chunk, PromptMethod, Scorer
from kv_lm_eval.prompt.budget import PromptBudget
from kv_lm_eval.prompt.compressor import Compressed, PromptCompressor
from kv_lm_eval.prompt.factory import CompressorFactory
from kv_lm_eval.prompt.model import CompressorModel

__all__ = [
    "Chunk",
    "Compressed",
    "CompressorFactory",
    "CompressorModel",
    "PromptBudget",
    "PromptCompressor",
    "PromptMethod",
    "Scorer",
]
