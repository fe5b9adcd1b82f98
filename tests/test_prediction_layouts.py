"""The scorers take the files and fields that the official ones and KVCache-Factory's take, and name the rest."""

import gzip
import json

import pytest
from running import quick_reports, table, write_rows

from kv_lm_eval.cli import run_command
from longbench.commands import evaluate
from ruler_tasks import commands as ruler
from ruler_tasks.files import TaskRows, write_samples

RIGHT, WRONG = {"pred": "red", "answers": ["red"], "length": 5000}, {"pred": "no", "answers": ["red"], "length": 10}
FOUND, MISSED = {"pred": "It is 7.", "outputs": ["7"]}, {"pred": "", "outputs": ["7"]}


@pytest.fixture
def score(tmp_path, caplog):
    def run(command, benchmark, column, *flags, root=tmp_path):
        """Each experiment's (score, samples), and the files that were left out."""
        caplog.clear()
        assert run_command(command, ["--data_dir", str(root), *flags]) == 0
        cells = {name: row[column] for name, row in table(root, benchmark).items()}
        named = {text.partition(" is left out")[0] for text in caplog.messages if " is left out" in text}
        scores = {name: (cell["score"], cell["samples"]) for name, cell in cells.items()}
        return scores, {name.removeprefix(f"{tmp_path}/") for name in named}

    with quick_reports():
        yield run


def test_rulers_chunks_are_joined(tmp_path, score):
    folder = tmp_path / "llama/synthetic/4096/pred"
    write_rows(folder / "vt.jsonl", [FOUND])
    write_rows(folder / "niah_multikey_1-0.jsonl", [FOUND, FOUND])
    write_rows(folder / "niah_multikey_1-1.jsonl", [MISSED, {"pred": "8", "output": "8"}])
    write_rows(folder / "niah_multikey_1.jsonl", [MISSED])
    write_rows(folder / "my_task.jsonl", [FOUND])
    write_rows(folder / "cwe.jsonl", [])
    write_rows(folder.parent / "data/vt/validation.jsonl", [{"input": "x", "outputs": ["7"]}])
    (folder / "summary.csv").write_text("NVIDIA's")
    left_out = {f"llama/synthetic/4096/pred/{name}.jsonl" for name in ("niah_multikey_1", "my_task", "cwe")}
    for _ in range(2):
        assert score(ruler.score, "ruler", "niah_multikey_1@4096") == ({"llama": (75, 4)}, left_out)
    assert (
        folder / "summary_2.csv"
    ).read_text() == "0,1,2\nTasks,niah_multikey_1,vt\nScore,75.0,100.0\nNulls,1/4,0/1\n"
    assert (folder / "summary.csv").read_text() == "NVIDIA's" and (folder / "niah_multikey_1-0.jsonl").exists()


def test_only_our_own_summary_of_one_task_goes_when_there_are_two(tmp_path, score):
    folder = tmp_path / "llama/4096"
    write_rows(folder / "vt.jsonl", [FOUND])
    (folder / "summary-fwe.csv").write_text("NVIDIA's")
    score(ruler.score, "ruler", "Avg")
    assert (folder / "summary-vt.csv").exists()
    write_rows(folder / "fwe.jsonl", [MISSED])
    assert score(ruler.score, "ruler", "Avg") == ({"llama": (50, 2)}, set())
    assert sorted(path.name for path in folder.glob("*.csv")) == ["summary-fwe.csv", "summary.csv"]


def test_samples_of_another_generator_are_not_replaced(tmp_path):
    write_rows(tmp_path / "4096/vt/validation.jsonl", [FOUND])
    with pytest.raises(ValueError, match="from another generator"):
        write_samples(tmp_path, TaskRows("vt", 4096, [], [], None))
    for _ in range(2):
        assert write_samples(tmp_path, TaskRows("fwe", 4096, [FOUND], [], None)).exists()


def test_kvcache_factorys_longbench(tmp_path, score):
    model = tmp_path / "llama_128"
    write_rows(model / "qasper/FullKV.json", [RIGHT, RIGHT])
    write_rows(model / "qasper/SnapKV.json", [RIGHT, WRONG])
    write_rows(model / "hotpotqa/SnapKV.json", [RIGHT])
    write_rows(model / "qasper/metrics.json", [{"qasper": 50}])
    write_rows(model / "my_task/SnapKV.json", [RIGHT])
    expected = {"llama_128_FullKV": (100, 2), "llama_128_SnapKV": (75, 3)}, {"llama_128/my_task/SnapKV.json"}
    assert score(evaluate, "longbench", "All") == expected
    result = tmp_path / "scores/longbench/llama_128_SnapKV/result.json"
    assert json.loads(result.read_text()) == {"qasper": 50, "hotpotqa": 100}
    assert score(evaluate, "longbench", "All", root=model) == expected
    assert score(evaluate, "longbench-e", "qasper_4-8k", "--e")[0]["llama_128_SnapKV"] == (100, 1)


def test_kvcache_factorys_ruler(tmp_path, score):
    write_rows(tmp_path / "llama_128/4096/vt/SnapKV.json", [RIGHT, WRONG])
    write_rows(tmp_path / "llama_128/8192/vt/SnapKV.json", [RIGHT])
    write_rows(tmp_path / "llama_128/4096/vt/H2O.json", [WRONG])
    write_rows(tmp_path / "llama_128/4096/my_task/H2O.json", [WRONG])
    assert score(ruler.score, "ruler", "Avg") == (
        {"llama_128_SnapKV": (75, 3), "llama_128_H2O": (0, 1)},
        {"llama_128/4096/my_task/H2O.json"},
    )


def test_longbench_names_end_at_their_first_full_stop(tmp_path, score, capsys):
    folder = tmp_path / "pred/llama"
    write_rows(folder / "qasper.run1.jsonl", [RIGHT, WRONG])
    write_rows(folder / "hotpotqa.jsonl", [RIGHT])
    (folder / "musique.json.gz").write_bytes(gzip.compress(json.dumps([WRONG]).encode()))
    left_out = {"pred/llama/hotpotqa.old.jsonl", "pred/llama/qaspr.jsonl", "pred/lcc.jsonl"}
    for name in left_out:
        write_rows(tmp_path / name, [WRONG])
    assert score(evaluate, "longbench", "All") == ({"llama": (50, 4)}, left_out)
    write_rows(folder / "qasper.run2.jsonl", [RIGHT])
    assert run_command(evaluate, ["--data_dir", str(tmp_path)]) == 2
    assert "qasper.run2.jsonl" in capsys.readouterr().err


def test_longbench_v2s_results_folder(tmp_path, score):
    groups = {"difficulty": "easy", "length": "short"}
    answered = {**groups, "answer": "B", "response": "The correct answer is (B)", "judge": True}
    own_rule = {**groups, "answer": "B", "response": "B", "judge": True}
    write_rows(tmp_path / "results/GLM-4.5_cot.jsonl", [answered, own_rule])
    (tmp_path / "results/verdicts.json").write_text(json.dumps([groups | {"judge": each} for each in (1, False)]))
    write_rows(tmp_path / "results/notes.jsonl", [{}])
    expected = {"GLM-4.5_cot": (100, 2), "verdicts": (50, 2)}, {"results/notes.jsonl"}
    assert score(evaluate, "longbench-v2", "Overall") == expected
    assert len(list(tmp_path.glob("results/*"))) == 3  # the official scorer reads all that lies there


def test_infinitebenchs_results_folder_and_both_names_of_its_fields(tmp_path, score):
    folder = tmp_path / "results/yarn"
    write_rows(folder / "preds_passkey.jsonl", [{"pred": "12", "label": "12"}, {"pred": "1", "label": "12"}])
    both = {"prediction": "4", "pred": "5", "ground_truth": 4, "label": 6}
    write_rows(folder / "preds_code_run.jsonl", [both])
    write_rows(folder / "preds_code_debug_step_by_step.jsonl", [both])
    expected = {"yarn": (75, 3)}, {"results/yarn/preds_code_debug_step_by_step.jsonl"}
    assert score(evaluate, "infinitebench", "All") == expected


@pytest.mark.parametrize(
    ("flags", "folder", "benchmark"), [([], "pred", "longbench"), (["--e"], "pred_e", "longbench-e")]
)
def test_a_row_without_answers_scores_0_as_in_longbenchs_scorer(tmp_path, score, capsys, flags, folder, benchmark):
    write_rows(tmp_path / folder / "llama/qasper.jsonl", [RIGHT, RIGHT | {"answers": []}])
    assert score(evaluate, benchmark, "All", *flags) == ({"llama": (50, 2)}, set())
    write_rows(tmp_path / folder / "llama/qasper.jsonl", [RIGHT | {"answers": [None]}])
    assert run_command(evaluate, ["--data_dir", str(tmp_path), *flags]) == 2
    assert "line 1: field 'answers' should be list[str | int]" in capsys.readouterr().err
