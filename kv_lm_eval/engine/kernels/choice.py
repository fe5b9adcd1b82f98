"""Which back end runs a model."""

import logging
from importlib.util import find_spec

import torch

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.kernels.interface import Backend
from kv_lm_eval.engine.kernels.pytorch import PyTorchBackend
from kv_lm_eval.engine.kernels.verification import agrees_with_pytorch
from kv_lm_eval.errors import UsageError, unknown_name

_OLDEST_CAPABILITY = (8, 0)  # Triton uses no tensor cores on older GPUs, and the kernels spill their registers there
logger = logging.getLogger(__name__)


def named_backend(name: str) -> Backend:
    if name == "pytorch":
        return PyTorchBackend()
    if name == "triton":
        from kv_lm_eval.engine.kernels.triton_backend import TritonBackend

        return TritonBackend()
    raise unknown_name("back end", name, ["auto", "pytorch", "triton"])


def choose_backend(name: str, anatomy: Anatomy) -> Backend:
    """`auto` is Triton on GPUs where that works and pays, and PyTorch elsewhere."""
    fault: str | None
    if name == "triton" and (fault := _triton_fault(anatomy)):
        raise UsageError(f"The Triton kernels cannot run, since {fault}. Choose the kernels auto or pytorch.")
    if name != "auto":
        return named_backend(name)
    if any(device.type != "cuda" for device in anatomy.devices):
        return PyTorchBackend()
    if min(map(torch.cuda.get_device_capability, anatomy.devices)) < _OLDEST_CAPABILITY:
        fault = "Triton is slow on GPUs before Ampere"
    else:
        fault = _triton_fault(anatomy)
    if fault:
        logger.warning("Attention runs on the PyTorch back end, without CUDA graphs, since %s.", fault)
        return PyTorchBackend()
    return named_backend("triton")


def _triton_fault(anatomy: Anatomy) -> str | None:
    """Why Triton's kernels cannot run this model here, if they cannot."""
    if find_spec("triton") is None:
        return "the package triton is not installed"
    try:
        agrees = agrees_with_pytorch(named_backend("triton"), anatomy)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a build fails in many ways: no C compiler, no headers, too little shared memory
        first_line = str(error).strip().partition("\n")[0]
        return f"Triton could not build its kernels ({type(error).__name__}: {first_line})"
    return None if agrees else "Triton's kernels give wrong results for this model here"
