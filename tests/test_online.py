"""Cutting while feeding: online, decode_interval, prefill_chunk, rerotate and skip_layers."""

from dataclasses import replace

import pytest
import torch
from test_pitfalls import LargestTensor
from tiny import ARCHITECTURES, tiny_model
from token_loop import TokenLoop

from kv_lm_eval import Engine, Request
from kv_lm_eval.engine import limits, streams
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import registered_methods
from kv_lm_eval.suites.contract import close, tokens
from kv_lm_eval.suites.reference import hiding_evicted, masked_logprobs, stock_logprobs

ONLINE = [
    name
    for name, method in registered_methods().items()
    if getattr(method, "has_online_form", False) and not method.needs_budget
]
RULES = {
    "streaming": {"sinks": 4, "recent": lambda total: total - 4},
    "recent_only": {"recent": lambda total: total},
    "h2o": {"recent": lambda total: total // 2},
    "tova": {},
    "keep_low": {"recent": lambda total: total // 5},
    "keep_high": {"recent": lambda total: total // 5},
}


@pytest.fixture(scope="module")
def distinct():
    """A text without repeats: equal tokens have equal key norms in the first layer, and rounding breaks the tie."""
    return list(dict.fromkeys(tokens(4000)))


@pytest.mark.any_transformers
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("parameters", "loop"),
    [
        ("budget=20:online=true", {}),
        ("ratio=3:online=true", {}),
        ("budget=20:decode_interval=7", {"interval": 7}),
        ("budget=20:prefill_chunk=9", {"chunk": 9, "interval": None}),
        ("budget=20:prefill_chunk=16:decode_interval=3", {"chunk": 16, "interval": 3}),
    ],
)
def test_scores_equal_a_token_loop_over_the_stock_model(engine, distinct, name, parameters, loop):
    context, tail = distinct[:50], distinct[50:200]
    [[score]] = engine.score([Request(context, tail)], [f"{name}:{parameters}:skip_layers=none"])
    budget = (lambda seen: seen // 3) if "ratio" in parameters else (lambda _: 20)
    close(score.token_logprobs, TokenLoop(engine.model, name, budget, **RULES[name]).score(context, tail, **loop))


def test_skipped_layers_keep_everything_and_count_in_the_mean(distinct):
    model = tiny_model("gpt_neox")
    model.set_attn_implementation("sdpa")
    [[score]] = Engine(model).score([Request(distinct[:1], distinct[1:91])], ["keep_low:budget=15:online=true"])
    loop = TokenLoop(model, "keep_low", lambda _: 15, recent=3, skip=(0, 1))
    close(score.token_logprobs, loop.score(distinct[:1], distinct[1:91]))
    assert (score.cache.seen, score.cache.kept) == (90, (90 + 90 + 15) / 3)
    close(score.token_logprobs[:16], stock_logprobs(model, distinct[:1], distinct[1:17]))


def test_a_pyramid_spreads_its_budget_over_the_layers_that_are_cut(engine):
    [[kept]] = engine.kept_positions(
        [Request(tokens(201))], ["pyramidkv:budget=25:num_recent=0:beta=2.5:skip_layers=1"]
    )
    assert [len(layer[0]) for layer in kept] == [40, 200, 10]
    with pytest.raises(UsageError, match="below the model's 3"):
        engine.kept_positions([Request(tokens(9))], ["tova:ratio=2:skip_layers=3"])


def test_a_full_window_makes_the_fixed_size_methods_equal(engine):
    settings = [f"{name}:budget=9:online=true:keep_ratio=1" for name in ("keep_low", "keep_high", "random")]
    [scores] = engine.score([Request(tokens(5), tokens(40))], [*settings, "recent_only:budget=9:online=true"])
    close([score.token_logprobs for score in scores], [scores[0].token_logprobs] * 4)


@pytest.mark.parametrize("name", ONLINE)
def test_online_rows_are_independent_and_generation_agrees_with_scoring(engine, distinct, name, monkeypatch):
    settings = [
        "dense",
        *(f"{name}:{size}:skip_layers=0" for size in ("budget=12:online=true", "ratio=3:decode_interval=4")),
    ]
    requests = [Request(distinct[:n], distinct[100 : 100 + m]) for n, m in [(1, 0), (30, 0), (45, 0), (45, 6), (45, 2)]]
    options = {"max_new_tokens": 25, "eos_token_id": list(range(10, 22))}
    together = engine.generate(requests, settings, **options)
    monkeypatch.setattr(limits, "_CPU", replace(limits._CPU, check_interval=16))
    for request, answers in zip(requests, together, strict=True):
        for setting, answer in zip(settings, answers, strict=True):
            assert [[answer]] == engine.generate([request], [setting], **options)
            [[score]] = engine.score([Request(request.context, [*request.tail, *answer.tokens])], [setting])
            assert all(score.token_is_greedy[len(request.tail) :])
            assert score.cache == answer.cache


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_exact_online_until_its_budget_is_reached(name):
    model = tiny_model(name)
    settings = [
        "h2o:ratio=1:online=true",
        "tova:budget=70:online=true:prefill_chunk=7",
        "h2o:budget=10:prefill_chunk=7",
    ]
    [[*whole, cut]] = Engine(model).score([Request(tokens(30), tokens(40))], settings)
    close([score.token_logprobs for score in whole], [stock_logprobs(model, tokens(30), tokens(40))] * 2)
    assert cut.cache.kept == 10


@pytest.fixture
def most_held(monkeypatch):
    """The most entries that a layer's attention saw, beside the block's own."""
    seen, start = [0], streams.Block.__init__

    def watch(block, *arguments, **named):
        start(block, *arguments, **named)
        seen[0] = max(seen[0], block.old + 1)

    monkeypatch.setattr(streams.Block, "__init__", watch)
    return seen


def test_the_cache_stays_within_its_budget_plus_one_interval(most_held):
    engine = Engine(tiny_model("llama", num_hidden_layers=1), max_length=4096)
    [[answer]] = engine.generate(
        [Request(tokens(80))], ["h2o:budget=32:decode_interval=16"], max_new_tokens=2000, eos_token_id=[]
    )
    assert (len(answer.tokens), most_held[0], answer.cache.kept) == (2000, 48, 32)


def test_sinks_and_the_newest_tokens_survive_online(engine, monkeypatch):
    last = []
    monkeypatch.setattr(streams.Stream, "size", lambda stream, *_: last.append(stream.held))
    engine.generate(
        [Request(tokens(50))],
        ["h2o:budget=32:num_sink=4:num_recent=8:online=true"],
        max_new_tokens=100,
        eos_token_id=[],
    )
    runs = [run.tolist() for held in last[0] for run in held.positions[0]]
    assert all(len(run) == 32 and {0, 1, 2, 3, *range(141, 149)} <= set(run) for run in runs)


def test_with_chunks_peak_memory_does_not_grow_with_the_prompt(llama, most_held):
    engine, peaks = Engine(llama, max_length=10_000), []
    for length in (2500, 10_000):
        with LargestTensor() as watch:
            engine.score([Request(tokens(length), [5])], ["h2o:budget=64:prefill_chunk=128"])
        peaks.append(watch.nbytes)
    assert peaks[0] == peaks[1]
    assert most_held[0] <= 64 + 128


def test_a_chunked_context_is_scored_from_its_cut_cache(engine, distinct):
    text = distinct[:60]
    [[chunked]] = engine.score([Request(text, [5], scored_context=59)], ["streaming:budget=10:prefill_chunk=1"])
    [[online]] = engine.score([Request(text[:1], [*text[1:], 5])], ["streaming:budget=10:online=true"])
    close(chunked.token_logprobs, online.token_logprobs)


@pytest.mark.parametrize("name", ["llama", "gpt_neox", "qwen3", "cohere"])
@pytest.mark.parametrize("extra", ["", ":online=true", ":prefill_chunk=5"])
def test_renumbered_entries_act_as_a_text_without_gaps(name, extra):
    """In a one-layer model an entry depends on its token alone, so the stock model can run the kept tokens."""
    model, text = tiny_model(name, num_hidden_layers=1, intermediate_size=32), tokens(70)
    [[score]] = Engine(model).score([Request(text[:41], text[41:])], [f"streaming:budget=12:rerotate=true{extra}"])
    firsts = {at: at - 9 if "online" in extra else 32 for at in range(41, 70)}
    close(
        score.token_logprobs,
        [stock_logprobs(model, text[:4] + text[first:at], [text[at]])[0] for at, first in firsts.items()],
    )


def test_a_renumbered_stream_may_outrun_the_models_positions():
    engine, request = Engine(tiny_model("llama", max_position_embeddings=64)), Request(tokens(20), tokens(200))
    assert engine.score([request], ["streaming:budget=30:online=true:rerotate=true"])[0][0].cache.seen == 219
    with pytest.raises(UsageError, match="needs 219 positions"):
        engine.score([request], ["streaming:budget=30:online=true"])


def test_gemmas_full_layers_are_turned_with_their_own_frequencies():
    sliding, full, _ = (layer.rotation for layer in Engine(tiny_model("gemma3")).anatomy.layers)
    assert full.frequencies[1] == pytest.approx(1e6 ** (-1 / 8))
    assert sliding.frequencies[1] == pytest.approx(1e4 ** (-1 / 8))


@pytest.mark.parametrize(
    "model", [("gpt2", {}), ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}})]
)
def test_rerotate_is_refused_without_steady_rope(model):
    with pytest.raises(UsageError, match="rerotate needs RoPE"):
        Engine(tiny_model(model[0], **model[1])).score([Request(tokens(9), [5])], ["tova:ratio=2:rerotate=true"])


def test_random_is_uniform_and_depends_on_seed_prompt_and_repeat_only(engine):
    setting, request = ["random:budget=20:keep_ratio=0:skip_layers=none"], Request(tokens(101))
    repeats = [row[0] for row in engine.kept_positions([replace(request, repeat=each) for each in range(200)], setting)]
    assert repeats[0] == engine.kept_positions([Request(tokens(101, 1)), request], ["dense", *setting])[1][1]
    assert repeats[0] != engine.kept_positions([request], setting, seed=1)[0][0]
    runs = [tuple(run) for kept in repeats for layer in kept for run in layer]
    assert len(set(runs)) == len(runs) == 1200
    assert (torch.tensor(runs).flatten().bincount() / 1200 - 0.2).abs().max() < 0.045


@pytest.mark.parametrize("caps", [{}, {"max_cache_bytes": 1}])
def test_divergence_and_agreement_with_dense(llama, caps):
    engine, request = Engine(llama, **caps), Request(tokens(40), tokens(2))
    [[cut, same, _]] = engine.score(
        [request], ["tova:ratio=8", "tova:ratio=1", "h2o:budget=4:online=true"], compare=True
    )
    [[kept]] = engine.kept_positions([request], ["tova:ratio=8"])
    ids = torch.tensor([request.context + request.tail[:1]])
    dense = llama(ids).logits[0, -2:].log_softmax(-1)
    with hiding_evicted(llama, kept, 39):
        masked = llama(ids).logits[0, -2:].log_softmax(-1)
    assert cut.divergence == pytest.approx((dense.exp() * (dense - masked)).sum().item(), rel=1e-3)
    assert cut.agreed == (dense.argmax(-1) == masked.argmax(-1)).sum()
    close(cut.token_logprobs, masked_logprobs(llama, kept, request.context, request.tail))
    assert (same.divergence, same.agreed) == (0, 2)
