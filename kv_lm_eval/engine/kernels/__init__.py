"""The attention arithmetic, in two back ends behind one interface."""

import importlib.util
import logging
from collections.abc import Iterable

import torch

from kv_lm_eval.engine.kernels.interface import AttentionRule, Backend, Layout, Reader
from kv_lm_eval.engine.kernels.pytorch import PyTorchBackend
from kv_lm_eval.errors import UsageError, unknown_name

__all__ = ["AttentionRule", "Backend", "Layout", "Reader", "choose_backend"]

logger = logging.getLogger(__name__)


def choose_backend(name: str, devices: Iterable[torch.device]) -> Backend:
    if name == "auto":
        name = "triton" if all(device.type == "cuda" for device in devices) else "pytorch"
        if name == "triton" and importlib.util.find_spec("triton") is None:
            logger.warning("Triton is not installed, so attention runs on the slower PyTorch back end.")
            name = "pytorch"
    if name == "pytorch":
        return PyTorchBackend()
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            raise UsageError("backend='triton' needs the package triton, which is not installed.")
        from kv_lm_eval.engine.kernels.triton_backend import TritonBackend

        return TritonBackend()
    raise unknown_name("back end", name, ["auto", "pytorch", "triton"])
