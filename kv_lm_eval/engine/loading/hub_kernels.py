"""Keeps transformers from downloading and running kernels from the hub, which it does unasked."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

from transformers.utils import is_kernels_available

from kv_lm_eval.errors import UsageError

_REMEDY = "--hub_kernels (hub_kernels=True)"
_UNPACKED = ("mxfp4", "fp8", "mxfp8", "metal")  # kinds of quantisation whose packed weights need a hub kernel
_PACKED_ONLY = ("eetq", "nvfp4")
logger = logging.getLogger(__name__)


def avoid_hub_kernels(config: Any) -> None:
    """Takes out of a checkpoint's config whatever would call for one."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    if config._experts_implementation not in ("eager", "batched_mm", "grouped_mm"):
        config._experts_implementation = None
    for part in (config, config.get_text_config()):
        quantization = getattr(part, "quantization_config", None) or {}
        method = quantization.get("quant_method")
        if method in _PACKED_ONLY:
            raise UsageError(f"{method} weights run only on kernels from the hub. Allow those with {_REMEDY}.")
        if method in _UNPACKED and not quantization.get("dequantize"):
            logger.warning("Unpacking the %s weights, which takes more memory. %s keeps them packed.", method, _REMEDY)
            quantization["dequantize"] = True


def _refuse(repository: str, *_: Any, **__: Any) -> NoReturn:
    raise UsageError(f"The kernel {repository} would be downloaded from the hub and run. Allow that with {_REMEDY}.")


@contextmanager
def only_the_checkpoint(hub_kernels: bool) -> Iterator[None]:
    """While a model loads, nothing else is asked of the hub. Code that looks for an optional kernel finds none.

    No setting does that: USE_HUB_KERNELS misses flash attention, GGUF, bitsandbytes and some models' own calls.
    """
    with ExitStack() as patches:
        # For .bin weights, transformers would ask a service on the hub to publish a converted copy.
        patches.enter_context(patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="true"))
        if not hub_kernels and is_kernels_available():
            for getter in ("transformers.integrations.hub_kernels.get_kernel_hub", "kernels.get_kernel"):
                patches.enter_context(patch(getter, _refuse))
        yield
