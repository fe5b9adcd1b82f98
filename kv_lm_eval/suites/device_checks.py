"""Each path that the engine takes on a device, against plain PyTorch on the same device."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from kv_lm_eval.engine import Engine, Request
from kv_lm_eval.engine.examination import rounding_noise
from kv_lm_eval.engine.kernels import AttentionRule, named_backend
from kv_lm_eval.suites.reference import hiding, hiding_evicted, next_logprobs, stock_logprobs

_NOISE_MARGIN = 4
_BUDGET, _SINKS = 48, 4


@dataclass(frozen=True)
class Sizes:
    """In tokens."""

    contexts: Sequence[int] = (700, 130)  # the first is split across a kernel's programs
    long_context: int = 4200  # past the length from which a GPU prefills with cuDNN
    tail: int = 32


@dataclass(frozen=True)
class Finding:
    error: float
    allowed: float
    remark: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


@dataclass
class Trial:
    engine: Engine
    sizes: Sizes

    def tokens(self, count: int) -> list[int]:
        """From the middle of the vocabulary, which holds no special tokens."""
        vocabulary = self.engine.anatomy.vocabulary
        return random.Random(count).choices(range(vocabulary // 4, vocabulary // 2), k=count)

    def request(self, length: int) -> Request:
        limit = self.engine.anatomy.max_length or 2**31
        length = min(length, limit - 2 * self.sizes.tail)
        return Request(self.tokens(length), self.tokens(self.sizes.tail))

    @cached_property
    def requests(self) -> list[Request]:
        return [self.request(length) for length in self.sizes.contexts]

    def stock(self, request: Request) -> list[float]:
        return stock_logprobs(self.engine.model, _ids(request.context), _ids(request.tail))

    @cached_property
    def allowed(self) -> float:
        """A few times what rounding does to a token's log-probability, in this model and dtype."""
        request = Request(self.tokens(self.sizes.tail), self.tokens(2 * self.sizes.tail))
        with rounding_noise(self.engine.model, torch.Generator().manual_seed(0)):
            noisy = self.stock(request)
        return _NOISE_MARGIN * fmean(_distances(noisy, self.stock(request))) + 1e-5

    def as_cut(self, request: Request, setting: str) -> AbstractContextManager[None]:
        """Has the stock model see only what the setting keeps."""
        model, length = self.engine.model, len(request.context) - 1
        if "online" not in setting:
            return hiding_evicted(model, self.engine.kept_positions([request], [setting])[0][0], length)

        def between_sinks_and_window(layer: int, visible: Tensor) -> None:
            if layer in self.engine.anatomy.compressed:
                for query in range(length, visible.shape[1]):
                    visible[:, query, _SINKS : max(0, query - _BUDGET + _SINKS)] = False

        return hiding(model, len(self.engine.anatomy.layers), between_sinks_and_window)

    def scoring(self, settings: Sequence[str]) -> Finding:
        """The largest mean distance of a tail's log-probabilities."""
        errors = []
        for request, scores in zip(self.requests, self.engine.score(self.requests, settings), strict=True):
            for setting, score in zip(settings, scores, strict=True):
                with self.as_cut(request, setting):
                    errors.append(fmean(_distances(score.token_logprobs, self.stock(request))))
        return Finding(max(errors), self.allowed)

    def decoding(self, settings: Sequence[str]) -> Finding:
        """The most by which a reply's tokens fall short of the stock model's first choices, on average."""
        engine, errors = self.engine, []
        replays_before = engine.graphs.replays if engine.graphs else 0
        replies = engine.generate(
            self.requests, settings, max_new_tokens=self.sizes.tail, eos_token_id=[], repetition_penalty=1.0
        )
        for request, own_replies in zip(self.requests, replies, strict=True):
            for setting, reply in zip(settings, own_replies, strict=True):
                with self.as_cut(request, setting):
                    logprobs = next_logprobs(engine.model, [*_ids(request.context), *_ids(request.tail)], reply.tokens)
                chosen = logprobs[range(len(reply.tokens)), reply.tokens]
                errors.append(float((logprobs.amax(-1) - chosen).mean()))
        remark = "no graphs"
        if engine.graphs and engine.graphs.refusal:
            remark = f"no graphs, since {engine.graphs.refusal}"
        elif engine.graphs and engine.graphs.replays > replays_before:
            remark = f"{engine.graphs.replays - replays_before} graph replays"
        return Finding(max(errors), self.allowed, remark)


def _ids(tokens: Sequence[int] | str) -> Sequence[int]:
    assert not isinstance(tokens, str)
    return tokens


def _distances(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [abs(one - other) for one, other in zip(first, second, strict=True)]


_CUT_ONCE = ["dense", f"snapkv:budget={_BUDGET}", f"adakv:budget={_BUDGET}"]
_ONLINE = [f"streaming:budget={_BUDGET}:num_sink={_SINKS}:online=true"]


def attention_statistics(trial: Trial) -> Finding:
    """The relative error of the attention that each key gets from all queries, and from the last few."""
    anatomy, errors = trial.engine.anatomy, []
    layer, length = anatomy.layers[anatomy.compressed[0]], trial.sizes.long_context // 2
    generator = torch.Generator().manual_seed(0)
    q, k = (
        torch.randn(1, heads, length, layer.head_dim, generator=generator).to(layer.device, layer.dtype)
        for heads in (layer.heads, layer.kv_heads)
    )
    rule = AttentionRule(2 * layer.head_dim**-0.5, layer.softcap, layer.window)
    for queries in (q, q[:, :, -trial.sizes.tail :]):
        expected = named_backend("pytorch").column_sums(queries, k, rule)
        errors.append(float((trial.engine.backend.column_sums(queries, k, rule) - expected).norm() / expected.norm()))
    return Finding(max(errors), 1e-3)


def long_prefill(trial: Trial) -> Finding:
    request = trial.request(trial.sizes.long_context)
    [[score]] = trial.engine.score([request], ["dense"])
    softcap = any(layer.softcap for layer in trial.engine.anatomy.layers)  # stock SDPA ignores one
    with trial.as_cut(request, "dense") if softcap else nullcontext():
        return Finding(fmean(_distances(score.token_logprobs, trial.stock(request))), trial.allowed)


def scoring(trial: Trial) -> Finding:
    return trial.scoring(_CUT_ONCE)


def decoding(trial: Trial) -> Finding:
    return trial.decoding(_CUT_ONCE)


def online_scoring(trial: Trial) -> Finding:
    return trial.scoring(_ONLINE)


def online_decoding(trial: Trial) -> Finding:
    return trial.decoding(_ONLINE)


Check = Callable[[Trial], Finding]
CHECKS: list[Check] = [attention_statistics, long_prefill, scoring, decoding, online_scoring, online_decoding]
FUSED_CHECKS: list[Check] = [scoring, decoding]


def batch_effect(trial: Trial) -> tuple[float, float]:
    """How far a token's log-probability moves when its request joins a batch: on average, and at most."""
    requests = [trial.request(length) for length in range(40, 200, 10)]
    distances = []
    for request, (together,) in zip(requests, trial.engine.score(requests, ["dense"]), strict=True):
        [[alone]] = trial.engine.score([request], ["dense"])
        distances += _distances(alone.token_logprobs, together.token_logprobs)
    return fmean(distances), max(distances)
