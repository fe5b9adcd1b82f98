"""The processes that torchrun or accelerate starts. Results travel through the output folder, which all must see."""

import atexit
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = timedelta(days=30)  # shares can end hours apart, and the launcher notices a process that dies


def _collectives() -> Any:
    import torch.distributed as distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(distributed.destroy_process_group)
    return distributed


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1

    @classmethod
    def launched(cls) -> "Processes":
        if "LOCAL_RANK" not in os.environ:  # clusters set the other two for a machine's single shell too
            return cls()
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.count > 1:
            _collectives().barrier()

    def agreed(self, value: T) -> T:
        """The leader's value, which must be plain data."""
        if self.count == 1:
            return value
        import torch

        sent = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        _collectives().broadcast(size := torch.tensor(len(sent)), 0)
        _collectives().broadcast(found := sent if self.leads else sent.new_empty(int(size)), 0)
        return json.loads(found.numpy().tobytes())

    def share(self, items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
        """This process's items, in their order. The dearest goes first, each to the process that has least."""
        loads, own = [0] * self.count, []
        for negative, place in sorted((-max(1, cost(item)), place) for place, item in enumerate(items)):
            lightest = loads.index(min(loads))
            loads[lightest] -= negative
            own += [place] * (lightest == self.rank)
        return [items[place] for place in sorted(own)]
