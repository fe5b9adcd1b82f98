"""Loads a model and its tokenizer by name."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def default_dtype(device: str) -> str:
    """Most CPUs emulate 16-bit arithmetic, several times slower than float32. A GPU gets the checkpoint's own."""
    on_cpu = device == "cpu" or (device.startswith("cuda") and not torch.cuda.is_available())
    return "float32" if on_cpu else "auto"


def load_pretrained(name: str, device: str | None, dtype: str | torch.dtype | None) -> tuple[Any, Any]:
    device = device or default_device()
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype or default_dtype(device), device_map=device, trust_remote_code=False, use_safetensors=True
    )
    return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)
