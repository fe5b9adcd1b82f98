"""Palu's hold on a model's key and value projections: to make them low-rank, and to calibrate that."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.routing import input_device
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Setting
from kv_lm_eval.methods.palu import PROJECTIONS, Palu, group_size


def projections(model: Any, anatomy: Anatomy) -> dict[tuple[int, str], Any]:
    owners = (
        each
        for each in model.get_decoder().modules()
        if all(hasattr(each, name) for name in (*PROJECTIONS, "layer_idx"))
    )
    found = {(owner.layer_idx, name): getattr(owner, name) for owner in owners for name in PROJECTIONS}
    if len(found) != 2 * len(anatomy.layers) or len({(layer.kv_heads, layer.head_dim) for layer in anatomy.layers}) > 1:
        raise UsageError(
            f"palu needs a k_proj and a v_proj of one size in every layer, which {type(model).__name__} lacks."
        )
    if any(weight.is_meta for module in found.values() for weight in module.parameters()):
        raise UsageError("palu needs the key and value projections on a device, and some are offloaded.")
    return found


def projection_of(setting: Setting) -> Palu | None:
    return setting.recoder if isinstance(setting.recoder, Palu) else None


def _by_group(module: Any, output: Tensor, width: int) -> Tensor:
    """A projection's output before its bias, as (groups, tokens, width)."""
    unbiased = output.float() if module.bias is None else output.float() - module.bias
    return unbiased.reshape(-1, output.shape[-1] // width, width).transpose(0, 1)


def _project(projector: Tensor, module: Any, _: Any, output: Tensor) -> Tensor:
    grouped = _by_group(module, output, projector.shape[1])
    return output + (grouped @ projector - grouped).transpose(0, 1).reshape(output.shape).to(output.dtype)


@contextmanager
def projecting(model: Any, anatomy: Anatomy, method: Palu | None) -> Iterator[None]:
    with ExitStack() as hooks:
        for (index, name), module in projections(model, anatomy).items() if method else ():
            assert method is not None
            projector = method.projector(index, name, anatomy.layers[index].device)
            hooks.enter_context(module.register_forward_hook(partial(_project, projector)))
        yield


def calibrate_palu(model: Any, anatomy: Anatomy, windows: Iterable[Tensor]) -> dict[str, Tensor]:
    """Each group's eigenvectors, leading ones first, and each projection's importance to the loss."""
    modules, shape = projections(model, anatomy), anatomy.layers[0]
    moments: dict[tuple[int, str], Any] = dict.fromkeys(modules, 0)
    squares: dict[tuple[int, str], Any] = dict.fromkeys(modules, 0)

    def watch(key: tuple[int, str], module: Any, _: Any, output: Tensor) -> None:
        grouped = _by_group(module, output, group_size(shape.kv_heads) * shape.head_dim).detach()
        moments[key] += (grouped.mT @ grouped).cpu().double()

    weights = [module.weight for module in modules.values()]
    with ExitStack() as undo, torch.enable_grad():
        for weight in model.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(any(weight is each for each in weights))
        for key, module in modules.items():
            undo.enter_context(module.register_forward_hook(partial(watch, key)))
        for window in windows:
            ids = window[None].to(input_device(model))
            for key, slope in zip(
                modules, torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, weights), strict=True
            ):
                squares[key] += slope.float().square()
    bases = {
        f"{index}.{name}": torch.linalg.eigh(moment)[1].flip(-1).float() for (index, name), moment in moments.items()
    }
    importance = [
        [float(squares[index, name].sqrt().mean()) for name in PROJECTIONS] for index in range(len(anatomy.layers))
    ]
    return bases | {"importance": torch.tensor(importance)}
