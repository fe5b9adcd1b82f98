"""Replays a decode step as a CUDA graph."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from kv_lm_eval.engine.limits import is_out_of_memory

Step = Callable[[], Tensor]  # returns logits, and the same ones when it is run again
logger = logging.getLogger(__name__)


class Graphs:
    """One engine's captures. They share a stream, and after one has failed no other is tried."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # cuBLAS keeps a workspace for each stream that it meets
        self.refusal: str | None = None  # why this model decodes without graphs
        self.replays = 0

    def graphed(self, step: Step) -> Step:
        """Runs `step` plainly at first, which compiles its kernels and builds its tables, and then from a graph."""
        calls, run = 0, step

        def graphed_step() -> Tensor:
            nonlocal calls, run
            calls += 1
            if calls == 2 and self.refusal is None:
                with torch.cuda.device(self.device):
                    run = self._capture(step) or step
            return run()

        return graphed_step

    def _capture(self, step: Step) -> Step | None:
        expected = _without_waiting(step)
        if expected is None:
            self._refuse("it waits for the device in its forward pass", logging.INFO)
            return None
        graph, stream_before = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                logits = step()
        except RuntimeError as error:
            if is_out_of_memory(error):  # a smaller batch will fit
                raise
            self._refuse(f"a step could not be captured ({str(error).splitlines()[0]})")
            return None
        finally:
            torch.cuda.set_stream(stream_before)  # PyTorch does not, after a failure

        def replay() -> Tensor:
            self.replays += 1
            graph.replay()
            return logits

        logits.fill_(torch.nan)  # only the replay can make them right
        if not (replay() - expected).abs().mean() <= 0.05 * expected.std():
            self._refuse("a graph did not reproduce its logits")
            return None
        return replay

    def _refuse(self, reason: str, level: int = logging.WARNING) -> None:
        self.refusal = reason
        logger.log(level, "The model decodes without CUDA graphs, since %s.", reason)


def _without_waiting(step: Step) -> Tensor | None:
    """The step's logits, or None if it waits for the device, which no graph can hold."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
