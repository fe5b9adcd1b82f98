"""Feeds a call's batches to the model. A batch that runs out of memory is split, and the call goes on."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch

from kv_lm_eval.engine.batching import Context, Job, Variant, plan_batches
from kv_lm_eval.engine.limits import Limits, is_out_of_memory
from kv_lm_eval.engine.prefill import Fork, Prefilled, prefill
from kv_lm_eval.engine.replay import replay_fits
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.errors import ReplayTooLongError, TooLargeError
from kv_lm_eval.methods import DENSE, Setting

Cell = tuple[int, int]  # (request, setting)
Results = Iterator[tuple[int, Fork, Any]]  # the request, its fork, and the result
Batches = Iterable[tuple[Runtime, list[Job]]]
Work = Callable[[Batches], Results]
_TRIES_ALONE = 5  # each with passes of half the size
logger = logging.getLogger(__name__)


def batch_by_batch(finish: Callable[[Runtime, Prefilled], Results]) -> Work:
    return lambda batches: (each for runtime, batch in batches for each in finish(runtime, prefill(runtime, batch)))


class Paused:
    """In place of a result: the row has reached LongRoPE's switch, and goes on from a prefill in the long regime."""


@dataclass
class Call:
    work: Work
    settings: Sequence[Setting]
    new_tokens: int | None = None  # None when scoring
    compare: bool = False
    _missing: set[Cell] = field(default_factory=set)
    _paused: set[Cell] = field(default_factory=set)
    _too_large: set[Cell] = field(default_factory=set)
    _started: list[list[Job]] = field(default_factory=list)  # in this try

    def results(self, runtime: Runtime, contexts: Sequence[Context], split: bool) -> Iterator[tuple[int, int, Any]]:
        """Yields each (request, setting, result) once. Those that cannot run are named in an error at the end.

        Without `split`, a lack of memory is raised as it is.
        """
        too_long: set[Cell] = set()
        for context, (column, setting) in product(contexts, enumerate(self.settings)):
            cells = self._missing if replay_fits(runtime, context, setting) else too_long
            cells.update((index, column) for index in context.requests)
        yield from self._missing_results(runtime, contexts, split)
        if self._paused:
            self._missing = self._paused
            switched = [replace(context, long_rope=True, prefix=()) for context in contexts]
            yield from self._missing_results(runtime, switched, split)
        lengths = {index: len(request) for context in contexts for index, request in context.requests.items()}
        for cells, error in ((self._too_large, TooLargeError), (too_long, ReplayTooLongError)):
            if cells:
                raise error({index: lengths[index] for index, _ in sorted(cells)})

    def _wanted(self, context: Context, variants: Iterable[Variant]) -> set[Cell]:
        columns = [column for variant in variants for column in variant.columns]
        return self._missing.intersection(product(context.requests, columns))

    def _is_open(self, batch: Iterable[Job]) -> bool:
        return any(self._wanted(job.context, job.variants) for job in batch)

    def _batches(self, runtime: Runtime, contexts: Sequence[Context]) -> Iterator[tuple[Runtime, list[Job]]]:
        open_requests = {index for index, _ in self._missing}
        contexts = [context for context in contexts if not open_requests.isdisjoint(context.requests)]

        def plan(limits: Limits) -> list[list[Job]]:
            every = [*self.settings, *[DENSE] * self.compare]
            return list(plan_batches(contexts, every, runtime.anatomy, limits, self.new_tokens, self.compare))

        batches, long_rope = plan(runtime.limits), runtime.with_long_rope()
        if self.new_tokens and len(batches) > 1:
            batches = plan(runtime.limits.leaving_room())
        for planned in batches:
            batch = [self._narrowed(job) for job in planned if self._is_open([job])]
            if batch:
                self._started.append(batch)
                yield long_rope if batch[0].context.long_rope else runtime, batch

    def _narrowed(self, job: Job) -> Job:
        """Without the variants that are done, or cannot run."""
        variants = []
        for variant in job.variants:
            if self._wanted(job.context, [variant]) or (self.compare and variant.dense):
                variants.append(variant)
        return replace(job, variants=tuple(variants))

    def _missing_results(
        self, runtime: Runtime, contexts: Sequence[Context], split: bool
    ) -> Iterator[tuple[int, int, Any]]:
        limits, tries = runtime.limits, 0
        while self._missing:
            try:
                for index, fork, result in self.work(self._batches(replace(runtime, limits=limits), contexts)):
                    for column in (each for each in fork.variant.columns if (index, each) in self._missing):
                        self._missing.remove((index, column))
                        tries = 0
                        if isinstance(result, Paused):
                            self._paused.add((index, column))
                        else:
                            yield index, column, result
                break
            except (RuntimeError, MemoryError) as error:
                if not (split and is_out_of_memory(error) and any(map(self._is_open, self._started))):
                    raise
            gc.collect()  # here the traceback no longer holds the batch's tensors
            torch.cuda.empty_cache()
            # The decoder takes the next batch before it has finished the last, so the oldest open one is blamed.
            first, *others = batch = next(filter(self._is_open, self._started))
            self._started.clear()
            smaller = limits.halved(sum(job.bytes for job in batch), whole_contexts=bool(others))
            settings_in_job = len(first.variants) - (1 if self.compare else 0)
            cannot_split = not others and settings_in_job <= 1
            if cannot_split or smaller == limits:
                tries += 1
            limits = smaller
            if tries > _TRIES_ALONE:
                self._too_large |= self._wanted(first.context, first.variants)
                self._missing -= self._too_large
                limits, tries = runtime.limits, 0
            elif not tries:
                logger.warning("A batch ran out of memory, and goes on in smaller ones.")
