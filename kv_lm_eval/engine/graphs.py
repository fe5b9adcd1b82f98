"""Replays a decode step as a CUDA graph."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


class GraphedStep:
    """Runs `step` plainly twice, then from a graph. `step` must give the same result when it is run again.

    The first run compiles kernels and builds tables. The second shows whether the model waits for the device, which
    no graph can hold, and gives the logits that the graph has to reproduce.
    """

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self.step, self.device = step, device
        self.calls = 0
        self.replay: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self) -> Tensor:
        self.calls += 1
        if self.calls == 2:
            with torch.cuda.device(self.device):
                self.replay = self._capture()
        if self.replay is None:
            return self.step()
        graph, logits = self.replay
        graph.replay()
        return logits

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = self.step()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            logger.info("The model waits for the device in its forward pass, so it decodes without CUDA graphs.")
            return None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graph = torch.cuda.CUDAGraph()
        try:
            # The default capture stream belongs to whichever device captured first.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
                logits = self.step()
        except RuntimeError as error:
            logger.warning("A decode step could not be captured (%s), so it runs without CUDA graphs.", error)
            return None
        logits.fill_(torch.nan)  # only the replay can make them right
        graph.replay()
        if not (logits - expected).abs().mean() <= 0.05 * expected.std():
            logger.warning("A CUDA graph did not reproduce this model's logits, so it decodes without graphs.")
            return None
        return graph, logits
