"""Walks and hashes a model's tensors, as they are in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

NamedTensors = Iterator[tuple[str, Tensor]]
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED_VALUES = 256


def _fetched(model: Any, name: str) -> Tensor:
    """A tensor that accelerate has offloaded."""
    from accelerate.utils import align_module_device

    owner, _, attribute = name.rpartition(".")
    with align_module_device(module := model.get_submodule(owner)):
        return getattr(module, attribute).detach()


def parameters(model: Any) -> NamedTensors:
    """The same wherever they are held. Offloaded ones are fetched, one at a time."""
    tied = tuple(getattr(model, "all_tied_weights_keys", ()))
    for name, weight in model.named_parameters():
        if not weight.is_meta:
            yield name, weight.detach()
        elif not name.endswith(tied):  # offloading parts tied weights
            yield name, _fetched(model, name)


def _plain(name: str, tensor: Tensor) -> NamedTensors:
    """Some quantised tensors wrap several plain ones: values, scales and zero points."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for part in tensor.__tensor_flatten__()[0]:
        yield from _plain(f"{name}.{part}", getattr(tensor, part))


def saved_tensors(model: Any, fetch: bool = True) -> NamedTensors:
    """All that saving the model would write: parameters, buffers and scales. `fetch` includes offloaded ones."""
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor) and (fetch or not tensor.is_meta):
            yield from _plain(name, _fetched(model, name) if tensor.is_meta else tensor)


def all_tensors(model: Any) -> NamedTensors:
    """Also the buffers that are never saved, such as RoPE's frequencies."""
    yield from saved_tensors(model)
    yield from ((name, buffer) for name, buffer in model.named_buffers() if not buffer.is_meta)


def _bits(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten().contiguous()
    return flat.view(_INTEGER_OF_SIZE[flat.element_size()])


def tensors_hash(tensors: Iterable[tuple[str, Tensor]], more: str = "", rounded_to: torch.dtype | None = None) -> str:
    """Of every byte, and then of `more`."""
    digest = hashlib.sha256()
    for name, tensor in tensors:
        if rounded_to and tensor.is_floating_point():
            tensor = tensor.to(rounded_to)
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(_bits(tensor).cpu().numpy().data)
    digest.update(more.encode())
    return digest.hexdigest()[:16]


def quick_checksum(model: Any) -> str:
    """Shows whether a model was edited since the last call, without copying it from its device. It is no identity.

    The sum of the bits shows any one changed number. Regular changes, such as a negated row or matrix, can cancel out
    in it, and show in the sum of the values or in the sample.
    """

    def summaries() -> NamedTensors:
        for name, tensor in saved_tensors(model, fetch=False):
            bits = _bits(tensor)
            yield name, bits.sum(dtype=bits.dtype)
            yield name, bits[:: len(bits) // _SAMPLED_VALUES | 1]
            if tensor.is_floating_point() and tensor.element_size() > 1:
                yield name, tensor.sum()

    return tensors_hash(summaries())
