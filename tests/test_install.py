"""The installed package, used from outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from running import PROSE, ROOT, longbench_rows, write_letters_task, write_rows


def run(program, *arguments, cwd):
    result = subprocess.run([program, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Of a new environment with our wheel. It borrows this one's other packages, but not its start-up files."""
    home = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(
        ROOT, home / "source", ignore=shutil.ignore_patterns(".*", "build", "results", "*.egg-info")
    )
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-q", source, cwd=home)
    shutil.rmtree(source)
    venv.create(home / "env")
    python = home / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "-q", *home.glob("*.whl"), cwd=home)
    next(home.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


def test_the_wheel_runs_lm_eval_kv_eval_and_the_sibling_packages(python, folder, tmp_path):
    program = """
import sys
assert not {"torch", "lm_eval", "transformers"} & set(sys.modules)  # the hook costs other programs nothing
import lm_eval.models
from lm_eval.api.registry import model_registry
assert "hf" in model_registry and "hf-kvcompressed" in model_registry
import kv_lm_eval, longbench, niah, ruler_tasks
assert all(package.__file__.startswith(sys.prefix) for package in (kv_lm_eval, longbench, niah, ruler_tasks))
from importlib.resources import files
assert all((files("kv_lm_eval") / name).is_file() for name in ("suites/presets/full.yaml", "report/inspection.html"))
"""
    run(python, "-c", program, cwd=tmp_path)
    model = "--model", "hf-kvcompressed", "--model_args", f"pretrained={folder},method=snapkv,budget=9"
    task = write_letters_task(tmp_path) / "letters.yaml"
    run(python, "-m", "lm_eval", *model, "--tasks", task, "--output_path", "out", cwd=tmp_path)
    results = json.loads(next(tmp_path.glob("out/**/results*.json")).read_text())
    assert results["config"]["kv_compression"]["measured"]["mean_kept_entries"] == 9

    needles = "--haystack", PROSE, "--context_lengths=600", "--depth_percents=50", "--limit=1"
    run(python.with_name("kv-eval"), "niah", "--model", folder, *needles, cwd=tmp_path)
    assert list(tmp_path.glob("results/niah/excel_log/*.xlsx"))
    write_rows(tmp_path / "pred/theirs/hotpotqa.jsonl", longbench_rows(2, pred="x"))
    assert '"hotpotqa": 100.0' in run(python, "-m", "longbench.eval", "--model=theirs", cwd=tmp_path)
    write_rows(tmp_path / "ruler/4096/vt.jsonl", [{"index": 0, "pred": "A", "outputs": ["A", "B"]}])
    assert "50.0" in run(python, "-m", "ruler_tasks", "score", "--data_dir=ruler", cwd=tmp_path)
