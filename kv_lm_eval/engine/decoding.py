"""Generates from the forks of a prefilled batch, all rows in step."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from kv_lm_eval.engine.memories import Memory, SlotMemory, StreamMemory
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.prefill import Fork, Prefilled
from kv_lm_eval.engine.results import Generation
from kv_lm_eval.engine.rows import Row, rows_of, waves
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.sampling import Sampler
from kv_lm_eval.engine.stopping import Stopping
from kv_lm_eval.errors import NonFiniteLogitsError

_NOT_FINITE = -1  # recorded in place of a token

Generations = Iterator[tuple[int, Fork, Generation]]


def generate_batch(runtime: Runtime, prefilled: Prefilled, options: Options, stopping: Stopping) -> Generations:
    """Yields (request, fork, generation) as rows finish."""
    new_tokens = options.max_new_tokens
    for online, memory in ((False, SlotMemory), (True, StreamMemory)):
        every = rows_of(prefilled, online)
        for projection in dict.fromkeys(row.fork.projection for row in every):
            chosen = [row for row in every if row.fork.projection == projection]
            with runtime.projecting(projection):
                for rows in waves(runtime, prefilled, chosen, new_tokens, runtime.limits.decode_rows):
                    yield from _decode(
                        runtime, memory(runtime, prefilled.cache, rows, new_tokens), rows, options, stopping
                    )


def _decode(runtime: Runtime, memory: Memory, rows: list[Row], options: Options, stopping: Stopping) -> Generations:
    model, limits, steps = runtime.model, runtime.limits, 0
    sampler = Sampler([row.request for row in rows], options, runtime.anatomy.vocabulary, model.device)
    while True:
        tokens = model.tensor([(row.tokens or row.request.fed)[-1] for row in rows])
        step = memory.stepper(rows, tokens, steps)
        while sum(row.finished for row in rows) < max(1, limits.compact_share * len(rows)):
            checked, steps = steps, min(steps + limits.check_interval, options.max_new_tokens)
            chosen = torch.stack([_advance(step, sampler, tokens, at) for at in range(checked, steps)], 1).tolist()
            retired = []
            for place, (row, new) in enumerate(zip(rows, chosen, strict=True)):
                if not row.finished and (generation := _extend(row, new, checked, stopping, memory)):
                    retired.append(place)
                    yield row.index, row.fork, generation
            if retired:
                memory.retire(retired)
        places = [place for place, row in enumerate(rows) if not row.finished]
        if not places:
            return
        rows = [rows[place] for place in places]
        memory.keep(rows, places, steps)
        sampler.keep(model.tensor(places))


def _advance(step: Callable[[], Tensor], sampler: Sampler, tokens: Tensor, number: int) -> Tensor:
    """The rows' next tokens, which also replace `tokens`. It does not wait for the device."""
    logits = step()
    finite = logits.amax(-1).isfinite()
    return tokens.copy_(sampler(logits, number)).masked_fill(~finite, _NOT_FINITE)


def _extend(row: Row, tokens: list[int], checked: int, stopping: Stopping, memory: Memory) -> Generation | None:
    usable = tokens[: tokens.index(_NOT_FINITE)] if _NOT_FINITE in tokens else tokens
    row.tokens += usable
    generation = stopping.finish(row.tokens, checked, partial(memory.size, row))
    if generation is None and len(usable) < len(tokens):
        raise NonFiniteLogitsError(str(row.fork.variant.setting))
    row.finished = generation is not None
    return generation
