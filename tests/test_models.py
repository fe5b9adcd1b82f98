"""Each architecture is exact, or refused by name."""

from dataclasses import replace

import pytest
import torch
from tiny import ARCHITECTURES, HYBRIDS, eager_attention, masked_generation, stock_generation, tiny_model
from transformers import AutoModelForCausalLM, Gemma3Config

from kv_lm_eval import Engine, Request
from kv_lm_eval.engine.observing import observe
from kv_lm_eval.errors import UnsupportedModelError, UsageError
from kv_lm_eval.suites.contract import byte_tokenizer, close, masked_logprobs, stock_logprobs, tokens

pytestmark = pytest.mark.any_transformers


@pytest.fixture(scope="module", params=ARCHITECTURES)
def each(request):
    return Engine(tiny_model(request.param))


def test_ratio_one_equals_the_stock_model(each):
    requests = [Request(tokens(n), tokens(m, 1)) for n, m in [(41, 12), (20, 1), (1, 30), (2, 3)]]
    scores = each.score(requests, ["snapkv:ratio=1"])
    answers = each.generate(requests, ["h2o:ratio=1"], max_new_tokens=12)
    for request, (score,), (answer,) in zip(requests, scores, answers, strict=True):
        close(score.token_logprobs, stock_logprobs(each.model, request.context, request.tail))
        assert answer.tokens == stock_generation(each.model, request.context + request.tail, max_new_tokens=12)


@pytest.mark.parametrize("setting", ["h2o:ratio=4", "pyramidkv:ratio=2:num_recent=2"])
def test_eviction_equals_a_masked_dense_run(each, setting):
    request = Request(tokens(50), tokens(14))
    [[kept]] = each.kept_positions([request], [setting])
    [[score]] = each.score([request], [setting])
    [[answer]] = each.generate([request], [setting], max_new_tokens=14, eos_token_id=[])
    assert score.cache.kept < score.cache.seen
    close(score.token_logprobs, masked_logprobs(each.model, kept, request.context, request.tail))
    assert answer.tokens == masked_generation(each.model, kept, request.context, request.tail, 14)


@pytest.mark.parametrize("name", [*HYBRIDS, "gpt_oss"])
def test_recurrent_states_and_sinks_follow_every_path(name):
    model = tiny_model(name)
    engine, tails = Engine(model, max_rows=3), [tokens(6), [*tokens(6)[:3], 9, 9], tokens(6)[:2], tokens(3, 1)]
    requests = [Request(context, tail) for context in (tokens(40), tokens(40, 1), tokens(2)) for tail in tails]
    for request, (dense, _) in zip(requests, engine.score(requests, ["dense", "tova:ratio=4"]), strict=True):
        close(dense.token_logprobs, stock_logprobs(model, request.context, request.tail))
    options = {"max_new_tokens": 9, "eos_token_id": list(range(40))}
    for request, answers in zip(
        requests, engine.generate(requests, ["dense", "h2o:budget=99:online=true"], **options), strict=True
    ):
        expected = stock_generation(model, request.context + request.tail, **options)
        assert [answer.tokens for answer in answers] == [expected] * 2
    # Fed a chunk at a time, the second chunk reads a cut cache, just as a tail does.
    [[chunked]] = engine.score([Request(tokens(41), [7], scored_context=20)], ["h2o:budget=10:prefill_chunk=20"])
    [[once]] = engine.score([Request(tokens(41)[:21], tokens(41)[21:])], ["h2o:budget=10"])
    close(chunked.token_logprobs[:20], once.token_logprobs)


def test_a_mixer_that_takes_its_state_one_token_at_a_time_gives_the_same():
    engine, request = Engine(tiny_model("falcon_h1")), Request(tokens(30), tokens(9))
    [[whole]] = engine.score([request], ["snapkv:ratio=2"])
    engine.anatomy = replace(engine.anatomy, recurrence=replace(engine.anatomy.recurrence, continues=False))
    close(engine.score([request], ["snapkv:ratio=2"])[0][0].token_logprobs, whole.token_logprobs)


def test_a_hybrids_bytes_hold_its_state_and_what_cannot_fork_it_is_refused():
    engine = Engine(tiny_model("lfm2"))
    size = engine.score([Request(tokens(41), [5])], ["streaming:ratio=4"])[0][0].cache
    entry, state = 2 * 2 * 8 * 4, 2 * 64 * 3 * 4
    assert (size.kept, size.bytes, size.dense_bytes) == (10, 10 * entry + state, 40 * entry + state)
    with pytest.raises(UnsupportedModelError, match="recurrent layers"):
        engine.score([Request(tokens(41), [5])], ["kvzip:ratio=4"])


def test_attention_statistics_leave_the_sinks_their_share():
    model, seen = tiny_model("gpt_oss"), []
    observe(Engine(model), tokens(30), lambda layer: seen.append(layer.attention()[0]))
    close(seen[0], eager_attention(model, tokens(30))[1].sum(1))


@pytest.mark.parametrize(("name", "dora"), [("llama", True), ("lfm2", False)])
def test_a_lora_adapter_runs_loaded_or_from_its_folder(name, dora, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model(name).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, use_dora=dora)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    model, request = peft.get_peft_model(base, config).eval(), Request(tokens(40), tokens(5))
    model.save_pretrained(tmp_path / "adapter")
    assert stock_logprobs(model, tokens(40), tokens(5)) != stock_logprobs(tiny_model(name), tokens(40), tokens(5))
    for engine in (Engine(model), Engine(tmp_path / "adapter", device="cpu")):
        [[kept]] = engine.kept_positions([request], ["snapkv:ratio=4"])
        [[score]] = engine.score([request], ["snapkv:ratio=4"])
        close(score.token_logprobs, masked_logprobs(model, kept, tokens(40), tokens(5)))


def test_with_mixed_layers_only_full_ones_are_cut_and_counted():
    engine = Engine(tiny_model("gemma3"))
    [[kept]] = engine.kept_positions([Request(tokens(41))], ["streaming:ratio=4"])
    assert [layer[0] for layer in kept] == [[*range(33, 40)], [0, 1, 2, 3, *range(34, 40)], [*range(33, 40)]]
    size = engine.score([Request(tokens(41), [5])], ["streaming:ratio=4"])[0][0].cache
    entry = 2 * 2 * 16 * 4
    assert (size.seen, size.kept, size.bytes, size.dense_bytes) == (40, 10, 24 * entry, 54 * entry)


def test_when_every_layer_slides_the_ratio_counts_visible_entries():
    size = Engine(tiny_model("mistral-sliding")).score([Request(tokens(90), [5])], ["tova:ratio=2"])[0][0].cache
    assert (size.seen, size.kept) == (23, 11)


def test_long_texts_are_exact_across_query_blocks():
    for name in ["llama", "gemma2", "mistral-sliding"]:
        model = tiny_model(name)
        [[score]] = Engine(model).score([Request(tokens(600), tokens(550), scored_context=599)], ["dense"])
        close(score.token_logprobs, stock_logprobs(model, tokens(600)[:1], tokens(600)[1:] + tokens(550)))


def test_the_text_model_of_multimodal_gemma3_runs():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=tiny_model("gemma3").config.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config).eval()
    [[dense, cut]] = Engine(model).score([Request(tokens(40), tokens(5))], ["dense", "tova:ratio=4"])
    close(dense.token_logprobs, stock_logprobs(model, tokens(40), tokens(5)))
    assert cut.cache.kept == 9


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bloom", {}),
        ("mpt", {}),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size": 32, "intermediate_size_mlp": 32}),
        ("deepseek_v3", {"intermediate_size": 32, "num_key_value_heads": 8, "q_lora_rank": 8, "kv_lora_rank": 8}),
        ("mamba", {}),
        ("falcon", {"alibi": True}),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(name, sizes):
    model = tiny_model(name, **sizes)
    with pytest.raises(UnsupportedModelError, match=f"{type(model).__name__}.*{name}"):
        Engine(model)
    assert model.config._attn_implementation == "eager"


def test_an_unlisted_model_runs_when_it_passes_the_check():
    model = tiny_model("cohere", intermediate_size=96, num_key_value_heads=2)
    close(
        Engine(model).score([Request(tokens(30), tokens(5))], ["dense"])[0][0].token_logprobs,
        stock_logprobs(model, tokens(30), tokens(5)),
    )


def test_a_model_that_mixes_tokens_outside_attention_is_refused():
    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, 1))
    with pytest.raises(UnsupportedModelError, match="differ from the stock model's"):
        Engine(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_ignores_its_positions_is_refused(dtype):
    model = tiny_model("llama").to(dtype)
    model.model.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(UnsupportedModelError, match="differ from the stock model's"):
        Engine(model)


def test_adapters_that_depend_on_the_prompts_layout_are_refused():
    peft = pytest.importorskip("peft")
    for config in (
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ):
        with pytest.raises(UnsupportedModelError, match="its adapter"):
            Engine(peft.get_peft_model(tiny_model("llama"), config))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_passes_the_check_and_stays_close(dtype):
    request = Request(tokens(60), tokens(8))
    [[half]] = Engine(tiny_model("llama").to(dtype)).score([request], ["mean:ratio=2"])
    [[full]] = Engine(tiny_model("llama")).score([request], ["mean:ratio=2"])
    close(half.token_logprobs, full.token_logprobs, 0.15)
    assert half.cache.bytes * 2 == full.cache.bytes


@pytest.fixture(scope="module")
def longrope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    return Engine(tiny_model("phi3", original_max_position_embeddings=32, rope_parameters=rope))


def test_longrope_rows_match_the_stock_model_whatever_their_batch_mates(longrope):
    shapes = [(10, 4), (50, 4), (30, 3), (30, 4), (30, 20), (1, 40)]
    requests = [Request(tokens(n), tokens(m, 1)) for n, m in shapes]
    for request, (score,) in zip(requests, longrope.score(requests, ["dense"]), strict=True):
        close(score.token_logprobs, stock_logprobs(longrope.model, request.context, request.tail))
    prompts = [Request(tokens(10)), Request(tokens(50)), Request(tokens(20), tokens(20))]
    for prompt, (answer,) in zip(prompts, longrope.generate(prompts, ["dense"], max_new_tokens=6), strict=True):
        assert answer.tokens == stock_generation(longrope.model, [*prompt.context, *prompt.tail], max_new_tokens=6)


def test_dynamic_rope_is_refused_where_its_frequencies_would_change():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    engine = Engine(tiny_model("llama", max_position_embeddings=32, rope_parameters=rope), max_length=64)
    with pytest.raises(UsageError, match="needs 40 positions, and the model has 32"):
        engine.score([Request(tokens(40), [5])], ["dense"])
