"""Ways in which an evaluation of cache compression goes silently wrong. Those of lm-eval are in test_harness.py."""

import pytest
import torch
from tiny import eager_attention, masked_generation, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.engine import dispatch
from kv_lm_eval.engine.kernels import AttentionRule, named_backend
from kv_lm_eval.errors import UnsupportedModelError
from kv_lm_eval.methods import Layer
from kv_lm_eval.methods.h2o import H2O
from kv_lm_eval.suites.contract import close, masked_logprobs, stock_logprobs, tokens

pytestmark = pytest.mark.any_transformers


@pytest.fixture
def caches(monkeypatch):
    """The caches that the engine builds."""
    built, prefill = [], dispatch.prefill

    def keep(*arguments):
        prefilled = prefill(*arguments)
        built.append(prefilled.cache)
        return prefilled

    monkeypatch.setattr(dispatch, "prefill", keep)
    return built


@pytest.fixture
def statistics(monkeypatch):
    """The attention statistics that methods receive, layer by layer."""
    received, attention = [], Layer.attention
    monkeypatch.setattr(Layer, "attention", lambda *a, **k: received.append(attention(*a, **k)) or received[-1])
    return received


def allocated(cache):
    return sum(
        x.untyped_storage().nbytes() for layer in cache.layers for x in (layer.keys, layer.values, layer.positions)
    )


def test_positions_continue_from_tokens_seen(engine):
    [[score]] = engine.score([Request(tokens(65), tokens(3))], ["streaming:budget=16"])
    kept = [[[0, 1, 2, 3, *range(52, 64)]] * 2] * 3
    close(score.token_logprobs, masked_logprobs(engine.model, kept, tokens(65), tokens(3)))


def test_short_rows_are_not_padded_to_their_batch_mates(engine):
    requests, settings = [Request(tokens(20), tokens(2)), Request(tokens(90), tokens(2))], ["snapkv:ratio=2:num_sink=2"]
    for request, (score,), kept in zip(requests, engine.score(requests, settings), (9, 44), strict=True):
        assert score.cache.kept == kept
        close(score.token_logprobs, engine.score([request], settings)[0][0].token_logprobs)


@pytest.mark.parametrize("method", ["snapkv", "h2o", "pyramidkv", "streaming", "tova", "mean"])
def test_real_memory_is_a_quarter_and_holds_kv_heads_only(engine, caches, method):
    size = engine.score([Request(tokens(401), [5])], [f"{method}:ratio=4"])[0][0].cache
    stock = engine.model(torch.tensor([tokens(400)]), use_cache=True)[1]
    dense = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    assert [layer.lengths.shape for layer in caches[0].layers] == [(1, 2)] * 3
    assert (size.bytes, size.dense_bytes) == (dense // 4, dense)
    assert allocated(caches[0]) == size.bytes + size.position_bytes == dense // 4 + 3 * 2 * 100 * 4


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_h2o_memory_is_linear_in_length(name):
    engine, largest = Engine(tiny_model(name), max_length=4096), []
    for length in (1024, 4096):
        with LargestTensor() as watch:
            engine.score([Request(tokens(length + 1)[1:], [5])], ["h2o:ratio=4"])
        largest.append(watch.nbytes)
    assert largest[1] <= 4.2 * largest[0]


def test_blocked_column_sums_equal_naive_ones():
    q, k = torch.randn(2, 4, 300, 8), torch.randn(2, 2, 300, 8)
    logits = (q @ k.repeat_interleave(2, 1).mT * 0.3).masked_fill(torch.ones(300, 300).triu(1).bool(), -torch.inf)
    sums = named_backend("pytorch").column_sums(q, k, AttentionRule(0.3))
    close(sums, logits.softmax(-1).sum(2).view(2, 2, 2, 300).mean(2))
    close(sums.sum(-1), torch.full((2, 2), 300.0), 1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt_neox", "opt"])
@pytest.mark.parametrize(("setting", "queries"), [("h2o:ratio=2", 150), ("snapkv:ratio=2", 32)])
def test_scores_come_from_the_real_queries_and_never_see_the_future(statistics, name, setting, queries):
    model = tiny_model(name)
    Engine(model).score([Request([*tokens(150), 5], [6])], [setting])
    for received, attention in zip(statistics, eager_attention(model, tokens(150)), strict=True):
        close(received[0], attention[:, -queries:].sum(1))


def test_sinks_window_and_new_tokens_survive_decoding(engine):
    request, settings = Request(tokens(201)), ["h2o:budget=32:num_sink=4:num_recent=8"]
    [[kept]] = engine.kept_positions([request], settings)
    assert all(len(run) == 32 and {0, 1, 2, 3, *range(192, 200)} <= set(run) for layer in kept for run in layer)
    [[answer]] = engine.generate([request], settings, max_new_tokens=100, eos_token_id=[])
    assert answer.tokens == masked_generation(engine.model, kept, request.context, [], 100)


def test_no_state_outlives_a_request_or_an_error(llama):
    class Failing(H2O):
        def score(self, layer, recent):
            raise RuntimeError("half-way")

    short, settings, used = [Request(tokens(20), tokens(3))], ["h2o:ratio=2"], Engine(llama)
    used.generate([Request(tokens(300))], settings, max_new_tokens=5)
    with pytest.raises(RuntimeError, match="half-way"):
        used.score([Request(tokens(200), [5], scored_context=9)], [Setting(Failing(), ratio=2)])
    assert llama.config._attn_implementation == "eager"
    assert not llama.lm_head._forward_pre_hooks
    assert used.score(short, settings) == Engine(llama).score(short, settings)


@pytest.mark.parametrize("stock_attention", ["eager", "sdpa"])
def test_layers_of_different_lengths_take_several_tokens_at_once(stock_attention):
    model = tiny_model("llama", num_hidden_layers=2)
    model.set_attn_implementation(stock_attention)
    engine, settings = Engine(model), ["pyramidkv:budget=25:num_recent=0:beta=2.5"]
    [[kept]] = engine.kept_positions([Request(tokens(80))], settings)
    assert [len(layer[0]) for layer in kept] == [40, 10]
    [[one_by_one]] = engine.generate([Request(tokens(80))], settings, max_new_tokens=5)
    [[together]] = engine.score([Request(tokens(80), one_by_one.tokens)], settings)
    assert together.is_greedy
    close(together.token_logprobs, masked_logprobs(model, kept, tokens(80), one_by_one.tokens))


def test_sliding_layers_are_exact_and_their_bytes_are_real(caches):
    model = tiny_model("gemma3")
    [[score]] = Engine(model).score([Request(tokens(40), tokens(12))], ["snapkv:ratio=1"])
    close(score.token_logprobs, stock_logprobs(model, tokens(40), tokens(12)))
    assert allocated(caches[-1]) == score.cache.bytes + score.cache.position_bytes


def test_a_prompt_shorter_than_the_window_reports_what_it_kept(engine):
    request, settings = Request(tokens(13), tokens(2)), ["snapkv:ratio=2"]
    [[score]], [[kept]] = engine.score([request], settings), engine.kept_positions([request], settings)
    assert (score.cache.kept, score.cache.shrunk) == (6, True)
    assert all(len(run) == 6 and run[3:] == [9, 10, 11] for layer in kept for run in layer)
    close(score.token_logprobs, masked_logprobs(engine.model, kept, request.context, request.tail))


def test_the_head_sees_one_position_per_row_in_generation(engine):
    seen, requests = [], [Request(tokens(100), tokens(7)), Request(tokens(50))]
    with engine.model.lm_head.register_forward_hook(lambda _, hidden, __: seen.append(hidden[0].shape[:-1].numel())):
        engine.generate(requests, ["dense", "tova:ratio=2"], max_new_tokens=3, eos_token_id=[])
    assert seen == [4, 4, 4]


def test_the_cache_shrinks_and_the_model_is_dense_again_afterwards():
    model = tiny_model("llama")
    before = stock_logprobs(model, tokens(41), tokens(4))
    [[score]] = Engine(model).score([Request(tokens(41), tokens(4))], ["snapkv:ratio=4"])
    assert score.cache.kept == 10
    assert score.token_logprobs != pytest.approx(before, abs=1e-2)
    assert stock_logprobs(model, tokens(41), tokens(4)) == before


def test_a_model_whose_attention_is_never_reached_is_refused():
    with pytest.raises(UnsupportedModelError, match="BloomForCausalLM"):
        Engine(tiny_model("bloom"))


def test_a_models_config_cannot_turn_sampling_on():
    model = tiny_model("llama")
    model.generation_config.update(do_sample=True, temperature=5.0)
    first, second = (Engine(model).generate([Request(tokens(9))], ["dense"], max_new_tokens=9, seed=s) for s in (1, 2))
    assert first == second
