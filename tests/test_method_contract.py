"""What every registered method must do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import close, masked_logprobs, stock_logprobs, tokens

from kv_lm_eval import Request, Setting
from kv_lm_eval.methods import Compressor, Eviction, registered_methods


@pytest.fixture(scope="module", params=registered_methods())
def name(request):
    return request.param


def sized(name, **size):
    compresses = issubclass(registered_methods()[name], Compressor)
    return Setting.create(name, **({"skip_layers": ()} | size if compresses else {}))


def expected_kept(setting, length, budget):
    return min(length, budget) if isinstance(setting.method, Compressor) else length


def test_a_budget_that_fits_reproduces_the_stock_model(engine, name):
    [[score]] = engine.score([Request(tokens(41), tokens(6))], [sized(name, budget=40)])
    close(score.token_logprobs, stock_logprobs(engine.model, tokens(41), tokens(6)))


def test_ratio_four_leaves_a_quarter(engine, name):
    setting = sized(name, ratio=4)
    [[kept]] = engine.kept_positions([Request(tokens(1001))], [setting])
    runs = [run for layer in kept for run in layer]
    size = engine.score([Request(tokens(1001), [5])], [setting])[0][0].cache
    assert sum(map(len, runs)) / len(runs) == size.kept == expected_kept(setting, 1000, 250)
    assert size.bytes / size.dense_bytes == size.kept_fraction
    assert all(run == sorted(set(run)) and set(run) <= set(range(1000)) for run in runs)


@given(length=st.integers(0, 60), budget=st.integers(1, 70))
def test_any_budget_is_met_exactly(engine, name, length, budget):
    setting = sized(name, budget=budget)
    [[score]] = engine.score([Request(tokens(length + 1), tokens(2))], [setting])
    assert score.cache.kept == expected_kept(setting, length, budget)


def test_sinks_and_window_are_kept(engine, name):
    [[kept]] = engine.kept_positions([Request(tokens(101))], [sized(name, budget=32, num_sink=4, num_recent=8)])
    assert all({0, 1, 2, 3, *range(92, 100)} <= set(run) for layer in kept for run in layer)


@pytest.mark.parametrize("budget", [1, 2, 16])
def test_eviction_equals_masking_and_merging_does_not(engine, name, budget):
    setting, request = sized(name, budget=budget), Request(tokens(65), tokens(5))
    [[kept]], [[score]] = engine.kept_positions([request], [setting]), engine.score([request], [setting])
    masked = masked_logprobs(engine.model, kept, request.context, request.tail)
    if isinstance(setting.method, Eviction) or name == "dense":
        close(score.token_logprobs, masked)
    else:
        assert score.token_logprobs != pytest.approx(masked, abs=1e-2)


def test_a_batch_equals_its_rows_alone(engine, name):
    requests = [Request(tokens(n, seed), tokens(m)) for seed, (n, m) in enumerate([(20, 3), (90, 7), (90, 1), (1, 2)])]
    settings = [sized(name, ratio=3)]
    scores, answers = engine.score(requests, settings), engine.generate(requests, settings, max_new_tokens=8)
    for request, (score,), answer in zip(requests, scores, answers, strict=True):
        close(score.token_logprobs, engine.score([request], settings)[0][0].token_logprobs)
        assert answer == engine.generate([request], settings, max_new_tokens=8)[0]


def test_a_fork_equals_its_setting_alone(engine, name):
    request = Request(tokens(120), tokens(4))
    settings = [sized(other, ratio=ratio) for other in registered_methods() for ratio in (2, 3, 8)]
    [scores], [answers] = engine.score([request], settings), engine.generate([request], settings, max_new_tokens=8)
    for setting, score, answer in zip(settings, scores, answers, strict=True):
        if setting.method.name == name:
            close(score.token_logprobs, engine.score([request], [setting])[0][0].token_logprobs)
            assert answer == engine.generate([request], [setting], max_new_tokens=8)[0][0]


def test_the_method_never_sees_the_tail(engine, name):
    first, second = (
        engine.kept_positions([Request(tokens(80) + tokens(1, seed), tokens(9, seed))], [sized(name, ratio=4)])
        for seed in (1, 2)
    )
    assert first == second


def test_a_setting_survives_its_own_spelling(name):
    setting = sized(name, ratio=2.5, num_sink=3)
    assert Setting.parse(str(setting)) == setting
