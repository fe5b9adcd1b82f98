"""Calibrates kvquant and palu for a model."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from kv_lm_eval.engine import Engine
from kv_lm_eval.engine.observing import observe
from kv_lm_eval.engine.projections import calibrate_palu
from kv_lm_eval.methods import Layer, Setting
from kv_lm_eval.methods.kvquant import KVQuant, by_token


def _calibrate_kvquant(engine: Engine, windows: Iterable[Tensor]) -> dict[str, Tensor]:
    engine.anatomy.check(Setting(KVQuant()))
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def note(layer: Layer) -> None:
        assert layer.rotation is not None
        parts = layer.rotation.turn(layer.keys.float(), -layer.positions), layer.values
        seen[layer.index].append(
            torch.cat([by_token(part)[:, 1:] for part in parts]).cpu()
        )  # the first entry stays exact

    for window in windows:
        observe(engine, window.tolist(), note)
    return {name: each for index in seen for name, each in KVQuant.calibrate(index, *torch.cat(seen[index], 1)).items()}


def calibrate(method: str, engine: Engine, windows: Iterable[Tensor]) -> dict[str, Tensor]:
    return (
        calibrate_palu(engine.model, engine.anatomy, windows)
        if method == "palu"
        else _calibrate_kvquant(engine, windows)
    )
