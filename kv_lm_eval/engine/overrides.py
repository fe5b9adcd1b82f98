"""Gives some of a model's modules another `forward` for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS = range(2, 129)


@contextmanager
def overriding(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}  # accelerate sets its own
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, forward in before.items():
            vars(module)["forward"] = forward
            if forward is None:
                del vars(module)["forward"]


def _weights_first(linear: nn.Linear, x: Tensor) -> Tensor:
    if x.shape[:-1].numel() not in _FEW_ROWS:
        return F.linear(x, linear.weight, linear.bias)
    out = (linear.weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
    return out if linear.bias is None else out + linear.bias


def cpu_linears(model: nn.Module) -> dict[Any, Callable[..., Any]]:
    """For the few rows of a decode step, MKL computes W x^T up to twice as fast as x W^T."""
    plain = (each for each in model.modules() if type(each) is nn.Linear and "forward" not in vars(each))
    return {
        each: partial(_weights_first, each)
        for each in plain
        if type(each.weight) is nn.Parameter
        and each.weight.is_cpu
        and each.weight.dtype == torch.float32
        and torch.backends.mkl.is_available()
    }
