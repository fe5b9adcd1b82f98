"""Loads models, configs and tokenizers by name."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from kv_lm_eval.errors import UnsupportedModelError, UsageError


def default_device() -> str:
    """Under torchrun or accelerate, each process takes a GPU of its own."""
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}" if "LOCAL_RANK" in os.environ else "cuda"


def default_dtype(device: str) -> str:
    """Most CPUs emulate 16-bit arithmetic, several times slower than float32. A GPU gets the checkpoint's own."""
    on_cpu = device == "cpu" or (device.startswith(("cuda", "auto")) and not torch.cuda.is_available())
    return "float32" if on_cpu else "auto"


@contextmanager
def _loading(name: str) -> Iterator[None]:
    if not Path(name).is_dir() and (name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1):
        raise UsageError(f"The model {name} is neither a folder nor a hub id.")
    try:
        yield
    except (ValueError, SafetensorError) as error:
        raise UsageError(f"Could not load {name}: {str(error).strip().splitlines()[0]}") from error


def _home_of(name: str, file: str) -> str:
    """A PEFT adapter that lacks the file takes its base model's."""
    try:
        if cached_file(name, file):
            return name
    except OSError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):  # no network; each further file would wait again
            raise
    adapter = find_adapter_config_file(name)
    return json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else name


def config_file(name: str) -> str:
    with _loading(name):
        return find_adapter_config_file(name) or cached_file(name, "config.json")


def load_config(name: str) -> Any:
    with _loading(name):
        return AutoConfig.from_pretrained(_home_of(name, "config.json"), trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        return AutoTokenizer.from_pretrained(_home_of(name, "tokenizer_config.json"), trust_remote_code=False)


def load_model(name: str, device: str | None, dtype: str | torch.dtype | None, kind: Any = AutoModelForCausalLM) -> Any:
    """The device `auto` spreads the model over all devices."""
    if device and device.startswith("cuda") and not torch.cuda.is_available():
        raise UsageError(f"The device is {device}, and PyTorch finds no GPU.")
    device = device if device and device != "cuda" else default_device()
    with _loading(name):
        base = _home_of(name, "config.json")
        model, loaded = kind.from_pretrained(
            base,
            dtype=dtype or default_dtype(device),
            device_map=device,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(loaded["missing_keys"]):
        raise UnsupportedModelError(
            f"{base} is no whole {type(model).__name__}: it lacks {len(missing)} weights, such as {missing[0]}."
        )
    if base == name:
        return model
    from peft import PeftModel  # transformers' own loader drops some kinds of adapter weights

    model.name_or_path = name
    with _loading(name):
        cached_file(name, "adapter_model.safetensors")  # peft would otherwise take a pickle
        return PeftModel.from_pretrained(model, name)


def model_and_tokenizer(
    model: Any, tokenizer: Any, device: str | None, dtype: str | torch.dtype | None
) -> tuple[Any, Any]:
    """Loads a model that is given by name, and its tokenizer unless one is given."""
    if isinstance(model, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(model)) if tokenizer is None else tokenizer
        return load_model(os.fspath(model), device, dtype), tokenizer
    if device is not None or dtype is not None:
        raise UsageError("device and dtype apply only to a model that the engine loads. Move a loaded one yourself.")
    return model, tokenizer
