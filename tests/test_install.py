"""The installed package, used from outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from kv_lm_eval.suites.contract import byte_tokenizer

ROOT = Path(__file__).parents[1]


def run(program, *arguments, cwd):
    result = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_stock_command_runs_our_model(llama, tmp_path):
    llama.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "x" * 80}))
    task = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": ["a", "b"],
        "doc_to_target": 0,
    }
    (tmp_path / "letters.yaml").write_text(json.dumps(task))
    model = ["--model", "hf-kvcompressed", "--model_args", "pretrained=model,method=snapkv,ratio=4"]
    run("lm_eval", *model, "--tasks", "letters.yaml", "--output_path", "out", cwd=tmp_path)
    results = json.loads(next(tmp_path.glob("out/**/results*.json")).read_text())
    assert results["config"]["kv_compression"]["measured"]["kept_fraction"] == 0.25


def test_the_hook_costs_other_programs_nothing_and_keeps_lm_evals_models(tmp_path):
    program = """
import sys
assert not {"torch", "lm_eval", "transformers"} & set(sys.modules)
import lm_eval.models
from lm_eval.api.registry import model_registry
print("hf" in model_registry, "hf-kvcompressed" in model_registry)
"""
    assert run("python", "-c", program, cwd=tmp_path) == "True True\n"


def test_a_wheel_carries_the_hook(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "results"))
    run("pip", "wheel", "--no-deps", "--no-build-isolation", "-q", source, cwd=tmp_path)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {
        "kv_lm_eval.pth",
        "kv_lm_eval/engine/kernels/triton_kernels.py",
        "kv_lm_eval/report/inspection.html",
    } <= set(names)
