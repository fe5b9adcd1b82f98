"""Gives some of a model's modules another `forward` for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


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


def _fastest_product(linear: nn.Linear, x: Tensor) -> Tensor:
    rows = x.shape[:-1].numel()
    if 2 <= rows <= (4 if _AVX512 else 128):  # MKL computes W x^T up to three times as fast as x W^T
        out = (linear.weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
        return out if linear.bias is None else out + linear.bias
    if rows and _AVX512 and not torch.is_grad_enabled():  # oneDNN: twice MKL's speed on AMD, but with no backward
        return torch.ops.mkldnn._linear_pointwise(x, linear.weight, linear.bias, "none", [], "")
    return F.linear(x, linear.weight, linear.bias)


def cpu_linears(model: nn.Module) -> dict[Any, Callable[..., Any]]:
    """Faster float32 products than PyTorch's default, with no copy of the weights."""
    plain = (each for each in model.modules() if type(each) is nn.Linear and "forward" not in vars(each))
    return {
        each: partial(_fastest_product, each)
        for each in plain
        if type(each.weight) is nn.Parameter
        and each.weight.is_cpu
        and each.weight.dtype == torch.float32
        and torch.backends.mkl.is_available()
    }
