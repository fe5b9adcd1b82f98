"""Sorts `--model_args` into a setting, a source and HFLM's options, before anything is loaded."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from lm_eval.models.huggingface import HFLM
from transformers import BitsAndBytesConfig

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.methods import Setting, registered_methods
from kv_lm_eval.methods.setting import split_setting
from kv_lm_eval.source import merged, nested, parse_config
from kv_lm_eval.validation import Bound, converted

# What HFLM hands on to `from_pretrained`. Anything else there would be taken for a config entry or ignored.
_LOADER_OPTIONS = (
    *("attn_implementation", "experts_implementation", "use_kernels", "device_map", "low_cpu_mem_usage"),
    *("cache_dir", "force_download", "local_files_only", "token", "use_safetensors", "variant", "weights_only"),
)
_QUANTIZATION_OPTIONS = tuple(
    name for name in inspect.signature(BitsAndBytesConfig.__init__).parameters if name not in ("self", "kwargs")
)
# These need no `config.` before them, as in `hf`.
_CONFIG_KEYS = (
    "max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "sliding_window",
    "use_cache",
)
_SOURCE_OPTIONS = ("position_limit", "chat_template", "hub_kernels")
_HF_OPTIONS = tuple(name for name in inspect.signature(HFLM.__init__).parameters if name not in ("self", "kwargs"))


@dataclass(frozen=True)
class Arguments:
    setting: Setting
    hf: dict[str, Any]  # for HFLM
    source: dict[str, Any]  # for a Source
    engine: dict[str, Any]  # for the Engine
    quantization: dict[str, Any]  # for bitsandbytes


def split_arguments(method: object, arguments: Mapping[str, Any]) -> Arguments:
    rest = dict(arguments)

    def take(*names: str) -> dict[str, Any]:
        return {key: rest.pop(key) for key in list(rest) if key in names}

    hf = take(*_HF_OPTIONS, *_LOADER_OPTIONS)
    if hf.get("tp_plan") is not None:
        raise UsageError(
            "tp_plan is not supported: its processes would each size their own batches. Use parallelize=True."
        )
    config = take(*(key for key in rest if key.partition(".")[0] in ("config", *_CONFIG_KEYS)))
    source = take(*_SOURCE_OPTIONS) | {"config": _config_overrides(config)}
    engine = _engine_choices(**take("kernels", "fuse"))
    quantization = take(*_QUANTIZATION_OPTIONS)
    return Arguments(_setting(method, rest), hf, source, engine, quantization)


def _config_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, str) and (key == "config" or value.startswith("{")):
            if not value.endswith("}"):
                raise UsageError(
                    f"--model_args is cut at every comma, so give {key} key by key, as in "
                    "rope_scaling.rope_type=yarn,rope_scaling.factor=4 or config.KEY=VALUE."
                )
            value = parse_config(value)
        entries = converted(key, value, Mapping) if key == "config" else {key.removeprefix("config."): value}
        overrides = merged(overrides, nested(entries))
    return overrides


def _engine_choices(kernels: object = "auto", fuse: object = "auto") -> dict[str, Any]:
    backend = converted("kernels", str(kernels).lower(), Literal["auto", "triton", "pytorch"])
    fuse = converted("fuse", "auto" if fuse is None else str(fuse).lower(), Literal["auto", "true", "false"])
    return {"backend": backend, "fuse": None if fuse == "auto" else fuse == "true"}


def _setting(method: object, given: Mapping[str, Any]) -> Setting:
    if method is None:
        raise UsageError(
            f"Name a method, as in method=snapkv,ratio=4. Valid choices: {', '.join(registered_methods())}."
        )
    name, inline = split_setting(str(method))
    known = Setting.parameter_names(name)
    for unknown in given.keys() - known:
        own = ["prefix_ratio", "kernels", "fuse", "config.KEY", *_SOURCE_OPTIONS]
        raise unknown_name(f"argument for {name}", unknown, [*known, *own, *_CONFIG_KEYS, *_HF_OPTIONS])
    for twice in given.keys() & inline:
        raise UsageError(f"{twice} is given twice.")
    return Setting.create(name, **inline, **given)


def checked_prefix_ratio(value: object) -> float:
    return converted("prefix_ratio", value, Annotated[float, Bound(lambda share: 0 <= share < 1, "from 0 to below 1")])
