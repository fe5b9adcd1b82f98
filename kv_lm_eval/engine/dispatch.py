"""Feeds a call's batches to the model. A batch that runs out of memory is split, and the call goes on."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any

import torch

from kv_lm_eval.engine.batching import Context, Job, plan_batches
from kv_lm_eval.engine.limits import Limits, is_out_of_memory
from kv_lm_eval.engine.prefill import Fork, Prefilled, prefill
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.errors import TooLargeError
from kv_lm_eval.methods import DENSE, Setting

Results = Iterator[tuple[int, Fork, Any]]  # the request, its fork, and the result
Work = Callable[[Iterable[tuple[Runtime, list[Job]]]], Results]
_TRIES_ALONE = 5  # each with passes of half the size
logger = logging.getLogger(__name__)


def batch_by_batch(finish: Callable[[Runtime, Prefilled], Results]) -> Work:
    return lambda batches: (each for runtime, batch in batches for each in finish(runtime, prefill(runtime, batch)))


@dataclass
class Call:
    work: Work
    settings: Sequence[Setting]
    new_tokens: int | None = None  # None when scoring
    compare: bool = False
    _missing: set[tuple[int, int]] = field(default_factory=set)  # (request, setting)
    _started: list[list[Job]] = field(default_factory=list)  # in this try

    def _wanted(self, job: Job) -> set[tuple[int, int]]:
        columns = [column for variant in job.variants for column in variant.columns]
        return self._missing.intersection(product(job.context.requests, columns))

    def _batches(self, runtime: Runtime, contexts: Sequence[Context]) -> Iterator[tuple[Runtime, list[Job]]]:
        def plan(limits: Limits) -> list[list[Job]]:
            every = [*self.settings, *[DENSE] * self.compare]
            return list(plan_batches(contexts, every, runtime.anatomy, limits, self.new_tokens, self.compare))

        batches, long_rope = plan(runtime.limits), runtime.with_long_rope()
        for planned in plan(runtime.limits.leaving_room()) if self.new_tokens and batches[1:] else batches:
            if batch := list(filter(self._wanted, planned)):
                self._started.append(batch)
                yield long_rope if batch[0].context.long_rope else runtime, batch

    def results(self, runtime: Runtime, contexts: Sequence[Context], split: bool) -> Iterator[tuple[int, int, Any]]:
        """Yields each (request, setting, result) once. Without `split`, a lack of memory is raised as it is."""
        requests = {index: request for context in contexts for index, request in context.requests.items()}
        self._missing = set(product(requests, range(len(self.settings))))
        too_large: dict[int, int] = {}
        limits, tries = runtime.limits, 0
        while self._missing:
            try:
                for index, fork, result in self.work(self._batches(replace(runtime, limits=limits), contexts)):
                    for column in (each for each in fork.variant.columns if (index, each) in self._missing):
                        self._missing.remove((index, column))
                        tries = 0
                        yield index, column, result
                break
            except (RuntimeError, MemoryError) as error:
                if not (split and is_out_of_memory(error) and any(map(self._wanted, chain(*self._started)))):
                    raise
            gc.collect()  # here the traceback no longer holds the batch's tensors
            torch.cuda.empty_cache()
            # The decoder takes the next batch before it has finished the last, so the oldest open one is blamed.
            first, *others = batch = next(each for each in self._started if any(map(self._wanted, each)))
            self._started.clear()
            smaller = limits.halved(sum(job.bytes for job in batch), whole_contexts=bool(others))
            tries += smaller == limits or not (others or first.variants[1 + self.compare :])
            limits = smaller
            if tries > _TRIES_ALONE:
                too_large |= {index: len(requests[index]) for index, _ in self._wanted(first)}
                self._missing -= self._wanted(first)
                limits, tries = runtime.limits, 0
            elif not tries:
                logger.warning("A batch ran out of memory, and goes on in smaller ones.")
        if too_large:
            raise TooLargeError(too_large)
