"""Times one setting on one shape of batch, and says what it ran on."""

import gc
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from kv_lm_eval.engine import Engine, Request
from kv_lm_eval.engine.limits import is_out_of_memory
from kv_lm_eval.methods import Method, Setting

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True, kw_only=True)
class Stock(Method):
    """transformers' own `generate`, on its own cache."""

    name = "stock"


def _gpus(engine: Engine) -> list[torch.device]:
    return [device for device in engine.anatomy.devices if device.type == "cuda"]


def hardware(engine: Engine) -> dict[str, Any]:
    gpus = _gpus(engine)
    return {
        "gpu": torch.cuda.get_device_name(gpus[0]) if gpus else None,
        "gpus": len(gpus),
        "cuda": torch.version.cuda,
        "cpu": platform.processor() or platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "precision": str(engine.model.dtype).removeprefix("torch."),
    }


def _clock(engine: Engine) -> float:
    for device in engine.anatomy.devices - {torch.device("cpu")}:
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextmanager
def _peak_memory(engine: Engine) -> Iterator[list[int]]:
    """Allocated GPU memory, or without a GPU the process's resident memory, sampled. Weights are included."""
    peak, gpus, done = [0], _gpus(engine), threading.Event()

    def watch(process: psutil.Process) -> None:
        while not gpus:
            peak[0] = max(peak[0], process.memory_info().rss)
            if done.wait(0.02):
                return

    for device in gpus:
        torch.cuda.reset_peak_memory_stats(device)
    watcher = threading.Thread(target=watch, args=[psutil.Process()], daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
    peak[0] += sum(torch.cuda.max_memory_allocated(device) for device in gpus)


def _trial(engine: Engine, generate: Callable[[], int], stock: bool) -> tuple[float, float, float, int]:
    """Seconds of prefill, to the first token and after it, and the cache's bytes.

    The first forward pass that runs to its end gives the first token. The engine's prefill passes stop early, and
    come before it; the stock model's prefill is that pass.
    """
    marks: list[float] = []

    def first_token(*_: Any) -> None:
        marks.append(_clock(engine))
        before.remove()
        after.remove()

    before = engine.model.register_forward_pre_hook(lambda *_: marks.append(_clock(engine)))
    after = engine.model.register_forward_hook(first_token)
    with before, after:
        start = _clock(engine)
        cache_bytes = generate()
        end = _clock(engine)
    return marks[-1 if stock else -2] - start, marks[-1] - start, end - marks[-1], cache_bytes


def measure(
    engine: Engine, setting: Setting, length: int, batch: int, new_tokens: int, warmup: int, trials: int, seed: int
) -> dict[str, Any]:
    """Medians and interquartile ranges. `engine` must run each call as one batch."""
    if setting.recoder:
        return {"status": "simulated, so not timed"}
    anatomy, stock = engine.anatomy, isinstance(setting.method, Stock)
    prompts = torch.randint(
        anatomy.vocabulary // 4, anatomy.vocabulary // 2, (batch, length), generator=torch.Generator().manual_seed(seed)
    )
    requests = [Request(prompt) for prompt in prompts.tolist()]
    planned = batch * anatomy.bytes_for(anatomy.allot(setting, length - 1).lengths)

    def generate() -> int:
        if not stock:
            answers = engine.generate(
                requests, [setting], max_new_tokens=new_tokens, eos_token_id=[], stop_strings=[], seed=seed
            )
            return planned if setting.online else sum(answer.cache.bytes for (answer,) in answers)  # the prompt's
        ids = prompts.to(engine.model.device)
        options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
        engine.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return planned

    # Linux kills a process that outgrows the machine, and no error could be caught.
    activations = (
        (batch if stock else 1)
        * length
        * engine.model.config.get_text_config().hidden_size
        * 16
        * engine.model.dtype.itemsize
    )
    if not _gpus(engine) and planned + activations > psutil.virtual_memory().available:
        return {"status": OUT_OF_MEMORY}
    try:
        with _peak_memory(engine) as peak:
            runs = np.array([_trial(engine, generate, stock) for _ in range(warmup + trials)][warmup:])
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return {"status": OUT_OF_MEMORY}
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    series = {
        "decode tokens/s": batch * (new_tokens - 1) / runs[:, 2],
        "first token, ms": 1e3 * runs[:, 1],
        "prefill, ms": 1e3 * runs[:, 0],
    }
    result: dict[str, Any] = {}
    for name, values in series.items():
        low, result[name], high = np.percentile(values, [25, 50, 75]).tolist()
        result[f"{name} IQR"] = high - low
    return result | {"cache GB": runs[0, 3].item() / 1e9, "peak GB": peak[0] / 1e9, "trials": trials}
