"""Scores tails against the forks of a prefilled batch."""

import math
from collections.abc import Iterator
from functools import cache

from kv_lm_eval.engine.batching import Context, chunked, count_one
from kv_lm_eval.engine.prefill import Fork, Prefilled
from kv_lm_eval.engine.results import Score
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.trees import Tree, grow_trees, pack_trees
from kv_lm_eval.errors import NonFiniteLogitsError


def _trees(context: Context) -> list[Tree]:
    inputs = {index: request.fed[:-1] for index, request in context.requests.items()}
    return list(grow_trees(inputs, len(context.tokens)))


def score_batch(runtime: Runtime, prefilled: Prefilled) -> Iterator[tuple[int, Fork, Score]]:
    """Yields (request, fork, score) for every request of every fork."""
    model, limits, trees = runtime.model, runtime.limits, cache(_trees)
    every_row = ((number, tree) for number, fork in enumerate(prefilled.forks) for tree in trees(fork.context))
    for rows in chunked(every_row, (lambda row: len(row[1]), limits.pass_tokens), (count_one, limits.score_rows)):
        tokens, layout = pack_trees(model, rows)
        nodes: list[int] = []
        targets: list[int] = []
        answers = []
        for (number, tree), first in zip(rows, layout.first_slots, strict=True):
            fork = prefilled.forks[number]
            for index, path in tree.paths.items():
                answers.append((index, fork, slice(len(nodes), len(nodes) + len(path))))
                nodes += [first + node for node in path]
                targets += fork.context.requests[index].fed[1:]
        attend = runtime.backend.reader(prefilled.cache, layout).attend
        picks = model.tensor([nodes, targets])
        logprobs, greedy = runtime.logprobs(tokens, layout.positions, attend, layout.slots, picks)
        for index, fork, span in answers:
            context_logprobs, context_greedy = prefilled.context_scores.get(index, ([], []))
            score = Score(context_logprobs + logprobs[span], all(context_greedy + greedy[span]), fork.size)
            if not all(map(math.isfinite, score.token_logprobs)):
                raise NonFiniteLogitsError(str(fork.variant.setting))
            yield index, fork, score
