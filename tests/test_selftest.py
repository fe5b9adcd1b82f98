"""`kv-eval selftest` passes a sound machine, and finds each kind of fault."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from running import kv_eval
from tiny import tiny_model

from kv_lm_eval import Engine
from kv_lm_eval.cli import main
from kv_lm_eval.engine import streams
from kv_lm_eval.engine.kernels import pytorch
from kv_lm_eval.suites import device_checks, selftest
from kv_lm_eval.suites.speed_jobs import Job, random_model

SIZES = device_checks.Sizes(contexts=(90, 60), long_context=120, tail=9)
NOT_NEEDED = "accelerate datasets jieba lm_eval loky matplotlib nltk openpyxl peft psutil pyarrow requests rouge"
NOT_NEEDED += " sentencepiece tabulate tenacity"


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(selftest, "Sizes", lambda: SIZES)
    monkeypatch.setattr(
        selftest, "JOBS", {f"{side}-job": Job([30, 40], 2, ["tova:ratio=2"], 1) for side in ("cpu", "gpu")}
    )


def test_random_models_pass_in_each_dtype(brief, monkeypatch, capsys):
    monkeypatch.setattr(selftest, "shape_of_135m", lambda: tiny_model("llama").config)
    monkeypatch.setitem(selftest._SMALL, "hidden_size", 64)
    kv_eval("selftest", "--device", "cpu")
    report = capsys.readouterr().out
    assert report.count("passed") == 4 * len(device_checks.CHECKS) and "0 checks failed" in report
    assert "llama in bfloat16" in report and "cpu-job" in report and "A batch moves" in report


def test_a_gpu_is_checked_through_triton_and_graphs(simulate, capsys):
    simulate()
    test = selftest.Selftest(torch.device("cuda"), "auto", False, replace(SIZES, contexts=(60,)))
    test.check(tiny_model("llama", num_hidden_layers=1).to("cuda"), "tiny", fused=True)
    report = capsys.readouterr().out
    assert not test.failures and "kernels: triton" in report and "9 graph replays" in report


@pytest.mark.parametrize(
    ("owner", "name", "check"),
    [
        (pytorch.PyTorchBackend, "causal", device_checks.long_prefill),
        (pytorch.PyTorchReader, "attend", device_checks.scoring),
        (pytorch.PyTorchReader, "attend", device_checks.decoding),
        (streams.Stream, "_attend", device_checks.online_scoring),
        (streams.Stream, "_attend", device_checks.online_decoding),
    ],
)
def test_each_check_can_fail(owner, name, check, monkeypatch):
    trial = device_checks.Trial(Engine(tiny_model("llama").bfloat16()), SIZES)
    assert check(trial).passed
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: right(*given).roll(1, -1))
    assert not check(trial).passed


def test_wrong_statistics_fail_the_command(brief, folder, monkeypatch, capsys):
    class Skewed(pytorch.PyTorchBackend):
        def column_sums(self, *given):
            return super().column_sums(*given) * 1.01

    monkeypatch.setattr("kv_lm_eval.engine.api.choose_backend", lambda *_: Skewed())
    assert main(["selftest", "--model", folder, "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAILED  attention statistics" in report and "1 checks failed" in report


def test_it_starts_with_only_torch_and_transformers():
    program = f"""
import sys
sys.modules.update(dict.fromkeys("{NOT_NEEDED}".split()))
from kv_lm_eval.cli import main
from kv_lm_eval.suites import selftest
selftest.run_selftest = lambda *_, **__: print("started")
main(["selftest"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "started\n", result.stderr


def test_a_job_that_the_model_cannot_take_is_no_failure(monkeypatch, capsys):
    """Mistral-7B-v0.1 has only sliding layers, which rkv refuses."""
    jobs = {"cpu-refused": Job([30], 2, ["rkv:budget=16"], 1), "cpu-job": Job([30], 2, ["dense"], 1)}
    monkeypatch.setattr(selftest, "JOBS", jobs)
    test = selftest.Selftest(torch.device("cpu"), "auto", False, SIZES)
    test.time_jobs(tiny_model("mistral", sliding_window=64), torch.float32)
    report = capsys.readouterr().out
    assert "cannot cut sliding layers" in report and "cpu-job       1 of 1" in report and "A batch moves" in report


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_timed_model_fits_a_small_card(dtype, monkeypatch):
    weight_bytes = []

    def measured(config, device, dtype):
        weight_bytes.append(sum(weight.nbytes for weight in random_model(config, "meta", dtype).parameters()))
        return tiny_model("llama")

    monkeypatch.setattr(selftest, "random_model", measured)
    monkeypatch.setattr(selftest, "JOBS", {})
    monkeypatch.setattr(selftest, "batch_effect", lambda _: (0, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (16e9, 16e9))
    selftest.Selftest(torch.device("cuda"), "auto", False, SIZES).time_jobs(None, dtype)
    assert 8e9 < weight_bytes[0] < 13e9
