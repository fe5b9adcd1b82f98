"""The engine's public face."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.engine.batching import share_contexts, share_prefixes
from kv_lm_eval.engine.decoding import Begun, Decoder
from kv_lm_eval.engine.dispatch import Batches, Call, Results, batch_by_batch
from kv_lm_eval.engine.examination import Probe, examine, refusing_by_name
from kv_lm_eval.engine.facts import LoadedFacts
from kv_lm_eval.engine.fusion import Fusion
from kv_lm_eval.engine.graphs import Graphs
from kv_lm_eval.engine.kernels import choose_backend
from kv_lm_eval.engine.limits import plan_limits
from kv_lm_eval.engine.loading import model_and_tokenizer
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.overrides import cpu_linears, overriding
from kv_lm_eval.engine.prefill import Fork, Prefilled
from kv_lm_eval.engine.projections import projection_of, projections
from kv_lm_eval.engine.requests import Encoded, Request, encode
from kv_lm_eval.engine.results import Generation, Score
from kv_lm_eval.engine.routing import IMPLEMENTATION, RoutedModel, input_device, using_attention
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.scoring import compare_batch, score_batch
from kv_lm_eval.engine.stopping import Stopping
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import DENSE, ModelFacts, Setting
from kv_lm_eval.methods.kvzip import KVzip

T = TypeVar("T")
Requests = Sequence[Request | str]
Settings = Sequence[Setting | str]


class Engine:
    """Runs many requests under many settings. Every method returns results as [request][setting].

    `model` is a hub id, a folder, a `Source`, or a loaded model, which is left as it was found; `device` and `dtype`
    apply only when the engine loads it. `max_length` replaces the model's position limit. Batches are sized from free
    memory, unless `max_rows` or `max_cache_bytes` caps them. `one_batch` runs each call as a single batch, for timing,
    whether it fits or not. `fuse` compiles the layers; by default a GPU does for a long job (see `expect`).
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        autocast: torch.dtype | None = None,
        max_length: int | None = None,
        max_rows: int | None = None,
        max_cache_bytes: int | None = None,
        one_batch: bool = False,
        backend: str = "auto",
        fuse: bool | None = None,
    ) -> None:
        for name, limit in {"max_length": max_length, "max_rows": max_rows, "max_cache_bytes": max_cache_bytes}.items():
            if limit is not None and limit < 1:
                raise UsageError(f"Invalid {name}={limit}: it should be at least 1.")
        model, tokenizer = model_and_tokenizer(model, tokenizer, device, dtype)
        self.model, self.tokenizer = model, tokenizer
        self._autocast, self._max_rows, self._max_cache_bytes = autocast, max_rows, max_cache_bytes
        self._one_batch = one_batch
        self._linears = {} if fuse or autocast else cpu_linears(model)
        with refusing_by_name(model), self._inference():
            self._probe = Probe.run(model)
            self.anatomy = examine(model, self._probe, max_length)
        self.backend = choose_backend(backend, self.anatomy)
        self.graphs = self._graphs()
        with refusing_by_name(model):
            self._check()
        if one_batch:  # a timing must not depend on how much else the run holds
            fuse = bool(fuse)
        self.fusion = Fusion(model, self.anatomy, fuse, on_triton=self.backend.name == "triton")

    def expect(self, tokens: int) -> None:
        """Says how many tokens all the coming calls hold, so that fusion is decided for the whole run.

        Without it the first call decides. After that it has no effect.
        """
        self.fusion.decide(tokens, self._check)

    def score(
        self,
        requests: Requests,
        settings: Settings,
        *,
        compare: bool = False,
        seed: int = 0,
        on_result: Callable[[int, int, Score], None] | None = None,
    ) -> list[list[Score]]:
        """The log-probabilities of each request's tail. `on_result(request, setting, score)` hears of each at once.

        `compare` also measures each setting's distance from dense. `seed` is for methods that draw random numbers.
        """
        encoded, parsed = self._encode(requests), self.resolve_settings(settings)
        for index, request in enumerate(encoded):
            if len(request.fed) < 2:
                raise UsageError(f"Request {index} has no tail to score.")
            self._check_length(index, request, len(request) - 1, [*parsed, *[DENSE] * compare])
        work = batch_by_batch(compare_batch if compare else score_batch)
        return self._run(encoded, Call(work, parsed, compare=compare), on_result, seed)

    def generate(
        self,
        requests: Requests,
        settings: Settings,
        *,
        on_result: Callable[[int, int, Generation], None] | None = None,
        **options: Any,
    ) -> list[list[Generation]]:
        """Continues each request after its tail. Decoding is greedy unless `do_sample` is given; see `Options`."""
        resolved = self.resolve_options(**options)
        stopping = Stopping(resolved, self.tokenizer)
        encoded, parsed = self._encode(requests), self.resolve_settings(settings)
        for index, request in enumerate(encoded):
            if request.scored_context:
                raise UsageError(f"Request {index} has scored_context, which applies only to scoring.")
            positions = len(request) + resolved.max_new_tokens - 1
            self._check_length(index, request, positions, parsed)

        begun: Begun = {}

        def decode(batches: Batches) -> Results:
            return Decoder(resolved, stopping, begun).generate(batches)

        call = Call(decode, parsed, resolved.max_new_tokens)
        return self._run(encoded, call, on_result, resolved.seed)

    def kept_positions(
        self, requests: Requests, settings: Settings, seed: int = 0
    ) -> list[list[list[list[list[int]]]]]:
        """Which positions of each context stay in the cache, as [request][setting][layer][KV head]."""

        def look(_: Runtime, prefilled: Prefilled) -> Iterator[tuple[int, Fork, list[list[list[int]]]]]:
            for number, fork in enumerate(prefilled.forks):
                kept = prefilled.cache.kept_positions(number)
                yield from ((index, fork, kept) for index in fork.context.requests)

        encoded, parsed = self._encode(requests), self.resolve_settings(settings)
        for index, request in enumerate(encoded):
            self._check_length(index, request, len(request.prefilled), parsed)
        return self._run(encoded, Call(batch_by_batch(look), parsed, 0), None, seed)

    def resolve_options(self, **options: Any) -> Options:
        """The options that `generate` would run with, the model's own included."""
        return Options.resolve(self.model, self.tokenizer, options)

    def _encode(self, requests: Requests) -> list[Encoded]:
        return encode(requests, self.tokenizer, self.anatomy.vocabulary)

    @cached_property
    def facts(self) -> ModelFacts:
        return LoadedFacts(self.model)

    def resolve_settings(self, settings: Settings) -> list[Setting]:
        """The settings as they would run on this model, with any checkpoint found. It refuses those that cannot."""
        if isinstance(settings, str | Setting):
            raise UsageError("Give a list of settings, even for one.")
        parsed = [Setting.parse(setting) if isinstance(setting, str) else setting for setting in settings]
        for setting in parsed:
            self.anatomy.check(setting)
            if projection_of(setting):
                projections(self.model, self.anatomy)
        return [setting.for_model(self.facts) for setting in parsed]

    def _check_length(self, index: int, request: Encoded, positions: int, settings: list[Setting]) -> None:
        limit = self.anatomy.max_length
        if limit is not None and positions > limit:
            spans = [setting.span(len(request.prefilled), positions) for setting in settings]
            if max(spans, default=0) <= limit:
                return
            raise UsageError(f"Request {index} needs {positions} positions, and the model has {limit}. Shorten it.")

    @contextmanager
    def _inference(self) -> Iterator[None]:
        device = input_device(self.model).type
        # Not inference_mode: buffers that a model creates in it (RoPE does) would stay read-only for its owner.
        with torch.no_grad(), torch.autocast(device, self._autocast, self._autocast is not None, cache_enabled=False):
            yield

    @contextmanager
    def running(self, longest: int) -> Iterator[Runtime]:
        """Routes the model through the engine's attention, for requests of up to `longest` tokens."""
        anatomy, model, weights = self.anatomy, self.model, list(self.model.parameters())
        limits = plan_limits(
            anatomy,
            weight_bytes=sum(weight.nbytes for weight in weights),
            width=model.config.get_text_config().hidden_size,
            longest=longest,
            max_rows=self._max_rows,
            max_cache_bytes=self._max_cache_bytes,
        )
        if self._one_batch:
            limits = limits.without_batch_limits()
        full = frozenset(index for index, layer in enumerate(anatomy.layers) if layer.window is None)
        routed = RoutedModel(model, len(anatomy.layers), None, anatomy.plain_head, anatomy.recurrence, full)
        with self._inference(), using_attention(model, IMPLEMENTATION), overriding(self._linears):
            yield Runtime(routed, anatomy, self.backend, limits, self.tokenizer, self.graphs)

    def _graphs(self) -> Graphs | None:
        device, *others = {weight.device for weight in self.model.parameters()}
        # A graph's step must be safe to run twice, which one that moves a recurrent state on is not.
        if device.type == "cuda" and not others and self.backend.capturable and not self.anatomy.recurrence:
            return Graphs(device)
        return None

    def _check(self) -> None:
        encoded = self._encode(self._probe.requests)
        trial = dict(self._results(encoded, Call(batch_by_batch(score_batch), [DENSE]), 0, split=False))
        self._probe.compare([trial[index, 0].token_logprobs for index in range(len(encoded))])

    def _results(
        self, requests: list[Encoded], call: Call, seed: int, split: bool
    ) -> Generator[tuple[tuple[int, int], Any], None, None]:
        stochastic = any(setting.method.stochastic for setting in call.settings)
        unfed = int(call.new_tokens is None)
        contexts = share_contexts(requests, self.anatomy.rope_switch, unfed, seed if stochastic else None)
        with self.running(max(map(len, requests), default=0)) as runtime:
            shared = contexts if self.anatomy.recurrence or self._one_batch else share_prefixes(contexts)
            for index, column, result in call.results(runtime, shared, split):
                yield (index, column), result

    def _run(
        self, requests: list[Encoded], call: Call, on_result: Callable[[int, int, T], None] | None, seed: int
    ) -> list[list[T]]:
        results: list[list[Any]] = [[None] * len(call.settings) for _ in requests]
        if not call.settings:
            return results
        hooked = any(projection_of(setting) or isinstance(setting.method, KVzip) for setting in call.settings)
        self.expect(sum(map(len, {request.prefilled for request in requests})))
        with (
            self.fusion.applied() if self.fusion.on and not hooked else nullcontext(),
            closing(self._results(requests, call, seed, split=not self._one_batch)) as found,
        ):
            for (index, column), result in found:
                results[index][column] = result
                if on_result:
                    on_result(index, column, result)
        return results
