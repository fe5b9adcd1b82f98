"""Each method's own definition."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import eager_attention, tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.methods import Budget, Layer
from kv_lm_eval.suites.contract import close, tokens


def compress(text, scores=None, keys=None):
    keys = torch.zeros(1, 1, len(scores), 2) if keys is None else keys
    positions = torch.arange(keys.shape[2]).expand(keys.shape[:3])
    layer = Layer(keys, -keys, keys, positions, 1.0, 0, column_sums=lambda last: torch.tensor([[scores]]).float())
    setting = Setting.parse(text)
    return setting.method.compress(layer, setting.allot(layer.length, 1)[0])


def kept(text, scores):
    return compress(text, scores).indices.flatten().tolist()


def test_streaming_keeps_sinks_and_the_newest():
    assert kept("streaming:budget=6", [0] * 10) == [0, 1, 2, 3, 8, 9]
    assert kept("streaming:budget=3", [0] * 10) == [0, 1, 9]
    assert kept("streaming:window_size=3:num_sink=1", [0] * 10) == [0, 7, 8, 9]


def test_ties_favour_the_later_entry():
    assert kept("tova:budget=3", [1, 5, 1, 1, 1, 0]) == [1, 3, 4]


def test_snapkv_keeps_the_stretch_around_a_spike():
    scores = [float(index == 10) for index in range(30)]
    assert kept("snapkv:budget=9:num_recent=2", scores) == [*range(7, 14), 28, 29]


def test_snapkv_does_not_pool_the_window_into_the_middle():
    assert kept("snapkv:budget=3:num_recent=2:kernel=3", [2, 0, 0, 0, 0, 9, 9]) == [1, 5, 6]


def test_h2o_gives_half_its_budget_to_the_window_unless_told_otherwise():
    assert Setting.parse("h2o:budget=21").allot(100, 1) == [Budget(0, 11, 10)]
    assert Setting.parse("h2o:budget=40:num_sink=4:heavy_hitter_ratio=0.29").allot(100, 1) == [Budget(4, 29, 7)]
    assert Setting.parse("h2o:budget=20:heavy_hitter_ratio=0.5").allot(100, 1) == [Budget(0, 20, 0)]


@pytest.mark.parametrize(("length", "totals"), [(1000, [242, 166, 90, 14]), (150, [150, 135, 121, 106])])
def test_pyramid_budgets(length, totals):
    assert [budget.total for budget in Setting.parse("pyramidkv:budget=128").allot(length, 4)] == totals


@given(st.integers(1, 500), st.integers(1, 500), st.integers(1, 40), st.sampled_from([1, 1.5, 20]))
def test_a_pyramid_spends_exactly_its_budget_and_never_widens(budget, extra, layers, beta):
    totals = [
        each.total for each in Setting.create("pyramidkv", budget=budget, beta=beta).allot(budget + extra, layers)
    ]
    assert sum(totals) == budget * layers
    assert totals == sorted(totals, reverse=True)
    assert 0 <= totals[-1] <= totals[0] <= budget + extra


def test_a_flat_pyramid_is_snapkv(engine):
    [[flat, snapkv]] = engine.kept_positions(
        [Request(tokens(200))], ["pyramidkv:ratio=4:beta=1", "snapkv:ratio=4:num_recent=8"]
    )
    assert flat == snapkv
    assert Setting.parse("pyramidkv:ratio=4:pyramid_ratio=2") == Setting.parse("pyramidkv:ratio=4:beta=1.5")


@given(st.integers(1, 50), st.integers(0, 60), st.integers(0, 60))
def test_a_tiny_budget_leaves_the_method_a_slot(total, sinks, recent):
    budget = Budget.fit(total, sinks, recent)
    assert budget.total == total
    assert budget.slots >= 1
    assert budget.shrunk == ((budget.sinks, budget.recent) != (sinks, recent))


def test_mean_averages_runs_and_takes_their_last_position():
    keys = torch.arange(10.0).view(1, 1, 10, 1)
    entries = compress("mean:budget=6:num_sink=1:num_recent=2", keys=keys)
    assert entries.keys.flatten().tolist() == [0, 1.5, 3.5, 6, 8, 9]
    assert entries.values.flatten().tolist() == [0, -1.5, -3.5, -6, -8, -9]
    assert entries.indices.flatten().tolist() == [0, 2, 4, 7, 8, 9]


def test_mean_merges_equal_entries_to_themselves():
    keys = torch.randn(2, 3, 1, 4).expand(2, 3, 47, 4)
    close(compress("mean:budget=17", keys=keys).keys, keys[:, :, :17], 1e-6)


def test_tova_keeps_the_newest_querys_choice_in_all_heads(engine):
    [[layers]] = engine.kept_positions([Request(tokens(81))], ["tova:budget=10"])
    for heads, attention in zip(layers, eager_attention(engine.model, tokens(81)[:-1]), strict=True):
        assert heads == [sorted(attention[:, -1].mean(0).topk(10).indices.tolist())] * 2


def test_h2o_keeps_the_heavy_hitters_among_the_visible_entries():
    model = tiny_model("mistral-sliding")
    [[layers]] = Engine(model).kept_positions([Request(tokens(81))], ["h2o:budget=10"])
    for heads, attention in zip(layers, eager_attention(model, tokens(81)[:-1]), strict=True):
        heavy = attention.sum(1)[:, 57:75].topk(5).indices.sort().values + 57
        assert heads == [[*head, *range(75, 80)] for head in heavy.tolist()]


ORACLES = {
    "full": "dense",
    "snapkv": "snapkv:ratio=4:num_recent=64:kernel=5:pool=avg",
    "snapkv_w32_k7": "snapkv:ratio=4:pool=avg",
    "streaming_llm": "streaming:ratio=4",
    "tova": "tova:ratio=4:num_recent=1",
    "knorm": "knorm:ratio=4",
    "keydiff": "keydiff:ratio=4",
    "expected_attention": "expected_attention:ratio=4",
}


@pytest.mark.real_model
def test_kvpress_keeps_the_same_positions_and_gives_the_same_logprobs(data, smol):
    folder = data / "kvpress-oracle"
    inputs = json.loads((folder / "inputs.json").read_text())
    first, *rest = inputs["continuation_ids"]
    request = Request([*inputs["context_ids"], first], rest, scored_context=1)
    [scores] = smol.score([request], list(ORACLES.values()))
    [positions] = smol.kept_positions([request], list(ORACLES.values()))
    for name, score, layers in zip(ORACLES, scores, positions, strict=True):
        oracle = json.loads((folder / f"{name}.json").read_text())
        # In layer 0 a repeated token has one key norm, so rounding decides which of its copies knorm keeps.
        tie_broke = name == "knorm" and layers[0] != oracle["kept"][0]
        close(score.token_logprobs, oracle["logprobs"], 0.1 if tie_broke else 1e-3)
        ties = {(layer, head): set(near) for layer, head, near in oracle.get("near_ties", [])}
        for layer, heads in enumerate(oracle.get("kept") or []):
            for head, expected in enumerate(heads):
                assert set(layers[layer][head]) ^ set(expected) <= ties.get((layer, head), set()), name
