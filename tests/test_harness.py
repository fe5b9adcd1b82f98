"""hf-kvcompressed against lm-eval's own hf model."""

from functools import wraps

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string
from tiny import tiny_model

from kv_lm_eval import Request
from kv_lm_eval.engine.fingerprint import model_identity
from kv_lm_eval.errors import UnsupportedModelError, UsageError
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.suites.contract import byte_tokenizer, close, masked_logprobs, stock_logprobs

pytestmark = pytest.mark.any_transformers

STORY = "The ferry left at dawn, and by noon the island was a smudge behind us. Nobody spoke. "
PAIRS = [(STORY, "A"), (STORY, "B"), (STORY.strip(), "Later"), ("", "Hello"), ("H", "i"), (STORY * 3, " end")]
PROMPTS = [(text, {"until": ["e", "7"], "max_gen_toks": 20}) for text in (STORY, "H", STORY * 3)]
PROMPTS += [
    ("Why?", {"until": [], "max_gen_toks": 9, "repetition_penalty": 1.5}),
    ("How?", {"until": [], "max_gen_toks": 9, "no_repeat_ngram_size": 1, "bad_words_ids": [[70]], "temperature": 0}),
    ("So", {"max_length": 12, "max_gen_toks": 30}),
]
DOCUMENTS = [(STORY * 4,), ("Hi",), (STORY,)]


def ask(model, kind, arguments):
    requests = [Instance(kind, {}, each, index, ("story", index, 1)) for index, each in enumerate(arguments)]
    return getattr(model, kind)(requests)


def wrapped(model, **arguments):
    return KVCompressedLM(model, tokenizer=byte_tokenizer(), **arguments)


def measured(model):
    return model.get_model_info()["kv_compression"]["measured"]


@pytest.mark.parametrize("options", [{}, {"max_length": 128}, {"add_bos_token": False}, {"think_end_token": 70}])
def test_ratio_one_equals_hf(folder, options):
    stock = HFLM(folder, device="cpu", **options)
    ours = KVCompressedLM(folder, method="snapkv", ratio=1, device="cpu", **options)
    expected, actual = (ask(model, "loglikelihood", PAIRS) for model in (stock, ours))
    close([logprob for logprob, _ in actual], [logprob for logprob, _ in expected])
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    close(ask(ours, "loglikelihood_rolling", DOCUMENTS), ask(stock, "loglikelihood_rolling", DOCUMENTS), 2e-3)
    # hf's stop strings end a reply before it reaches its think_end_token.
    prompts = [(text, own | {"until": []}) for text, own in PROMPTS] if "think_end_token" in options else PROMPTS
    assert ask(ours, "generate_until", prompts) == ask(stock, "generate_until", prompts)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("memory", [{}, {"max_cpu_memory": "300KB"}])
def test_parallelize_gives_the_same_answers_and_identity_with_offloaded_weights(tied, memory, tmp_path):
    tiny_model("llama", tie_word_embeddings=tied).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    setting = {"pretrained": str(tmp_path), "method": "snapkv", "ratio": 4, "dtype": "float32"}
    whole = KVCompressedLM(**setting, device="cpu")
    spread = KVCompressedLM(
        **setting, **memory, parallelize=True, max_memory_per_gpu=0, offload_folder=str(tmp_path / "offload")
    )
    assert {weight.is_meta for weight in spread.model.parameters()} == ({True, False} if memory else {True})
    close(*([logprob for logprob, _ in ask(model, "loglikelihood", PAIRS)] for model in (spread, whole)))
    assert ask(spread, "generate_until", PROMPTS) == ask(whole, "generate_until", PROMPTS)
    assert spread.engine.facts.signature == whole.engine.facts.signature
    assert spread.engine.facts.values_hash("float32") == whole.engine.facts.values_hash("float32")
    assert len({model_identity(model.model, model.tokenizer)["weights"] for model in (spread, whole)}) == 1


def test_every_request_type_feels_the_compression(llama):
    dense, cut = wrapped(llama, method="dense"), wrapped(llama, method="snapkv", ratio=8)
    one_and_five_tokens = [(STORY.strip(), "A"), (STORY.strip(), "Later")]
    for (full, _), (less, _) in zip(*(ask(m, "loglikelihood", one_and_five_tokens) for m in (dense, cut)), strict=True):
        assert abs(full - less) > 1e-2
    (full,), (less,) = (ask(model, "loglikelihood_rolling", DOCUMENTS[:1]) for model in (dense, cut))
    assert abs(full - less) > 1e-1
    assert ask(dense, "generate_until", PROMPTS[:1]) != ask(cut, "generate_until", PROMPTS[:1])


def test_a_rolling_window_is_scored_densely_up_to_its_split_and_compressed_after(llama):
    model = wrapped(llama, method="streaming", ratio=4, prefix_ratio=0.25)
    ids = [1, *model.tok_encode("x" * 20 + STORY[:59])]  # 80 inputs, so 20 are prefilled
    kept = model.engine.kept_positions([Request(ids[:21])], [model.setting])[0][0]
    expected = sum(stock_logprobs(llama, ids[:1], ids[1:21]) + masked_logprobs(llama, kept, ids[:21], ids[21:]))
    close(ask(model, "loglikelihood_rolling", [("x" * 20 + STORY[:59],)]), [expected], 1e-3)
    assert (measured(model)["scored_after_compression"], measured(model)["kept_fraction"]) == (0.75, 0.25)


def test_online_every_token_of_a_rolling_window_follows_a_cut(llama):
    model = wrapped(llama, **simple_parse_args_string("method=keep_low,budget=8,online=true,skip_layers=0+2"))
    ask(model, "loglikelihood_rolling", [("x" * 49,)])
    assert measured(model)["scored_after_compression"] == 1
    assert measured(model)["mean_kept_entries"] == (50 + 8 + 50) / 3


def test_results_record_the_setting_and_what_was_measured(llama):
    model = wrapped(llama, method="snapkv", ratio="4", pool_size=5)
    ask(model, "loglikelihood", [("x" * 400, "a"), ("y" * 40, "b")])
    record = model.get_model_info()["kv_compression"]
    assert record["setting"] == {
        "method": "snapkv",
        "method_version": 1,
        "ratio": 4,
        "budget": None,
        "num_sink": 0,
        "num_recent": 32,
        "kernel": 5,
        "pool": "max",
        "online": False,
        "decode_interval": None,
        "prefill_chunk": None,
        "rerotate": False,
        "skip_layers": (),
    }
    sizes = record["measured"]["by_task"]["story"]
    assert (sizes["kept_fraction"], sizes["shrunk_share"], sizes["mean_bytes"]) == (0.25, 0.5, 55 * 3 * 2 * 2 * 8 * 4)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("add_bos_token", [None, True])
def test_exactly_one_bos(llama, chat, add_bos_token):
    model, fed = wrapped(llama, method="dense", add_bos_token=add_bos_token), []
    text = model.apply_chat_template([{"role": "user", "content": "Hi"}]) if chat else "Hi"
    with llama.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.extend(ids[0].flatten().tolist())):
        for kind, second in [("loglikelihood", " there"), ("generate_until", {"max_gen_toks": 1})]:
            fed.clear()
            ask(model, kind, [(text, second)])
            assert (fed[0], fed.count(1)) == (1, 1)


def test_no_position_reaches_the_models_limit():
    model, highest = tiny_model("llama", max_position_embeddings=128), []
    harness = wrapped(model, method="h2o", ratio=2)
    model.register_forward_pre_hook(lambda _, __, given: highest.append(given["position_ids"].max()), with_kwargs=True)
    ask(harness, "generate_until", [("x" * 300, {"max_gen_toks": 16, "min_new_tokens": 16})])
    ask(harness, "loglikelihood", [("x" * 300, "yz"), ("x", "y")])
    assert max(highest) == 127
    assert measured(harness)["truncated_requests"] == 2


def test_greedy_tasks_stay_greedy_and_repeats_of_sampled_ones_differ():
    model = tiny_model("llama")
    model.generation_config.update(do_sample=True, temperature=5.0)
    harness = wrapped(model, method="tova", ratio=2)

    def run(seed, **options):
        torch.manual_seed(seed)
        request = Instance("generate_until", {}, (STORY, {"max_gen_toks": 12, **options}), 0, ("story", 0, 2))
        return harness.generate_until([request, request])

    assert len({*run(1), *run(2)}) == 1
    assert len({*run(1, temperature=1.0), *run(1, temperature=1.0), *run(2, temperature=1.0)}) == 4


def test_the_response_cache_keeps_settings_and_models_apart(llama, tmp_path):
    def models():
        return [
            wrapped(llama, method="snapkv", ratio=8),
            HFLM(llama, tokenizer=byte_tokenizer()),
            wrapped(llama, method="snapkv", ratio=2),
            wrapped(llama, method="snapkv", ratio=2, kernel=1, num_recent=2),
            wrapped(llama, method="snapkv", ratio=2, prefix_ratio=0.8),
            wrapped(tiny_model("llama", initializer_range=0.1), method="snapkv", ratio=2),
        ]

    def answers(model):
        kinds = {"loglikelihood": PAIRS, "loglikelihood_rolling": DOCUMENTS, "generate_until": PROMPTS}
        return [ask(model, kind, arguments) for kind, arguments in kinds.items()]

    database = str(tmp_path / "cache.db")
    expected = [answers(model) for model in models()]
    assert [answers(CachingLM(model, database)) for model in models()] == expected
    again = models()[0]
    assert answers(CachingLM(again, database)) == expected[0]
    assert measured(again)["requests"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("method=snap,ratio=4", "Unknown method 'snap'.*dense, .*h2o, "),
        ("ratio=4", "Name a method.*dense, .*h2o, "),
        ("method=snapkv,ratio=4,kernal=5", "Did you mean 'kernel'.*num_sink.*max_length"),
        ("method=snapkv,compression_ratio=0.75", "Unknown argument for snapkv 'compression_ratio'"),
        ("method=snapkv,ratio=0.75", "4 means 4:1"),
        ("method=snapkv,ratio=4,budget=64", "not both"),
        ("method=snapkv:ratio=2,ratio=4", "given twice"),
        ("method=snapkv,ratio=4,tp_plan=auto", "Use parallelize"),
        ("method=snapkv,ratio=4,prefix_ratio=1", "below 1"),
    ],
)
def test_bad_arguments_fail_before_the_model_loads(arguments, message, monkeypatch):
    monkeypatch.setattr(HFLM, "__init__", wraps(HFLM.__init__)(lambda *_, **__: pytest.fail()))
    with pytest.raises(UsageError, match=message):
        KVCompressedLM.create_from_arg_string(arguments)


def test_only_dense_runs_a_model_that_the_engine_refuses():
    bloom = tiny_model("bloom")
    with pytest.raises(UnsupportedModelError, match="BloomForCausalLM"):
        wrapped(bloom, method="snapkv", ratio=4)
    ours, stock = wrapped(bloom, method="dense"), HFLM(bloom, tokenizer=byte_tokenizer())
    for kind, arguments in [
        ("loglikelihood", PAIRS),
        ("loglikelihood_rolling", DOCUMENTS),
        ("generate_until", PROMPTS),
    ]:
        assert ask(ours, kind, arguments) == ask(stock, kind, arguments)
    assert ours.get_model_info()["kv_compression"]["runner"] == "hf"


def test_dense_generates_across_the_longrope_switch_as_hf_does(monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    model = tiny_model("phi3", original_max_position_embeddings=90, rope_parameters=rope)
    generate = model.generate  # with a cache, that of transformers 5.17 goes wrong at the switch
    monkeypatch.setattr(model, "generate", lambda **options: generate(**options | {"use_cache": False}))
    stock = ask(HFLM(model, tokenizer=byte_tokenizer()), "generate_until", PROMPTS)
    assert ask(wrapped(model, method="dense"), "generate_until", PROMPTS) == stock


@pytest.mark.parametrize("option", ["dtype", "mixed_precision_dtype"])
def test_half_precision_options_apply(folder, option):
    full, half = (KVCompressedLM(folder, method="dense", device="cpu", **each) for each in ({}, {option: "bfloat16"}))
    (expected, _), (actual, _) = (ask(model, "loglikelihood", PAIRS[:1])[0] for model in (full, half))
    assert 0 < abs(expected - actual) < 0.2
    assert measured(half)["mean_bytes"] * 2 == measured(full)["mean_bytes"]


@pytest.mark.real_model
def test_real_tasks_with_shots_and_a_chat_template_equal_hf(smol, data, monkeypatch):
    monkeypatch.chdir(data / "hub")
    tasks = TaskManager()

    def responses(model):
        options = {"limit": 2, "num_fewshot": 1, "apply_chat_template": True, "gen_kwargs": {"max_gen_toks": 12}}
        samples = lm_eval.simple_evaluate(model, tasks=["piqa", "gsm8k"], task_manager=tasks, **options)["samples"]
        logprobs = [choice[0][0] for sample in samples["piqa"] for choice in sample["resps"]]
        return logprobs, [sample["resps"] for sample in samples["gsm8k"]]

    expected = responses(HFLM(smol.model, tokenizer=smol.tokenizer))
    actual = responses(KVCompressedLM(smol.model, tokenizer=smol.tokenizer, method="h2o", ratio=1))
    close(actual[0], expected[0], 1e-3)
    assert actual[1] == expected[1]
