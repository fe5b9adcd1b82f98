"""Several real processes, started by torchrun or accelerate."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import free_port, kv_eval, longbench_rows, read_rows, stored, table, write_letters_task, write_rows

from kv_lm_eval.runs.processes import Processes


def torchrun(count, module, *arguments, **options):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"
    return subprocess.Popen([sys.executable, *launcher, "-m", module, *map(str, arguments)], **options)


def accelerate_launch(count, module, *arguments):
    port = free_port()
    launcher = "accelerate.commands.launch", "--multi_gpu", f"--num_processes={count}", f"--main_process_port={port}"
    return subprocess.Popen([sys.executable, "-m", *launcher, "-m", module, *map(str, arguments)])


@given(st.lists(st.integers(1, 10**5), max_size=60), st.integers(1, 8))
def test_shares_cover_the_work_and_are_even(costs, count):
    shares = [Processes(rank, count).share(list(enumerate(costs)), lambda item: item[1]) for rank in range(count)]
    assert sorted(item for share in shares for item in share) == list(enumerate(costs))
    loads = [sum(cost for _, cost in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs, default=0)


@pytest.fixture
def suites(tmp_path, folder):
    """A sweep file with generation, and an lm-eval task."""
    for task in ("hotpotqa", "qasper", "gov_report"):
        write_rows(tmp_path / "data" / f"{task}.jsonl", longbench_rows(6))
    write_letters_task(tmp_path)
    suites = [
        {"suite": "longbench", "data_dir": "data", "max_new_tokens": 40},
        {"suite": "zeroshot", "tasks": "letters", "include_path": "tasks"},
    ]
    write_rows(tmp_path / "sweep.yaml", [{"model": folder, "device": "cpu", "methods": "snapkv", "suites": suites}])
    return tmp_path / "sweep.yaml"


def test_two_processes_give_ones_table_and_another_count_finishes_after_a_kill(suites, tmp_path, folder):
    kv_eval("run", suites, "--output_dir", tmp_path / "one")
    assert accelerate_launch(2, "kv_lm_eval", "run", suites, "--output_dir", tmp_path / "two").wait() == 0
    for benchmark in ("longbench", "zeroshot"):
        assert table(tmp_path / "two", benchmark) == table(tmp_path / "one", benchmark)
    for kind, total in {"result": 3 * 6 * 2 + 9 * 2, "response": 9 * 2 * 2}.items():
        files = [
            sum(row["kind"] == kind for row in read_rows(path)) for path in tmp_path.glob("two/kv-eval-store/*.jsonl")
        ]
        assert sum(files) == total and len(files) == 2 and min(files) >= total // 4

    killed = tmp_path / "killed"
    command = "longbench", "--model", folder, "--data_dir", tmp_path / "data", "--methods=snapkv", "--max_new_tokens=40"
    launcher = torchrun(2, "kv_lm_eval", *command, "--output_dir", killed, stderr=subprocess.DEVNULL)
    while not stored(killed, "result"):
        assert launcher.poll() is None
        time.sleep(0.01)
    psutil.Process(launcher.pid).children()[-1].kill()
    assert launcher.wait() != 0 and 0 < len(stored(killed, "result")) < 36
    kv_eval(*command, "--output_dir", killed)
    assert set(Counter(row["key"] for row in stored(killed, "result")).values()) == {1}
    assert table(killed) == table(tmp_path / "one")


def test_lm_evals_own_data_parallelism_gives_one_processs_answers(suites, tmp_path, folder, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    arguments = f"pretrained={shutil.copytree(folder, tmp_path / 'model')},method=snapkv,ratio=4"
    manager = TaskManager(include_path=str(tmp_path / "tasks"), include_defaults=False)
    alone = simple_evaluate("hf-kvcompressed", arguments, ["letters"], task_manager=manager, device="cpu")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    command = "--model", "hf-kvcompressed", "--model_args", arguments, "--tasks", tmp_path / "tasks" / "letters.yaml"
    assert torchrun(2, "lm_eval", *command, "--log_samples", "--output_path", tmp_path / "out").wait() == 0
    results = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())
    measured = results["config"]["kv_compression"]["measured"]
    assert measured == alone["config"]["kv_compression"]["measured"] and measured["requests"] == 18
    ours, expected = (
        {row["doc_id"]: [float(choice[0]) for choice in row["filtered_resps"]] for row in rows}
        for rows in (read_rows(next(tmp_path.glob("out/*/samples*.jsonl"))), alone["samples"]["letters"])
    )
    assert ours == {document: pytest.approx(scores, abs=1e-4) for document, scores in expected.items()}
