"""Scores tails against the forks of a prefilled batch."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import Context, chunked, count_one
from kv_lm_eval.engine.logprobs import Picked, first_choice
from kv_lm_eval.engine.prefill import Fork, Prefilled
from kv_lm_eval.engine.recurrence import Runs
from kv_lm_eval.engine.results import CacheSize, Score
from kv_lm_eval.engine.rows import feed_tails, open_streams, rows_of, waves
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.trees import Tree, grow_trees, pack_trees
from kv_lm_eval.errors import NonFiniteLogitsError

Scores = Iterator[tuple[int, Fork, Score]]


@dataclass(frozen=True)
class _Tail:
    index: int  # of the request
    fork: Fork
    size: CacheSize
    rows: Sequence[int]  # of its pass's hidden states: the one that predicts each token

    @property
    def targets(self) -> tuple[int, ...]:
        return self.fork.context.requests[self.index].fed[1:]


_Passes = Iterator[tuple[Tensor, list[_Tail]]]


def _trees(context: Context, branching: bool) -> list[Tree]:
    inputs = {index: request.fed[:-1] for index, request in context.requests.items()}
    return list(grow_trees(inputs, len(context.tokens), branching))


def _shared_passes(runtime: Runtime, prefilled: Prefilled) -> _Passes:
    limits, trees, forks = runtime.limits, cache(_trees), prefilled.forks
    for projection in dict.fromkeys(fork.projection for fork in forks):
        chosen = (
            at for at, fork in enumerate(forks) if fork.projection == projection and not fork.variant.setting.online
        )
        every_row = ((at, tree) for at in chosen for tree in trees(forks[at].context, not runtime.anatomy.recurrence))
        for rows in chunked(every_row, (lambda row: len(row[1]), limits.pass_tokens), (count_one, limits.score_rows)):
            tokens, layout = pack_trees(runtime.model, rows)
            tails = [
                _Tail(index, forks[at], forks[at].size, [first + node for node in path])
                for (at, tree), first in zip(rows, layout.first_slots, strict=True)
                for index, path in tree.paths.items()
            ]
            reader = runtime.backend.reader(prefilled.cache, layout)
            runs = Runs(prefilled.cache.states, layout.forks, layout.counts, keep=False)
            with runtime.projecting(projection):
                hidden = runtime.model.hidden(tokens, layout.positions, reader.attend, [runs])
            yield hidden, tails


def _online_passes(runtime: Runtime, prefilled: Prefilled) -> _Passes:
    for wave in waves(runtime, prefilled, rows_of(prefilled, online=True), 0, runtime.limits.score_rows):
        streams = open_streams(runtime, prefilled.cache, wave)
        for stream, hidden in feed_tails(runtime, streams).items():
            count, tails = hidden.shape[1], []
            for place, row in enumerate(streams[stream]):
                size = stream.size(len(row.request.prefilled), count, row.fork.size.shrunk)
                tails.append(_Tail(row.index, row.fork, size, range(place * count, (place + 1) * count)))
            yield hidden.flatten(0, 1), tails


def _score(
    prefilled: Prefilled, tail: _Tail, picked: Picked, divergence: float | None = None, agreed: int | None = None
) -> Score:
    logprobs, greedy = prefilled.context_scores.get((tail.index, tail.fork.variant), ([], []))
    score = Score(logprobs + picked[0], greedy + picked[1], tail.size, divergence, agreed)
    if not all(map(math.isfinite, score.token_logprobs)):
        raise NonFiniteLogitsError(str(tail.fork.variant.setting))
    return score


def score_batch(runtime: Runtime, prefilled: Prefilled) -> Scores:
    """Yields (request, fork, score) for every request of every fork."""
    for hidden, tails in chain(_shared_passes(runtime, prefilled), _online_passes(runtime, prefilled)):
        picks = [list(chain.from_iterable(getattr(tail, part) for tail in tails)) for part in ("rows", "targets")]
        logprobs, greedy = runtime.logprobs(hidden, *picks)
        end = 0
        for tail in tails:
            span = slice(end, end := end + len(tail.rows))
            yield tail.index, tail.fork, _score(prefilled, tail, (logprobs[span], greedy[span]))


def compare_batch(runtime: Runtime, prefilled: Prefilled) -> Scores:
    """`score_batch`, with each fork's distance from the dense one. Hidden states wait; logits would not fit."""
    states: dict[int, list[tuple[_Tail, Tensor]]] = defaultdict(list)
    for hidden, tails in chain(_shared_passes(runtime, prefilled), _online_passes(runtime, prefilled)):
        for tail in tails:
            states[tail.index].append((tail, hidden[list(tail.rows)]))
    step = max(1, runtime.limits.logit_elements // runtime.anatomy.vocabulary // 8)
    for forks in states.values():
        forks.sort(key=lambda fork: not fork[0].fork.variant.dense)
        targets = runtime.model.tensor(forks[0][0].targets)
        picked: list[Picked] = [([], []) for _ in forks]
        distances = torch.zeros(len(forks), 2, dtype=torch.float64)
        for first in range(0, len(targets), step):
            wanted = targets[first : first + step]
            for place, (_, hidden) in enumerate(forks):
                logprobs = runtime.model.head(hidden[first : first + step]).float().log_softmax(-1)
                choices = first_choice(logprobs)
                if place == 0:
                    dense, weights, dense_choices = logprobs, logprobs.exp(), choices
                divergence = torch.linalg.vecdot(weights, (dense - logprobs).nan_to_num_(nan=0.0)).sum() if place else 0
                distances[place] += torch.tensor([float(divergence), int((choices == dense_choices).sum())])
                picked[place][0].extend(logprobs.gather(1, wanted.to(logprobs.device)[:, None])[:, 0].tolist())
                picked[place][1].extend((choices.to(wanted) == wanted).tolist())
        for (tail, _), own, (total, agreed) in zip(forks, picked, distances.tolist(), strict=True):
            yield tail.index, tail.fork, _score(prefilled, tail, own, max(0.0, total), int(agreed))
