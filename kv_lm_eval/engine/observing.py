"""Shows a caller each compressed layer as a method would see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kv_lm_eval.engine.api import Engine
from kv_lm_eval.engine.requests import Request
from kv_lm_eval.methods import Budget, Entries, Layer, Setting
from kv_lm_eval.methods.streaming import Streaming


@dataclass(frozen=True, kw_only=True)
class _Observer(Streaming):
    show: object = field(default=None, repr=False)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        show: Any = self.show
        show(layer)
        return super().compress(layer, budget)


def observe(engine: Engine, context: Sequence[int], show: Callable[[Layer], None]) -> None:
    """The context needs at least two tokens."""
    engine.kept_positions([Request([*context, context[-1]])], [Setting(_Observer(show=show), budget=1)])
