"""Batching, sharing and the public API."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import masked_generation, tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.engine import limits
from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.overrides import cpu_linears, overriding
from kv_lm_eval.errors import NonFiniteLogitsError, UsageError
from kv_lm_eval.methods import Compressor, Entries
from kv_lm_eval.suites.contract import byte_tokenizer, close, masked_logprobs, stock_logprobs, tokens

SWEEP = ["dense", "snapkv:ratio=2", "h2o:ratio=2", "pyramidkv:ratio=4", "tova:budget=12", "mean:budget=500"]


def fed_tokens(model, run):
    passes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel())):
        run()
    return passes


def test_a_context_is_prefilled_once_and_common_starts_of_tails_run_once(engine):
    requests = [Request(tokens(101), tail) for tail in ([5, 6, 7], [5, 6, 8, 9], [10], [11])]
    # Five forks, since a budget of 500 is dense. Each runs the context's last token, 5, 6 and 8.
    assert fed_tokens(engine.model, lambda: engine.score(requests, SWEEP)) == [100, 5 * 4]


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 9, 30]), st.lists(st.integers(4, 6), min_size=1, max_size=5)), max_size=8)
)
def test_tails_never_affect_each_other(engine, shapes):
    requests = [Request(tokens(length), tail) for length, tail in shapes]
    for request, scores in zip(requests, engine.score(requests, ["dense", "h2o:ratio=2"]), strict=True):
        close(scores[0].token_logprobs, stock_logprobs(engine.model, request.context, request.tail))
        close(scores[1].token_logprobs, engine.score([request], ["h2o:ratio=2"])[0][0].token_logprobs)


def test_very_many_tails_of_one_context(engine):
    requests = [Request(tokens(9), tokens(6, seed)) for seed in range(400)]
    scores = engine.score(requests, ["dense"])
    for index in range(0, 400, 37):
        close(scores[index][0].token_logprobs, stock_logprobs(engine.model, tokens(9), tokens(6, index)))


@pytest.mark.parametrize(
    "caps", [{"max_rows": 1}, {"max_rows": 4}, {"max_cache_bytes": 1}, {"max_cache_bytes": 60_000}]
)
def test_limits_change_no_result(engine, caps, monkeypatch):
    requests = [Request(tokens(n), tokens(m), scored_context=n // 2) for n in (70, 33, 1) for m in (1, 9)]
    prompts = [replace(request, scored_context=0) for request in requests]
    scores, answers = engine.score(requests, SWEEP), engine.generate(prompts, SWEEP, max_new_tokens=5)
    monkeypatch.setattr(limits, "_CPU", replace(limits._CPU, pass_tokens=16, logit_elements=1000))
    capped = Engine(engine.model, **caps)
    assert capped.generate(prompts, SWEEP, max_new_tokens=5) == answers
    for row, capped_row in zip(scores, capped.score(requests, SWEEP), strict=True):
        close([score.token_logprobs for score in capped_row], [score.token_logprobs for score in row])


def test_max_rows_caps_a_decode_step(llama):
    capped, prompts = Engine(llama, max_rows=3), [Request([token]) for token in range(4, 12)]
    assert max(fed_tokens(llama, lambda: capped.generate(prompts, ["dense"], max_new_tokens=2))) == 3


def test_logits_in_chunks_still_get_the_models_own_softcap(monkeypatch):
    monkeypatch.setattr(limits, "_CPU", replace(limits._CPU, logit_elements=1000))
    model = tiny_model("gemma2")
    [[score]] = Engine(model).score([Request(tokens(9), tokens(20))], ["dense"])
    close(score.token_logprobs, stock_logprobs(model, tokens(9), tokens(20)))


@given(st.lists(st.integers(0, 12)), st.integers(1, 10))
def test_chunks_keep_order_and_respect_their_limit(costs, limit):
    chunks = list(chunked(costs, (lambda cost: cost, limit)))
    assert [cost for chunk in chunks for cost in chunk] == costs
    assert all(len(chunk) == 1 or (len(chunk) > 0 and sum(chunk) <= limit) for chunk in chunks)


@dataclass(frozen=True, kw_only=True)
class Lopsided(Compressor):
    """Gives the first of two heads most of the layer's budget."""

    name = "lopsided"

    def compress(self, layer, budget):
        batch, length = len(layer.keys), layer.length
        counts = [2 * budget.total - 3, 3]
        heads = torch.tensor([0] * counts[0] + [1] * counts[1])
        indices = torch.cat([torch.arange(length - count, length) for count in counts]).to(layer.keys.device)
        lengths = torch.tensor([counts] * batch)
        return Entries(
            layer.keys[:, heads, indices], layer.values[:, heads, indices], indices.expand(batch, -1), lengths
        )


def test_heads_may_have_lengths_of_their_own(engine):
    settings = [Setting(Lopsided(), budget=10), "tova:budget=10", "dense"]
    requests = [Request(tokens(40, seed), tokens(4)) for seed in range(2)]
    every_kept = engine.kept_positions(requests, settings)
    scores = engine.score(requests, settings)
    answers = engine.generate(requests, settings, max_new_tokens=5, eos_token_id=[])
    assert [len(run) for run in every_kept[0][0][0]] == [17, 3]
    assert scores[0][0].cache.bytes == scores[0][1].cache.bytes
    for row, request in enumerate(requests):
        for kept, score, answer in zip(every_kept[row], scores[row], answers[row], strict=True):
            close(score.token_logprobs, masked_logprobs(engine.model, kept, request.context, request.tail))
            assert answer.tokens == masked_generation(engine.model, kept, request.context, request.tail, 5)


def test_is_greedy_says_whether_the_model_would_write_the_tail(engine):
    written = engine.generate([Request(tokens(30))], ["tova:ratio=2"], max_new_tokens=3)[0][0].tokens
    requests = [Request(tokens(30), written), Request(tokens(30), [*written[:2], written[2] ^ 1])]
    assert [score.is_greedy for (score,) in engine.score(requests, ["tova:ratio=2"])] == [True, False]


def test_results_are_announced_once_each(engine):
    heard = []
    results = engine.score(
        [Request(tokens(n), [5]) for n in (9, 40)], SWEEP, on_result=lambda *call: heard.append(call)
    )
    assert sorted(heard, key=lambda call: call[:2]) == [(i, j, results[i][j]) for i in range(2) for j in range(6)]


def test_nothing_in_gives_nothing_out(engine):
    assert engine.score([], SWEEP) == engine.generate([], SWEEP) == []
    assert engine.kept_positions([Request([5, 6])], []) == [[]]


def test_text_is_tokenized_whole_with_one_bos(llama):
    tokenizer = byte_tokenizer()
    engine, ids = Engine(llama, tokenizer), tokenizer.encode("Rome is old")
    requests = [Request("Rome is", " old"), Request("<s>Rome is", " old"), Request(ids[:8], ids[8:])]
    scores = [score.token_logprobs for (score,) in engine.score(requests, ["dense"])]
    close(scores, [stock_logprobs(llama, ids[:8], ids[8:])] * 3)


@pytest.mark.real_model
def test_a_token_that_spans_the_seam_is_scored(smol):
    spaced, plain = smol.score([Request("It is in ", "Paris"), Request("It is in", " Paris")], ["dense"])
    assert spaced == plain
    assert len(plain[0].token_logprobs) == 1


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([Request([], [5])], "empty context"),
        ([Request([5], [5]), Request([5])], "Request 1 has no tail"),
        ([Request([5], [999])], "outside the model's vocabulary"),
        ([Request([5], "a")], "mixes text and token ids"),
        ([Request("a", "b")], "needs a tokenizer"),
        ([Request([5, 6], [5], scored_context=2)], "from 0 to 1"),
        ([Request(tokens(2048), [5, 6])], "needs 2049 positions"),
        ([[5, 6]], "Request 0 is a list"),
        ("text", "a list of requests"),
    ],
)
def test_bad_requests_name_the_cause(engine, requests, message):
    with pytest.raises(UsageError, match=message):
        engine.score(requests, ["dense"])


def test_non_finite_logits_are_an_error():
    engine = Engine(tiny_model("llama"))
    engine.model.model.embed_tokens.weight.data[200] = torch.nan
    with pytest.raises(NonFiniteLogitsError):
        engine.score([Request([5, 200], [5])], ["dense"])
    with pytest.raises(NonFiniteLogitsError):
        engine.generate([Request([5, 200])], ["dense"])


def test_a_loaded_model_is_left_as_it_was_found():
    model = tiny_model("gpt2").train()
    [[score]] = Engine(model).score([Request(tokens(20), tokens(3))], ["dense"])
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert model.config._attn_implementation == "eager"
    close(score.token_logprobs, stock_logprobs(model.eval(), tokens(20), tokens(3)))


@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 7, 50]), max_size=3),
    st.sets(st.sampled_from(["bias", "transposed weight", "strided input", "repeated input", "gradients"])),
)
def test_the_cpus_faster_products_equal_the_plain_one(shape, traits):
    torch.manual_seed(0)
    linear = torch.nn.Linear(24, 17, bias="bias" in traits)
    if "transposed weight" in traits:
        linear.weight.data = linear.weight.data.T.contiguous().T
    x = torch.randn(*shape, 48)[..., ::2] if "strided input" in traits else torch.randn(*shape, 24)
    x = torch.randn(24).expand_as(x) if "repeated input" in traits else x
    with torch.set_grad_enabled("gradients" in traits):
        expected = linear(x)
        with overriding(cpu_linears(linear)):
            actual = linear(x)
    torch.testing.assert_close(actual, expected)
    if "gradients" in traits:
        slopes = (torch.autograd.grad(each.sum(), linear.weight) for each in (actual, expected))
        torch.testing.assert_close(*slopes, atol=1e-2, rtol=1e-4)


def test_a_model_with_offloaded_layers_runs(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    split = Engine(type(llama).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload"))
    prompts = [Request(tokens(40))]
    assert split.generate(prompts, SWEEP, max_new_tokens=4) == Engine(llama).generate(prompts, SWEEP, max_new_tokens=4)
    with pytest.raises(UsageError, match="offloaded"):
        split.resolve_settings(["palu:ratio=2"])
