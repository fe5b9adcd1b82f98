"""Sorts `--model_args` into a setting and HFLM's options, before anything is loaded."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any

from lm_eval.models.huggingface import HFLM

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.methods import Setting, registered_methods
from kv_lm_eval.methods.setting import split_setting
from kv_lm_eval.validation import Bound, converted

# What HFLM hands on to `from_pretrained`. Anything else there would be taken for a config entry or ignored.
_LOADER_OPTIONS = (
    *("attn_implementation", "experts_implementation", "use_kernels", "device_map", "low_cpu_mem_usage"),
    *("cache_dir", "force_download", "local_files_only", "token", "use_safetensors", "variant", "weights_only"),
    *("load_in_4bit", "load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),
    *("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta", "sliding_window", "use_cache"),
)


def split_arguments(method: object, arguments: Mapping[str, Any]) -> tuple[Setting, dict[str, Any]]:
    own = [name for name in inspect.signature(HFLM.__init__).parameters if name not in ("self", "kwargs")]
    options = {name: value for name, value in arguments.items() if name in (*own, *_LOADER_OPTIONS)}
    given = {name: value for name, value in arguments.items() if name not in options}
    if options.get("tp_plan") is not None:
        raise UsageError(
            "tp_plan is not supported: its processes would each size their own batches. Use parallelize=True."
        )
    if method is None:
        raise UsageError(
            f"Name a method, as in method=snapkv,ratio=4. Valid choices: {', '.join(registered_methods())}."
        )
    name, inline = split_setting(str(method))
    known = Setting.parameter_names(name)
    for unknown in given.keys() - known:
        raise unknown_name(f"argument for {name}", unknown, [*known, "prefix_ratio", *own])
    for twice in given.keys() & inline:
        raise UsageError(f"{twice} is given twice.")
    return Setting.create(name, **inline, **given), options


def checked_prefix_ratio(value: object) -> float:
    return converted("prefix_ratio", value, Annotated[float, Bound(lambda share: 0 <= share < 1, "from 0 to below 1")])
