"""Loads a model's weights onto a device."""

import os
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)

from kv_lm_eval.engine.loading.adapters import Adapter
from kv_lm_eval.engine.loading.configs import load_config
from kv_lm_eval.engine.loading.files import adapter_base, naming_failures
from kv_lm_eval.engine.loading.hub_kernels import avoid_hub_kernels, only_the_checkpoint
from kv_lm_eval.engine.loading.saved_weights import Loading, Place
from kv_lm_eval.engine.loading.tokenizers import load_tokenizer, with_chat_template
from kv_lm_eval.errors import UnsupportedModelError, UsageError
from kv_lm_eval.source import Source, SourceLike


def default_device() -> str:
    """Under torchrun or accelerate, each process takes a GPU of its own."""
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}" if "LOCAL_RANK" in os.environ else "cuda"


def chosen_device(device: str | None) -> str:
    if device and device.startswith("cuda") and not torch.cuda.is_available():
        raise UsageError(f"The device is {device}, and PyTorch finds no GPU.")
    return device if device and device != "cuda" else default_device()


def default_dtype(device: str) -> str:
    """Most CPUs emulate 16-bit arithmetic, several times slower than float32. A GPU gets the checkpoint's own."""
    on_cpu = device == "cpu" or (device.startswith(("cuda", "auto")) and not torch.cuda.is_available())
    return "float32" if on_cpu else "auto"


def language_model_class(config: Any, adapter: Adapter | None) -> Any:
    """A multimodal model is loaded whole, and fed only text, unless transformers can load its text model alone."""
    alone = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not (adapter and adapter.is_multimodal)
    if not alone and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def load_model(source: SourceLike, device: str | None, dtype: str | torch.dtype | None, kind: Any = None) -> Any:
    """The device `auto` spreads the model over all devices. `kind` is an auto class, by default a language model's."""
    source = Source.of(source)
    device = chosen_device(device)
    config = load_config(source)
    if config.is_encoder_decoder and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(f"Cannot compress {source.name} ({config.model_type}): it is an encoder-decoder.")
    if not source.hub_kernels:
        avoid_hub_kernels(config)
    with naming_failures(source.name), only_the_checkpoint(source.hub_kernels):
        base = adapter_base(source) or source
        adapter = None if base is source else Adapter(source.name, revision=source.revision)
        adapter_place = Place(source.name, {"revision": source.revision}) if adapter else None
        loading = Loading(Place(base.name, {"revision": base.revision}), adapter_place)
        model, loaded = (kind or language_model_class(config, adapter)).from_pretrained(
            base.name,
            config=config,
            revision=base.revision,
            dtype=dtype or default_dtype(device),
            device_map=device,
            trust_remote_code=source.trust_remote_code,
            weights_only=True,
            use_kernels=False,
            output_loading_info=True,
        )
        if missing := sorted(loaded["missing_keys"]):
            lack = f"it lacks {len(missing)} weights, such as {missing[0]}"
            raise UnsupportedModelError(f"{base.name} is no whole {type(model).__name__}: {lack}.")
        if adapter is not None:
            model.name_or_path = source.name
            model = adapter.put_on(model)
        loading.finish(model)
        return model


def model_and_tokenizer(
    model: Any, tokenizer: Any, device: str | None, dtype: str | torch.dtype | None
) -> tuple[Any, Any]:
    """Loads a model that is given by name or as a `Source`, and its tokenizer unless one is given."""
    if isinstance(model, Source | str | os.PathLike):
        source = Source.of(model)
        tokenizer = load_tokenizer(source) if tokenizer is None else with_chat_template(tokenizer, source.chat_template)
        return load_model(source, device, dtype), tokenizer
    if device is not None or dtype is not None:
        raise UsageError("device and dtype apply only to a model that the engine loads. Move a loaded one yourself.")
    return model, tokenizer
