"""The engine on a simulated GPU gives the CPU's results, and copes with GPUs on which parts of it cannot run."""

import pytest
import torch
from tiny import tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.engine import gradients
from kv_lm_eval.engine.kernels import AttentionRule
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Compressor, registered_methods
from kv_lm_eval.methods.checkpoints import checkpoint_bytes
from kv_lm_eval.suites.calibration import calibrate
from kv_lm_eval.suites.contract import byte_tokenizer, close, tokens

triton_backend = pytest.importorskip("kv_lm_eval.engine.kernels.triton_backend")

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
REQUESTS = [Request(tokens(150), tokens(9)), Request(tokens(40), tokens(9, 1))]
ENDLESS = {"max_new_tokens": 8, "eos_token_id": []}


def model_on(device, dtype=torch.float32, name="llama", layers=2):
    extra = {"layer_types": None} if name == "gemma2" else {}
    return tiny_model(name, num_hidden_layers=layers, **extra).to(device, dtype)


def settings_of(name, engine, folder):
    """The method in each of its forms."""
    kind = registered_methods()[name]
    if name in ("kvquant", "palu"):
        tensors = calibrate(name, engine, torch.tensor([tokens(200)]))
        (folder / name).write_bytes(checkpoint_bytes(name, engine.facts, tensors, {}))
        return [Setting.create(name, checkpoint=folder / name, **({"uniform": True} if name == "palu" else {}))]
    if not issubclass(kind, Compressor):
        return [name]
    plain = f"{name}:budget=24:skip_layers=none" + ":untrained=true" * (name == "lst")
    if not kind.has_online_form:
        return [plain]
    return [plain, f"{plain}:decode_interval=4", f"{plain}:prefill_chunk=64:rerotate=true"]


def assert_alike(engines_results, dtype):
    """In 16 bits the two devices' kernels round differently, which may also change what a method keeps."""
    (cpu_scores, cpu_replies), (gpu_scores, gpu_replies) = engines_results
    cpu, gpu = (torch.tensor([[x.token_logprobs for x in row] for row in rows]) for rows in (cpu_scores, gpu_scores))
    if dtype == torch.float32:
        close(gpu, cpu, 2e-4)
        assert gpu_replies == cpu_replies
        return
    assert (gpu - cpu).abs().mean((0, 2)).max() < 0.1  # a cut moves these by about 0.7
    for cpu_row, gpu_row in zip(cpu_replies, gpu_replies, strict=True):
        assert [(len(x.tokens), x.cache.kept) for x in gpu_row] == [(len(x.tokens), x.cache.kept) for x in cpu_row]


def results(engine, settings):
    return engine.score(REQUESTS, settings), engine.generate(REQUESTS, settings, **ENDLESS)


@DTYPES
@pytest.mark.parametrize("name", registered_methods())
def test_every_method_equals_the_cpu(name, dtype, simulate, tmp_path):
    cpu = Engine(model_on("cpu", dtype), byte_tokenizer())
    settings = settings_of(name, cpu, tmp_path)
    expected = results(cpu, settings)
    gpu = simulate()
    with gpu.measure() as cost:
        found = results(Engine(model_on("cuda", dtype), byte_tokenizer(), backend="pytorch"), settings)
    assert cost.launches
    assert_alike([expected, found], dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        ("llama", torch.float32, ["adakv:budget=24", "simcalkv:budget=24:bias=logit"]),
        ("llama", torch.bfloat16, ["dense", "snapkv:budget=24"]),
        ("gemma2", torch.float32, ["h2o:budget=24"]),
        ("mixtral", torch.bfloat16, ["streaming:budget=24"]),
    ],
)
def test_triton_and_graphs_equal_the_cpu(name, dtype, settings, simulate):
    expected = results(Engine(model_on("cpu", dtype, name)), settings)
    gpu = simulate()
    engine = Engine(model_on("cuda", dtype, name))
    with gpu.measure() as cost:
        found = results(engine, settings)
    assert engine.backend.name == "triton" and cost.triton_launches
    assert cost.captures == 1 and cost.replays >= ENDLESS["max_new_tokens"] - 1
    assert_alike([expected, found], dtype)


def test_rows_that_finish_early_or_sample_leave_a_graph_right(simulate):
    requests = [Request(tokens(20, seed)) for seed in range(4)]
    options = {"max_new_tokens": 26, "eos_token_id": list(range(7)), "do_sample": True, "repetition_penalty": 1.2}
    expected = Engine(model_on("cpu", layers=1)).generate(requests, ["dense"], **options)
    assert {reply.finish_reason for (reply,) in expected} == {"eos", "length"}
    gpu = simulate()
    engine = Engine(model_on("cuda", layers=1))
    with gpu.measure() as cost:
        assert engine.generate(requests, ["dense"], **options) == expected
    assert cost.replays >= 24


def fail_to_build(*_):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize("fault", ["C compiler", "wrong results", "not installed", "before Ampere"])
def test_where_triton_cannot_serve_pytorch_runs_with_a_warning(fault, simulate, monkeypatch, caplog):
    expected = results(Engine(model_on("cpu")), ["snapkv:budget=24"])
    simulate(capability=(7, 5) if fault == "before Ampere" else (9, 0))
    model, right = model_on("cuda"), triton_backend.TritonBackend.column_sums
    if fault == "C compiler":
        monkeypatch.setattr(triton_backend.TritonBackend, "column_sums", fail_to_build)
    elif fault == "wrong results":
        monkeypatch.setattr(triton_backend.TritonBackend, "column_sums", lambda *given: right(*given).flip(-1))
    elif fault == "not installed":
        monkeypatch.setattr("kv_lm_eval.engine.kernels.choice.find_spec", lambda _: None)
    engine = Engine(model)
    assert engine.backend.name == "pytorch" and fault in caplog.text
    assert_alike([expected, results(engine, ["snapkv:budget=24"])], torch.float32)
    if fault != "before Ampere":
        with pytest.raises(UsageError, match=fault):
            Engine(model, backend="triton")


def not_while_capturing(*_):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()


def wait_for_the_device(_, inputs):
    inputs[0].sum().item()


def change_while_capturing(_, inputs):
    return inputs[0] * (-1 if torch.cuda.is_current_stream_capturing() else 1)


@pytest.mark.parametrize(
    ("hook", "reason", "captures"),
    [
        (not_while_capturing, "could not be captured", 1),
        (wait_for_the_device, "waits for the device", 0),
        (change_while_capturing, "did not reproduce", 1),
    ],
)
def test_a_failed_capture_is_cleaned_up_and_remembered(hook, reason, captures, simulate):
    request = Request(tokens(20))
    expected = Engine(model_on("cpu", layers=1)).generate([request], ["dense"], **ENDLESS)
    gpu = simulate()
    engine = Engine(model_on("cuda", layers=1))
    engine.model.lm_head.register_forward_pre_hook(hook)
    with gpu.measure() as cost:
        for _ in range(2):
            assert engine.generate([request], ["dense"], **ENDLESS) == expected
    assert reason in engine.graphs.refusal
    assert (cost.captures, gpu.stream, gpu.sync_mode) == (captures, None, 0)


def test_captures_share_one_stream(simulate):
    gpu = simulate()
    engine = Engine(model_on("cuda", layers=1))
    with gpu.measure() as cost:
        for length in (10, 20):
            engine.generate([Request(tokens(length))], ["dense"], **ENDLESS)
    assert (cost.captures, gpu.streams_made) == (2, 1)


def test_attention_with_gradients_stays_off_cudnn(monkeypatch):
    allowed = []

    def attention(*_, **__):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())

    monkeypatch.setattr(gradients.F, "scaled_dot_product_attention", attention)
    states = torch.zeros(1, 2, 3, 8)
    gradients.attend_by_age(states, states, states, torch.zeros(1, 1, 3, 3), AttentionRule(1.0))
    assert allowed == [False]
