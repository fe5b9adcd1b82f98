"""Loads models, configs and tokenizers, given a name or a `Source`."""

from kv_lm_eval.engine.loading.configs import load_config
from kv_lm_eval.engine.loading.models import default_device, default_dtype, load_model, model_and_tokenizer
from kv_lm_eval.engine.loading.tokenizers import load_tokenizer

__all__ = ["default_device", "default_dtype", "load_config", "load_model", "load_tokenizer", "model_and_tokenizer"]
