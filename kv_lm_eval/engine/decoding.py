"""Generates from the forks of prefilled batches. As rows finish, the next batch joins those that are left."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import Job
from kv_lm_eval.engine.dispatch import Batches, Cell, Paused
from kv_lm_eval.engine.graphs import Graphs
from kv_lm_eval.engine.memories import Memory, SlotMemory, StreamMemory
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.prefill import Fork, prefill
from kv_lm_eval.engine.results import Generation
from kv_lm_eval.engine.routing import joined
from kv_lm_eval.engine.rows import Row, own_bytes, rows_of, waves
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.sampling import Sampler
from kv_lm_eval.engine.stopping import Stopping
from kv_lm_eval.errors import NonFiniteLogitsError
from kv_lm_eval.methods.palu import Palu

_NOT_FINITE = -1  # recorded in place of a token
_DECISIVE = 1e6  # a logit this far ahead wins every draw
_GRAPH_FROM_STEPS = 8  # a capture costs about three plain steps
Generations = Iterator[tuple[int, Fork, Generation | Paused]]
Begun = dict[Cell, list[int]]  # what paused rows had generated


@dataclass(frozen=True)
class _Kind:
    """Rows share a pass only if this is the same."""

    runtime: Runtime
    online: bool
    projection: Palu | None


@dataclass(eq=False)
class _Cohort:
    """Rows that started together, and so are at the same step."""

    rows: list[Row]
    memory: Memory
    sampler: Sampler
    bytes: dict[Row, int]
    steps: int = 0

    @property
    def steps_left(self) -> int:
        """Until one of its rows, finished or not, must leave the pass."""
        return min(row.max_steps for row in self.rows) - self.steps

    def force_begun(self, logits: Tensor) -> None:
        """Has rows that were paused choose their earlier tokens again."""
        for place, row in enumerate(self.rows):
            if self.steps < len(row.begun):
                logits[place, row.begun[self.steps]] += _DECISIVE

    def drop_finished(self, free: bool) -> None:
        places = [place for place, row in enumerate(self.rows) if not row.finished]
        if len(places) < len(self.rows) or free:
            self.rows = [self.rows[place] for place in places]
            self.memory.keep(self.rows, places, self.steps, free)
            self.sampler.keep(places)


class Decoder:
    """At LongRoPE's switch a row's cache goes stale, and the stock model computes all of it again. So the row pauses,
    and a later decoder, given the same `begun`, takes it through its tokens again from a new prefill."""

    def __init__(self, options: Options, stopping: Stopping, begun: Begun) -> None:
        self.options, self.stopping, self._begun = options, stopping, begun
        self._cohorts: list[_Cohort] = []
        self._kind: _Kind | None = None

    def generate(self, batches: Batches) -> Generations:
        """Yields (request, fork, generation) as rows finish."""
        for runtime, batch in batches:
            rows = runtime.limits.decode_rows - sum(job.rows for job in batch)
            yield from self._decode(rows, runtime.limits.batch_bytes - sum(job.bytes for job in batch))
            for cohort in self._cohorts:
                cohort.drop_finished(free=True)
            yield from self._admit(runtime, batch)
        yield from self._decode()

    def _admit(self, runtime: Runtime, batch: list[Job]) -> Generations:
        prefilled, new_tokens, started = prefill(runtime, batch), self.options.max_new_tokens, False
        cache, anatomy = prefilled.cache, runtime.anatomy
        for online, memory in ((False, SlotMemory), (True, StreamMemory)):
            every = rows_of(prefilled, online)
            for row in every:
                self._schedule(row, anatomy.rope_switch)
            for projection in dict.fromkeys(row.fork.projection for row in every):
                chosen = [row for row in every if row.fork.projection == projection]
                for rows in waves(runtime, prefilled, chosen, new_tokens, runtime.limits.decode_rows):
                    if started or self._kind != _Kind(runtime, online, projection):
                        yield from self._decode()
                    started, self._kind = True, _Kind(runtime, online, projection)
                    own = own_bytes(anatomy, rows, new_tokens)
                    sizes = {row: own(row) + anatomy.bytes_for(cache.shapes[row.number]) for row in rows}
                    sampler = Sampler(
                        [row.request for row in rows], self.options, anatomy.vocabulary, runtime.model.device
                    )
                    with runtime.projecting(projection):
                        self._cohorts.append(_Cohort(rows, memory(runtime, cache, rows, new_tokens), sampler, sizes))

    def _schedule(self, row: Row, rope_switch: int | None) -> None:
        row.max_steps = self.options.max_new_tokens
        if row.fork.context.long_rope:
            row.begun = self._begun.get((row.index, row.fork.variant.columns[0]), [])
        elif rope_switch is not None:
            row.max_steps = min(row.max_steps, rope_switch + 1 - len(row.request))

    def _decode(self, rows: int = 0, room: int = 0) -> Generations:
        """Until the unfinished rows are at most that many, and take at most `room` bytes."""

        def unfinished() -> list[int]:
            return [each.bytes[row] for each in self._cohorts for row in each.rows if not row.finished]

        def crowded() -> bool:
            return len(left := unfinished()) > max(0, rows) or sum(left) > max(0, room)

        while self._kind and crowded():
            runtime, count = self._kind.runtime, len(unfinished())
            for cohort in self._cohorts:
                cohort.drop_finished(free=False)
            with runtime.projecting(self._kind.projection):
                step = self._stepper(runtime, None if self._kind.online else runtime.graphs)
                while (
                    crowded()
                    and count - len(unfinished()) < max(1, runtime.limits.compact_share * count)
                    and all(cohort.steps_left for cohort in self._cohorts)
                    and not any(all(row.finished for row in each.rows) for each in self._cohorts)
                ):
                    yield from self._advance(step, runtime.limits.check_interval)
            self._cohorts = [each for each in self._cohorts if not all(row.finished for row in each.rows)]

    def _stepper(self, runtime: Runtime, graphs: Graphs | None) -> Callable[[], Tensor]:
        """A function that takes every row one token on, and returns the new ones. It does not wait for the device."""
        model, cohorts = runtime.model, self._cohorts
        tokens = model.tensor([(row.tokens or row.request.fed)[-1] for cohort in cohorts for row in cohort.rows])
        sizes = [len(cohort.rows) for cohort in cohorts]

        def forward() -> Tensor:
            together = joined([cohort.memory.next_pass() for cohort in cohorts])
            return model.logits(tokens, *together).to(model.device, torch.float32)

        repays = self.options.max_new_tokens - max(cohort.steps for cohort in cohorts) >= _GRAPH_FROM_STEPS
        run = graphs.graphed(forward) if graphs and repays else forward

        def step() -> Tensor:
            logits = run()
            finite = logits.amax(-1).isfinite()
            for cohort, own, chosen in zip(cohorts, logits.split(sizes), tokens.split(sizes), strict=True):
                cohort.force_begun(own)
                chosen.copy_(cohort.sampler(own, cohort.steps))
                cohort.memory.advance()
                cohort.steps += 1
            return tokens.masked_fill(~finite, _NOT_FINITE)

        return step

    def _advance(self, step: Callable[[], Tensor], interval: int) -> Generations:
        count = min(interval, *(cohort.steps_left for cohort in self._cohorts))
        chosen = iter(torch.stack([step() for _ in range(count)], 1).tolist())
        for cohort in self._cohorts:
            retired = []
            for place, (row, new) in enumerate(zip(cohort.rows, chosen, strict=False)):
                if not row.finished and (generation := self._extend(row, new, cohort.memory)):
                    retired.append(place)
                    yield row.index, row.fork, generation
            if retired:
                cohort.memory.retire(retired)

    def _extend(self, row: Row, tokens: list[int], memory: Memory) -> Generation | Paused | None:
        checked = len(row.tokens)
        usable = tokens[: tokens.index(_NOT_FINITE)] if _NOT_FINITE in tokens else tokens
        row.tokens += usable
        generation = self.stopping.finish(row.request, row.tokens, checked, partial(memory.size, row))
        if generation is None and len(usable) < len(tokens):
            raise NonFiniteLogitsError(str(row.fork.variant.setting))
        if generation is None and len(row.tokens) == row.max_steps:
            self._begun[row.index, row.fork.variant.columns[0]] = row.tokens
            row.finished = True
            return Paused()
        row.finished = generation is not None
        return generation
