"""Prompt compressors, against eager attention and the stock model's losses."""

import re
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import PROSE, read_rows
from tiny import tiny_model, trained_tokenizer
from transformers import AutoModelForTokenClassification, AutoTokenizer

from kv_lm_eval import Engine
from kv_lm_eval.engine.relevance import backward_rules
from kv_lm_eval.errors import UnsupportedModelError, UsageError
from kv_lm_eval.passages import Reading
from kv_lm_eval.prompt import CompressorFactory, CompressorModel, Scorer, contrast, ehpc, kvzip, llmlingua, lrp
from kv_lm_eval.prompt.budget import quotas
from kv_lm_eval.prompt.context import Context

TEXT = PROSE.read_text(encoding="utf-8")
SHORT, QUESTION = TEXT[:150], "Who came first?"
MIXED = "港口的灯亮了。The tide 🌊 came in at 5 o'clock.\n渔船回来了，码头上很热闹。" * 3  # noqa: RUF001
CAUSAL = [name for name in CompressorFactory.methods() if name not in ("original", "zero-shot", "llmlingua-2")]
PRUNERS = ["llmlingua", "longllmlingua", "dac-dynamic"]


def model_of(name="llama", kind="bpe", **sizes):
    return CompressorModel(Engine(tiny_model(name, vocab_size=900, **sizes), trained_tokenizer(kind, TEXT)))


@pytest.fixture(scope="module")
def model():
    return model_of()


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt2"])
def each(request):
    return model_of(request.param)


def scores(model, name, text=SHORT, question=QUESTION, **parameters):
    compressor = CompressorFactory.create(name, model, **parameters)
    return compressor.score([compressor.split(text, question)])[0]


@torch.no_grad()
def attention(model, *texts):
    """(layers, heads, queries, keys), without BOS's row and column."""
    ids = torch.tensor([[1, *chain.from_iterable(map(model.encode, texts))]])
    return torch.cat(model.engine.model(ids, output_attentions=True).attentions)[..., 1:, 1:].numpy()


@torch.no_grad()
def losses(model, ids):
    logits = model.engine.model(torch.tensor([[1, *ids]])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids), reduction="none").numpy()


def unit(values):
    return (values - values.min()) / (values.max() - values.min())


def close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=2e-5, rtol=2e-4)


def is_subsequence(part, whole):
    rest = iter(whole)
    return all(item in rest for item in part)


def test_lrp_refuses_offloaded_layer_norms(tmp_path):
    (whole := tiny_model("gpt2", vocab_size=900)).save_pretrained(tmp_path)
    offloaded = type(whole).from_pretrained(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path / "offload")
    with pytest.raises(UnsupportedModelError, match="offloaded"):
        scores(CompressorModel(Engine(offloaded, trained_tokenizer("bpe", TEXT))), "lrp-qa")


@pytest.mark.parametrize("name", CAUSAL)
def test_every_method_keeps_the_budget_in_order(model, name):
    compressor = CompressorFactory.create(name, model, chunk_size=90)
    context = compressor.split(TEXT[:1500])
    assert [at for chunk in context.chunks for at in chunk] == list(range(len(context)))
    result = compressor.compress(TEXT[:1500], QUESTION, target_token=131)
    assert len(set(result.kept)) == len(result.kept) == 131
    assert result.kept == sorted(result.kept)
    spans = [range(len(context))] if name in ("llmlingua", "longllmlingua") else context.chunks
    pieces = ([context.ids[at] for at in result.kept if at in span] for span in spans)
    assert result.text == "\n\n".join(filter(None, map(model.tokenizer.decode, pieces)))
    other = compressor.compress(TEXT[:1500], "What did the harbour master lose in the winter?", target_token=131)
    assert other == result or compressor.method.query_aware
    assert compressor.compress(SHORT, QUESTION, target_token=999).text == SHORT
    assert compressor.compress("", QUESTION, compress_rate=0.5).text == ""
    assert compressor.compress(SHORT, QUESTION, compress_rate=0.001).text == ""


@pytest.mark.parametrize("name", [name for name in CAUSAL if name not in PRUNERS])
def test_global_budgets_nest_and_batches_change_no_score(model, name):
    compressor = CompressorFactory.create(name, model, chunk_size=60)
    small, large = (compressor.compress(TEXT[:600], QUESTION, target_token=k, budget_policy="global") for k in (20, 70))
    assert set(small.kept) < set(large.kept)
    contexts = [compressor.split(text, QUESTION) for text in (TEXT[:600], "a", "", MIXED)]
    for context, together in zip(contexts, compressor.score(contexts), strict=True):
        assert together.shape == (len(context),)
        close(together, compressor.score([context])[0])


def test_ppl_attn_and_dac_follow_their_formulas(each):
    nll, last = losses(each, each.encode(SHORT))[1:], attention(each, SHORT).mean((0, 1))[-1, 1:]
    for name, expected in {"ppl": nll, "attn": unit(last), "dac": 0.8 * unit(last) + 0.2 * unit(nll)}.items():
        close(scores(each, name), [expected.max() + 1, *expected])
    for weight, twin in ((0, "ppl"), (1, "attn")):
        assert list(scores(each, "dac", attention_weight=weight).argsort()) == list(scores(each, twin).argsort())


def test_dac_dynamic_rescores_the_survivors(model):
    ids = model.encode(text := TEXT[:1100])
    assert 200 <= len(ids) < 300
    places = np.arange(len(ids))
    for count in (int(len(ids) * (50 / len(ids)) ** 0.5), 50):
        own = [ids[at] for at in places]
        with torch.no_grad():
            layers = model.engine.model(torch.tensor([[1, *own]]), output_attentions=True).attentions
        blend = 0.8 * unit(torch.cat(layers).mean((0, 1)).sum(0)[2:].numpy()) + 0.2 * unit(losses(model, own)[1:])
        places = places[np.sort(np.argsort(-np.r_[9, blend])[:count])]
    assert CompressorFactory.create("dac-dynamic", model).compress(text, target_token=50).kept == list(places)
    guarded = CompressorFactory.create("dac-dynamic", model, guard=True).compress(SHORT, target_token=9).kept
    assert len(guarded) > 9 and max(np.diff(guarded)) == 2


def test_kvzip_takes_the_maximums_value(each):
    n = len(each.encode(SHORT))
    close(scores(each, "kvzip"), attention(each, SHORT, kvzip.REPEAT, SHORT)[:, :, -n:, :n].max(2).mean((0, 1)))


def test_contrast_and_rollout_follow_their_formulas(each):
    n, positive = len(each.encode(SHORT)), contrast.POSITIVE.format(QUESTION)
    plus, minus = (
        attention(each, SHORT, suffix).mean(1)[:, n:, :n].mean(1) for suffix in (positive, contrast.NEGATIVE)
    )
    first, second = attention(each, SHORT).mean(1)[:2]
    close(scores(each, "attn-qa"), plus.mean(0))
    close(scores(each, "p-contrast-qa", contrast_alpha=0), plus.mean(0))
    close(scores(each, "p-contrast-qa", contrast_alpha=0.5), plus.mean(0) - 0.5 * minus.mean(0))
    close(scores(each, "rollout-qa"), plus[2] @ second @ first)
    close(scores(each, "contrast-rollout-qa"), plus[2] @ second @ first - minus[2] @ second @ first)
    eye = np.eye(n)
    close(scores(each, "rollout-qa", rollout_residual=True), plus[2] @ (second + eye) @ (first + eye) / 4)
    joint = attention(each, SHORT, contrast.NEGATIVE, "\n", positive).mean(1)[:, n:, :n]
    gap = joint[:, -len(each.encode(positive)) :].mean(1) - joint[:, : len(each.encode(contrast.NEGATIVE))].mean(1)
    close(scores(each, "dapc"), unit(gap[1:].mean(0)) @ first)
    close(scores(each, "rollout-contrast-qa", rollout_m=0), unit(gap.mean(0)))


def test_rolling_keeps_the_sum_without_a_bos():
    model = model_of()
    model.bos = []
    ids, suffix = model.encode(SHORT), model.encode(contrast.POSITIVE.format(QUESTION))
    with torch.no_grad():
        last = model.engine.model(torch.tensor([ids + suffix]), output_attentions=True).attentions[-1]
    close(scores(model, "rollout-qa").sum(), last[0, :, len(ids) :, : len(ids)].mean((0, 1)).sum())


def test_ehpc_pools_its_heads_attention(each):
    n = len(each.encode(SHORT))
    raw = torch.tensor(attention(each, SHORT, QUESTION)[1, [5, 2], -16:, :n].mean(1).sum(0))
    close(scores(each, "ehpc:layer=1:heads=5+2"), torch.nn.functional.avg_pool1d(raw[None], 32, 1, 16)[0, :n])
    plain = scores(each, "ehpc:layer=0:heads=3:window=1:kernel=1:question=false")
    close(plain, attention(each, SHORT)[0, 3, -1])


def test_the_head_search_finds_a_planted_head(model, monkeypatch):
    needle = model.encode(ehpc._NEEDLE)

    def planted(passages, _):
        for passage in passages:
            start = next(at for at in range(len(passage)) if passage.tokens[at : at + len(needle)] == needle)
            layers = torch.full((3, 12, len(passage)), 1 / len(passage))
            layers[1, 7, start : start + len(needle)] = 0.02
            layers[2, 3, start - 1] = layers[2, 4, start + len(needle)] = 0.9
            yield Reading(None, list(layers))

    monkeypatch.setattr(model, "read", planted)
    assert ehpc.find_heads(model, 16) == (1, [7, 0, 1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3"])
def test_lrp_rules_keep_the_output_and_conserve_relevance(name):
    layer = tiny_model(name).model.layers[0]
    block = torch.nn.Sequential(layer.post_attention_layernorm, layer.mlp)
    torch.nn.init.normal_(block[0].weight)
    x = torch.randn(64, requires_grad=True)
    with backward_rules(block):
        output = block(x)
    assert torch.equal(output, block(x))
    close(float(x.detach() @ torch.autograd.grad(output[3], x)[0]), float(output[3].detach()))


def test_lrp_equals_the_rules_applied_by_gradient_hooks(model):
    stock, ids = model.engine.model, [1, *model.encode(SHORT), *model.encode(lrp.ASK.format(QUESTION))]
    embedded = stock.get_input_embeddings()(torch.tensor([ids])).detach().requires_grad_()

    def dividing(divisor):
        return lambda _, __, output: output.register_hook(lambda slope: slope / divisor) and None

    hooks = [
        getattr(layer.self_attn, name).register_forward_hook(dividing(divisor))
        for layer in stock.model.layers
        for name, divisor in {"q_proj": 4, "k_proj": 4, "v_proj": 2}.items()
    ]
    with backward_rules(stock):
        [slope] = torch.autograd.grad(stock(inputs_embeds=embedded).logits[0, -1, model.encode("True")[0]], embedded)
    for hook in hooks:
        hook.remove()
    shares = (embedded * slope).sum(-1)[0, 1 : 1 + len(model.encode(SHORT))].detach().numpy()
    close(scores(model, "lrp-qa"), shares / (abs(shares).max() + 1e-6))
    assert all(weight.requires_grad and weight.grad is None for weight in stock.parameters())
    assert not any(
        module._forward_hooks or module._forward_pre_hooks for module in stock.model.layers[0].mlp.children()
    )


def test_lrp_refuses_a_model_without_rules():
    with pytest.raises(UnsupportedModelError, match="lrp-qa"):
        CompressorFactory.create("lrp-qa", model_of("mixtral")).compress(SHORT, QUESTION, target_token=5)


def test_one_llmlingua_segment_ranks_like_ppl(each):
    ours, ppl = (CompressorFactory.create(name, each).compress(SHORT, target_token=20) for name in ("llmlingua", "ppl"))
    assert ours == ppl


@pytest.mark.parametrize("name", ["llmlingua", "longllmlingua"])
def test_segments_are_scored_after_what_was_kept(each, name):
    ids, kept = each.encode(text := TEXT[:400]), []
    for start in range(0, len(ids), 25):
        segment, before = ids[start : start + 25], [ids[at] for at in kept]
        merit = losses(each, before + segment)[-len(segment) :]
        if name == "longllmlingua":
            merit -= losses(each, each.encode(QUESTION) + before + segment)[-len(segment) :]
        merit[0] += 0 if start else 99
        kept += sorted(start + np.argsort(-merit)[: (start + len(segment)) * 60 // len(ids) - len(kept)])
    assert CompressorFactory.create(name, each, segment=25).compress(text, QUESTION, target_token=60).kept == kept


@pytest.mark.parametrize("name", ["llmlingua", "longllmlingua"])
def test_one_string_is_thinned_throughout_unless_its_chunks_are_ranked(model, name):
    compressor = CompressorFactory.create(name, model, chunk_size=90, segment=20)
    context = compressor.split(TEXT)
    kept = compressor.compress(TEXT, QUESTION, target_token=150).kept
    fifths, _ = np.histogram(kept, 5, (0, len(context)))
    assert all(25 <= count <= 35 for count in fifths)
    assert compressor.method.version > 1

    chunks = [context.token_text(chunk[0], chunk[-1]) for chunk in context.chunks]
    ranking = CompressorFactory.create(name, model, chunk_size=90, segment=20, rank_chunks=True)
    ranked = ranking.compress(TEXT, QUESTION, target_token=150).kept
    assert ranked == compressor.compress(chunks, QUESTION, target_token=150).kept
    assert any(set(chunk).isdisjoint(ranked) for chunk in context.chunks)


def test_documents_are_ranked_by_their_losses(model):
    documents = [TEXT[at : at + 330] for at in range(0, 1650, 330)]
    asked = model.encode(QUESTION + llmlingua.CLAIM)
    for name, merit in {
        "llmlingua": lambda ids: losses(model, ids).mean(),
        "longllmlingua": lambda ids: -losses(model, ids + asked)[-len(asked) :].mean(),
    }.items():
        compressor = CompressorFactory.create(name, model)
        spans = compressor.split(documents).documents
        order = sorted(range(5), key=lambda at: -merit(model.encode(documents[at])))
        count = 1 + int(np.argmax(np.cumsum([len(spans[at]) for at in order]) > 220))
        kept = compressor.compress(documents, QUESTION, target_token=120).kept
        found = list(dict.fromkeys(next(at for at in range(5) if place in spans[at]) for place in kept))
        assert 1 < count < 5 and found == (sorted(order[:count]) if name == "llmlingua" else order[:count])


def test_llmlingua_outgrows_the_models_positions():
    compressor = CompressorFactory.create("longllmlingua", model_of("gpt2", max_position_embeddings=128))
    with pytest.raises(UsageError, match="Lower segment"):
        compressor.compress(TEXT, QUESTION, target_token=500)
    compressor = CompressorFactory.create("longllmlingua:segment=30", compressor.model)
    assert len(compressor.compress(TEXT, QUESTION, target_token=500).kept) == 500
    with pytest.raises(UsageError, match="needs a question"):
        compressor.compress(TEXT, " ")


@given(st.lists(st.tuples(st.integers(0, 300), st.floats(0, 1)), min_size=1, max_size=12), st.floats(0, 1))
def test_quotas_total_the_budget(documents, share):
    lengths, rates = zip(*documents, strict=True)
    total = int(share * sum(lengths))
    for shares in (quotas(total, lengths), quotas(total, lengths, rates)):
        assert sum(shares) == total and all(0 <= own <= length for own, length in zip(shares, lengths, strict=True))
    assert all(abs(own * sum(lengths) - n * total) <= sum(lengths) for own, n in zip(quotas(total, lengths), lengths))  # noqa: B905


@given(st.data())
def test_no_choice_of_tokens_breaks_or_invents_a_character(model, data):
    context = Context.of(model.tokenizer, MIXED, "").in_chunks(data.draw(st.integers(1, 80)))
    kept = data.draw(st.lists(st.booleans(), min_size=len(context), max_size=len(context)))
    pieces = [np.array([at for at in chunk if kept[at]], int) for chunk in context.chunks]
    assert is_subsequence(context.keeping(pieces).replace("\n", ""), MIXED)
    assert context.keeping([np.array(chunk) for chunk in context.chunks]).replace("\n", "") == MIXED.replace("\n", "")


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_chunks_end_at_their_last_stop(kind):
    context = Context.of(trained_tokenizer(kind, TEXT), TEXT, "").in_chunks(150)
    texts = [context.token_text(chunk[0], chunk[-1]) for chunk in context.chunks]
    assert "".join(texts) == TEXT and len(texts) > 3 and max(map(len, context.chunks)) <= 150
    assert all(text.endswith((".", "\n")) for text in texts)


def test_a_users_scorer_runs_and_is_checked(model, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class HighestId(Scorer):
        extra: int = 0
        poisoned: bool = False

        def score(self, model, chunks):
            if self.poisoned:
                return [np.full(len(chunk.ids), np.nan) for chunk in chunks]
            return [chunk.ids + [0] * self.extra for chunk in chunks]

    monkeypatch.setattr(CompressorFactory, "_registered", {})
    CompressorFactory.register("highest", HighestId)
    kept = CompressorFactory.create("highest", model).compress(SHORT, target_token=1).kept
    assert kept == [np.argmax(model.encode(SHORT))]
    with pytest.raises(UsageError, match="one score per token"):
        CompressorFactory.create("highest:extra=1", model).compress(SHORT, target_token=1)
    with pytest.raises(UsageError, match="score gave NaN"):
        CompressorFactory.create("highest:poisoned=true", model).compress(SHORT, target_token=1)


@pytest.mark.parametrize(
    ("name", "budget", "message"),
    [
        ("ppl", {"target_token": 5, "compress_rate": 0.5}, "not both"),
        ("ppl", {"compress_rate": 4}, "at most 1"),
        ("ppl", {"compress_rate": 0}, "above 0"),
        ("llmlingua", {"budget_policy": "global"}, "no global"),
        ("llmlingua-2", {}, "needs a token classifier"),
        ("dapc:rollout_m=3", {}, "below the model's 3"),
        ("ehpc:layer=1:heads=8", {}, "no head 8"),
        ("ppl:kernel=3", {}, "Unknown ppl parameter"),
    ],
)
def test_bad_input_is_named(model, name, budget, message):
    with pytest.raises(UsageError, match=message):
        CompressorFactory.create(name, model).compress(SHORT, QUESTION, **budget)


@pytest.mark.real_model
def test_llmlingua2_keeps_whole_words_by_the_stock_classifier():
    compressor = CompressorFactory.create("llmlingua-2", device="cpu")
    name, text = compressor.model.name, f"{TEXT[:500]} Zyxwvutsky paid 1234567 (really). {MIXED}"
    encoded = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    with torch.no_grad():
        stock = AutoModelForTokenClassification.from_pretrained(name)(**encoded).logits[0, 1:-1].softmax(-1)[:, 1]
    words = np.array(encoded.word_ids()[1:-1])
    close(compressor.score([compressor.split(text)])[0], [stock[words == word].mean() for word in words])
    small = CompressorFactory.create("llmlingua-2:chunk_size=23:force_reserve_digit=true", compressor.model)
    for policy in ("chunk", "global"):
        result = small.compress(text, target_token=90, budget_policy=policy)
        assert 70 < len(result.kept) <= 90 and "1234567" in result.text
        assert result.kept == np.flatnonzero(np.isin(words, words[result.kept])).tolist()
        assert compressor.model.encode(result.text) == encoded["input_ids"][0, 1:-1][result.kept].tolist()
    assert re.fullmatch("[0-9a-f]{40}", compressor.model.checkpoint)
    with pytest.raises(UnsupportedModelError, match="only llmlingua-2"):
        CompressorFactory.create("ppl", compressor.model).compress(text)


@pytest.mark.real_model
@pytest.mark.parametrize("task", ["qasper", "multifieldqa_zh"])
def test_every_method_compresses_real_rows(data, smol, task):
    row, model = read_rows(data / "longbench" / f"{task}.jsonl")[0], CompressorModel(smol)
    text = row["context"][: 300 if task == "qasper" else 50]
    for name in CAUSAL:
        heads = ":layer=3:heads=1" * (name == "ehpc")
        result = CompressorFactory.create(name + heads, model).compress(text, row["input"][:20], compress_rate=0.7)
        assert result.text and is_subsequence(result.text, text) and result.actual_ratio < 0.8
