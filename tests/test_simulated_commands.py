"""Every command gives the CPU's results on a simulated GPU, offline."""

from itertools import product
from pathlib import Path

import lm_eval
import pytest
import torch
from lm_eval.tasks import TaskManager
from running import PROSE, kv_eval, longbench_rows, read_rows, write_letters_task, write_rows
from safetensors.torch import load_file
from tiny import tiny_model

from kv_lm_eval.cli import run_command
from kv_lm_eval.prompt import CompressorFactory
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import result_key
from kv_lm_eval.suites import evaluator
from kv_lm_eval.suites.contract import byte_tokenizer, close
from longbench.commands import compress

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
CUT = "--methods snapkv --limit 2"
SUITES = {
    "longbench": f"{CUT} --data_dir . --tasks qasper --max_new_tokens 2",
    "ruler": f"{CUT} --tasks niah_single_1 --context_lengths 768",
    "niah": f"{CUT} --context_lengths 600 --depth_percents 50 --max_new_tokens 2 --haystack {PROSE}",
    "perplexity": f"{CUT} --dataset {PROSE} --seq_length 64",
    "zeroshot": f"{CUT} --tasks letters --include_path tasks",
    "summarize": f"{CUT} --data_dir . --dataset cnn_dailymail --max_new_tokens 2 --timed_samples 0",
    "fixed-size": f"--limit 1 --data_dir {PROSE.parent} --max_tokens 40 --fix_kv_sizes 24 --skip_layers none",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model("llama", num_hidden_layers=2).save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("kv_lm_eval.suites.session.report_store", lambda *_: None)  # no device takes part in that
    monkeypatch.setattr(evaluator, "TaskManager", lambda **options: TaskManager(include_defaults=False, **options))
    write_letters_task(tmp_path)
    write_rows(tmp_path / "qasper.jsonl", longbench_rows(2))
    write_rows(tmp_path / "cnn_dailymail.jsonl", [{"article": "The tide came in. " * 9, "highlights": "Tide."}])


def on_both(simulate, run):
    """What `run(folder)` returns on the CPU and on the GPU, and what it cost there."""
    expected = run(Path("cpu"))
    gpu = simulate()
    with gpu.measure() as cost:
        found = run(Path("gpu"))
    assert cost.launches
    return expected, found, cost


def outputs(folder):
    """Stored results, in an order that depends on neither their keys nor their batches."""
    store, results = Store(folder), []
    for plan in sorted(store["plan"].values(), key=lambda plan: plan["task"]):
        for setting, sample in product(plan["settings"], plan["samples"]):
            results.append(store["result"][result_key(sample["request"], setting)])
    return results


def numbers(value):
    if isinstance(value, dict):
        return [number for item in value.values() for number in numbers(item)]
    if isinstance(value, list):
        return [number for item in value for number in numbers(item)]
    return [float(value)] if isinstance(value, int | float) else []


def assert_alike(found, expected, dtype):
    """In 16 bits the two devices round differently, and a near tie between tokens may fall either way."""
    assert len(found) == len(expected) > 0
    pairs = [(ours["output"], theirs["output"]) for ours, theirs in zip(found, expected, strict=True)]
    if isinstance(pairs[0][0], str):
        same = [ours == theirs if dtype == "float32" else ours[:1] == theirs[:1] for ours, theirs in pairs]
        assert all(same) if dtype == "float32" else sum(same) >= len(same) / 2
    else:
        tolerance = {"abs": 1e-3} if dtype == "float32" else {"rel": 0.1, "abs": 1}
        assert numbers([ours for ours, _ in pairs]) == pytest.approx(numbers([x for _, x in pairs]), **tolerance)
    assert [result["cache"]["kept"] for result in found] == [result["cache"]["kept"] for result in expected]


@DTYPES
@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_equals_the_cpu(suite, dtype, model, simulate):
    def run(folder):
        engine = "--model", model, "--dtype", dtype, "--kernels", "pytorch"
        kv_eval(suite, *SUITES[suite].split(), *engine, "--output_dir", folder)
        return outputs(folder)

    expected, found, _ = on_both(simulate, run)
    assert_alike(found, expected, dtype)


@DTYPES
def test_efficiency_measures_the_gpus_memory(dtype, model, simulate, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # it takes seconds in a process that has run many tests

    def run(folder):
        sizes = "--context_lengths", 64, "--max_new_tokens", 2, "--limit", 1
        engine = "--model", model, "--dtype", dtype, "--kernels", "pytorch"
        kv_eval("efficiency", "--methods", "snapkv", *sizes, *engine, "--output_dir", folder)
        return outputs(folder)

    expected, found, _ = on_both(simulate, run)
    assert [x["output"]["cache GB"] for x in found] == [x["output"]["cache GB"] for x in expected]
    assert all(result["output"]["peak GB"] > 0 for result in found)


@DTYPES
def test_every_prompt_method_equals_the_cpu(dtype, model, simulate):
    causal = [name for name in CompressorFactory.methods() if name != "llmlingua-2"]

    def run(folder):
        arguments = ["--methods", ",".join(causal), "--model", model, "--dtype", dtype, "--kernels", "pytorch"]
        arguments += ["--data_dir", ".", "--tasks", "qasper", "--limit", 1, "--target_token", 60, "--save_dir", folder]
        assert run_command(compress, list(map(str, arguments))) == 0
        return {path.name: read_rows(path) for path in folder.rglob("qasper_*.jsonl")}

    expected, found, _ = on_both(simulate, run)
    assert found.keys() == expected.keys() and found
    if dtype == "float32":
        for name, [row] in found.items():
            assert row["budgets"] == expected[name][0]["budgets"], name


@pytest.mark.parametrize("command", ["calibrate --method kvquant", "calibrate --method palu", "train-lst --steps 2"])
def test_training_and_calibration_equal_the_cpu(command, model, simulate):
    def run(path):
        sizes = "--dataset", PROSE, "--seq_length", 128, "--num_samples", 4
        kv_eval(
            *command.split(),
            *sizes,
            "--model",
            model,
            "--dtype",
            "float32",
            "--kernels",
            "pytorch",
            "--output_file",
            path,
        )
        return load_file(path)

    expected, found, _ = on_both(simulate, run)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        if tensor.is_floating_point():
            assert (tensor - expected[name]).norm() <= 0.02 * expected[name].norm() + 1e-6, name


def test_longbench_runs_real_rows_through_triton_and_graphs(model, data, simulate):
    def run(folder):
        rows = "--data_dir", data / "longbench", "--tasks", "qasper", "--limit", 1, "--max_length", 200
        kv_eval(
            "longbench", *rows, "--max_new_tokens", 9, "--methods", "snapkv", "--model", model, "--output_dir", folder
        )
        return outputs(folder)

    expected, found, cost = on_both(simulate, run)
    assert cost.triton_launches and cost.replays >= 8
    assert_alike(found, expected, "float32")


def test_lm_eval_runs_piqa_through_triton(model, data, simulate, monkeypatch):
    monkeypatch.chdir(data / "hub")  # `datasets` prefers a folder to the hub
    tasks = TaskManager(include_path=str(Path(lm_eval.__file__).parent / "tasks" / "piqa"), include_defaults=False)

    def run(_):
        arguments = f"pretrained={model},method=snapkv,ratio=4"
        results = lm_eval.simple_evaluate("hf-kvcompressed", arguments, ["piqa"], limit=2, task_manager=tasks)
        return [choice[0][0] for sample in results["samples"]["piqa"] for choice in sample["resps"]]

    expected, found, cost = on_both(simulate, run)
    assert cost.triton_launches
    close(torch.tensor(found), torch.tensor(expected), 1e-3)
