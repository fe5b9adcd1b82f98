"""Shared prefixes, batches that join as rows finish, a lack of memory, and fusion: none changes a result."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import stock_generation, tiny_model

from kv_lm_eval import Engine, Request
from kv_lm_eval.engine import fusion
from kv_lm_eval.engine.batching import share_contexts, share_prefixes
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.errors import TooLargeError, UsageError
from kv_lm_eval.suites.contract import close, stock_logprobs, tokens

SETTINGS = ["dense", "h2o:ratio=4", "adakv:ratio=2", "kivi", "tova:budget=20:online=true"]


@contextmanager
def passes(model, fail=lambda positions: False):
    """The positions of each forward pass. Those that `fail` names run out of memory."""
    seen = []

    def note(_, __, given):
        seen.append(given["position_ids"][0].tolist())
        if fail(seen[-1]):
            raise torch.OutOfMemoryError

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield seen


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_a_shared_prefix_runs_once_and_changes_nothing(name):
    engine = Engine(tiny_model(name))
    contexts = [tokens(150, lead) + tokens(n, own) for lead in (0, 1) for own, n in enumerate((9, 9, 30, 1))]
    requests = [Request(context, tokens(3)) for context in [*contexts, tokens(20)]]
    with passes(engine.model) as seen:
        together = engine.score(requests, SETTINGS)
    assert sum(positions.count(100) for positions in seen) == 2
    for request, scores in zip(requests, together, strict=True):
        close(scores[0].token_logprobs, stock_logprobs(engine.model, request.context, request.tail))
        for ours, alone in zip(scores[1:], engine.score([request], SETTINGS[1:])[0], strict=True):
            close(ours.token_logprobs, alone.token_logprobs, 2e-3)


@given(st.lists(st.lists(st.sampled_from([(1,) * 20, (2,) * 20, (3,)]), max_size=6), max_size=12))
def test_a_prefix_is_always_its_contexts_own_start(texts):
    requests = [Encoded(sum(parts, ()), (5,), 0, 0) for parts in texts]
    contexts = share_prefixes(share_contexts(requests, None, 0, None))
    assert sorted(index for context in contexts for index in context.requests) == list(range(len(texts)))
    for context in (each for each in contexts if each.prefix):
        assert context.tokens[:-1][: len(context.prefix)] == context.prefix


@pytest.mark.parametrize("settings", [["dense", "adakv:ratio=2"], ["h2o:budget=12:online=true"]])
def test_new_rows_join_the_slowest_of_earlier_batches(llama, engine, settings):
    requests = [Request(tokens(20 + 3 * n, n), tokens(n % 3)) for n in range(14)]
    options = {"max_new_tokens": 24, "eos_token_id": list(range(25)), "do_sample": True, "repetition_penalty": 1.3}
    narrow = Engine(llama, max_rows=8)
    with passes(llama) as seen:
        answers = narrow.generate(requests, settings, **options)
    assert answers == [engine.generate([request], settings, **options)[0] for request in requests]
    steps = [positions for positions in seen if 0 not in positions and len(positions) <= 8]
    # A step that holds a row which is far along beside one that has just started.
    starts = {len(request.context) + len(request.tail) - 1 for request in requests}
    assert any(min(positions) in starts and max(positions) > max(starts) for positions in steps)


def test_running_out_of_memory_splits_the_batch(llama, engine):
    requests = [Request(tokens(40 + n, n), tokens(4)) for n in range(9)]
    options = {"max_new_tokens": 5, "eos_token_id": []}
    heard = []
    with passes(llama, lambda positions: len(positions) > 100 or (len(positions) > 6 and min(positions) > 46)):
        answers = engine.generate(requests, SETTINGS[:3], on_result=lambda *place: heard.append(place[:2]), **options)
    assert answers == engine.generate(requests, SETTINGS[:3], **options) and len(set(heard)) == len(heard) == 27
    with passes(llama, lambda positions: len(positions) > 100):
        scores = engine.score(requests, SETTINGS[:2], compare=True)
    for ours, expected in zip(scores, engine.score(requests, SETTINGS[:2], compare=True), strict=True):
        close([each.logprob + each.divergence for each in ours], [each.logprob + each.divergence for each in expected])


def test_a_sample_that_cannot_fit_is_named_after_the_others_finish(llama, engine):
    requests, heard = [Request(tokens(n), [5]) for n in (30, 500, 40)], set()
    with passes(llama, lambda positions: len(positions) > 400), pytest.raises(TooLargeError) as caught:
        engine.score(requests, SETTINGS[:2], on_result=lambda index, column, _: heard.add((index, column)))
    assert "request 1 (501 tokens)" in str(caught.value) and "prefill_chunk" in str(caught.value)
    assert heard == {(0, 0), (0, 1), (2, 0), (2, 1)}
    assert llama.config._attn_implementation == "eager"


def test_a_sample_that_fails_while_decoding_takes_no_later_one_with_it(llama):
    engine, heard = Engine(llama, max_rows=1), []
    requests, options = [Request(tokens(n)) for n in (200, 40, 30)], {"max_new_tokens": 9, "eos_token_id": []}
    with passes(llama, lambda positions: positions == [203]), pytest.raises(TooLargeError) as caught:
        engine.generate(requests, ["h2o:ratio=2"], on_result=lambda index, *_: heard.append(index), **options)
    assert list(caught.value.requests) == [0] and heard == [1, 2]


def test_the_settings_that_fit_finish_when_dense_does_not(engine, monkeypatch):
    real, heard = Cache.__init__, []

    def limited(cache, anatomy, shapes):
        if sum(shape[0] for shape in shapes) > 200:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        real(cache, anatomy, shapes)

    monkeypatch.setattr(Cache, "__init__", limited)
    with pytest.raises(TooLargeError, match="request 0"):
        engine.generate(
            [Request(tokens(500))],
            ["dense", "tova:ratio=4"],
            max_new_tokens=2,
            on_result=lambda *x: heard.append(x[:2]),
        )
    assert heard == [(0, 1)]


def test_streams_that_never_fit_end_in_an_error(llama, engine):
    with passes(llama, lambda _: True), pytest.raises(TooLargeError):
        engine.score([Request([1], tokens(30))], ["dense", SETTINGS[-1], "h2o:budget=9:online=true"])


def test_layers_compile_once_and_give_the_stock_results(monkeypatch):
    graphs, model = [], tiny_model("llama", num_hidden_layers=5)

    def backend(graph, _):  # tracing is what the engine depends on; generating code would take minutes
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    engine, options = Engine(model, fuse=True), {"max_new_tokens": 4, "eos_token_id": []}
    for length in (30, 47, 90):
        before = len(graphs)
        [[dense, _]] = engine.generate([Request(tokens(length))], SETTINGS[:2], **options)
        assert dense.tokens == stock_generation(model, tokens(length), **options)
    assert 0 < len(graphs) == before <= 8
    assert "forward" not in vars(model.model.layers[0])


def test_only_a_long_job_is_fused_and_a_failed_compilation_is_reported(llama, engine, monkeypatch, caplog):
    def broken():
        raise RuntimeError("no compiler")

    def decided(*jobs, wanted=None, on_triton=True, check=lambda: None):
        chosen = fusion.Fusion(llama, engine.anatomy, wanted, on_triton)
        for job in jobs:
            chosen.decide(job, check)
        return chosen.on

    monkeypatch.setitem(vars(engine.anatomy), "devices", {torch.device("cuda")})
    assert decided(10**12) and decided(10**12, 1)
    assert not decided(10**6, 10**12), "fusion must not start in the middle of a run"
    assert not decided(10**12, on_triton=False)
    assert not decided(10**6, check=broken) and not caplog.text
    assert not decided(10**12, check=broken) and "no compiler" in caplog.text
    with pytest.raises(UsageError, match="no compiler"):
        decided(1, wanted=True, check=broken)


def test_code_that_fails_to_compile_later_in_a_run_runs_plainly(monkeypatch):
    failures, model = [], tiny_model("llama", num_hidden_layers=2)

    def backend(graph, _):
        if engine.fusion.on:
            failures.append(graph)
            raise RuntimeError("no kernel for this shape")
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    engine, options = Engine(model, fuse=True), {"max_new_tokens": 4, "eos_token_id": []}
    [[dense]] = engine.generate([Request(tokens(30))], ["dense"], **options)
    torch.compiler.reset()
    assert failures and dense.tokens == stock_generation(model, tokens(30), **options)
