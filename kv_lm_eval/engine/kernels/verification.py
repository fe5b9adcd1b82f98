"""Checks a back end against the PyTorch one, on the device and in the shapes of the model that will use it."""

from dataclasses import replace

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy, LayerShape
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels.interface import AttentionRule, Backend, Layout
from kv_lm_eval.engine.kernels.pytorch import PyTorchBackend
from kv_lm_eval.methods import Entries

_LONG, _SHORT = 300, 70  # entries: one run long enough to be split, and more than one block


def agrees_with_pytorch(backend: Backend, anatomy: Anatomy) -> bool:
    for shape in set(anatomy.layers):
        one_layer = replace(anatomy, layers=(shape,))
        for ours, reference in zip(_trial(backend, one_layer), _trial(PyTorchBackend(), one_layer), strict=True):
            if not torch.allclose(ours.float(), reference.float(), atol=0.03, rtol=0.03):
                return False
    return True


def _trial(backend: Backend, anatomy: Anatomy) -> tuple[Tensor, Tensor]:
    """Column sums, and a decode step."""
    shape: LayerShape = anatomy.layers[0]
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(*size, shape.head_dim, generator=generator).to(shape.device, shape.dtype)

    rule = AttentionRule(2 * shape.head_dim**-0.5, shape.softcap, shape.window)
    sums = backend.column_sums(random(1, shape.heads, _SHORT), random(1, shape.kv_heads, _SHORT), rule)
    cache = Cache(anatomy, [(_LONG,), (_SHORT,)])
    for fork, length in enumerate((_LONG, _SHORT)):
        indices = torch.arange(length, device=shape.device).expand(1, shape.kv_heads, -1)
        entries = Entries(random(1, shape.kv_heads, length), random(1, shape.kv_heads, length), indices)
        cache.layers[0].write(range(fork, fork + 1), entries, first_position=_LONG - length)
    slots = torch.tensor([2, 4], device=shape.device)
    positions = _LONG + torch.arange(8, dtype=torch.int32, device=shape.device) % 4
    layout = Layout([0, 1], [1, 1], [0, 4], slots, positions, torch.full_like(positions, 8), capacity=4)
    own = random(shape.kv_heads, 8), random(shape.kv_heads, 8)
    return sums, backend.reader(cache, layout).attend(0, random(shape.heads, 2), *own, rule)
