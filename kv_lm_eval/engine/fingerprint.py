"""Tells one model's weights from another's, whatever their name."""

import hashlib
from typing import Any

import torch

_SAMPLES = 4096  # per tensor: training, merging or quantising changes most of a tensor's numbers


def weights_fingerprint(model: Any) -> str:
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        digest.update(f"{name}{tuple(weight.shape)}{weight.dtype}".encode())
        if not weight.is_meta:  # offloaded
            flat = weight.detach().flatten()
            sample = flat[:: len(flat) // _SAMPLES | 1]
            digest.update(sample.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
