"""Files that a store did not write stay as they are, and its reports keep every row."""

import json
import shutil
from pathlib import Path
from threading import Thread

import pytest
from running import kv_eval, longbench_rows, quick_reports, read_rows, table, write_rows
from tiny import tiny_model

from kv_lm_eval.cli import run_command
from kv_lm_eval.report import publish
from kv_lm_eval.runs.outputs import OutputFolder, drafting
from kv_lm_eval.runs.store import Store
from kv_lm_eval.suites.contract import byte_tokenizer
from longbench.commands import evaluate

THEIRS = [{"pred": "red hat", "answers": ["red hat"]}, {"pred": "no", "answers": ["yes"]}]


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with quick_reports():
        yield


@pytest.fixture(scope="module")
def sweep(folder, tmp_path_factory):
    rows = tmp_path_factory.mktemp("rows")
    for task in ("lcc", "hotpotqa"):
        write_rows(rows / f"{task}.jsonl", longbench_rows(6))
    return ["longbench", "--model", folder, "--data_dir", rows, "--methods", "h2o,knorm"]


@pytest.fixture(scope="module")
def finished(sweep, tmp_path_factory):
    kv_eval(*sweep, "--output_dir", output_dir := tmp_path_factory.mktemp("finished"))
    return output_dir


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def score(*arguments):
    assert run_command(evaluate, list(map(str, arguments))) == 0


def test_predictions_that_were_copied_without_their_store_are_neither_touched_nor_averaged_in(
    sweep, finished, tmp_path, capsys
):
    name = "tiny_dense"
    copied = contents(shutil.copytree(finished / "pred", tmp_path / "pred"))
    for limit in (1, 2):  # the second run extends the first one's files
        kv_eval(*sweep, "--tasks", "lcc", "--limit", limit, "--output_dir", tmp_path)
        assert copied.items() <= contents(tmp_path).items()
        assert f"pred/{name}_2\n" in capsys.readouterr().out
        assert len(read_rows(tmp_path / f"pred/{name}_2/lcc.jsonl")) == limit
        assert list(json.loads((tmp_path / f"pred/{name}_2/result.json").read_text())) == ["lcc"]
        assert table(tmp_path)[f"{name}_2"]["All"]["samples"] == limit
    score("--data_dir", tmp_path)
    assert copied.items() <= contents(tmp_path).items()
    rows = table(tmp_path)
    assert len(rows) == 6 and rows[name] == table(finished)[name] and rows[f"{name}_2"]["All"]["samples"] == 2


def test_edited_files_stay_and_ours_return_once_they_are_gone(out, caplog):
    name, before = "tiny_dense", table(out)
    edited = [out / f"pred/{name}/lcc.jsonl", out / "excel_log/kv_longbench_results_summary.xlsx"]
    for path in edited:
        path.write_bytes(path.read_bytes() + b"\n")
    kept = contents(out / "pred" / name) | {edited[1]: edited[1].read_bytes()}
    kv_eval("report", out)
    assert kept.items() <= contents(out).items() and "kv_longbench_results_summary.xlsx" in caplog.text
    assert (out / "excel_log/kv_longbench_results_summary_2.xlsx").is_file() and f"{name}_2" in table(out)
    for path in edited:
        path.unlink()
    kv_eval("report", out)
    assert table(out) == before and not list(out.rglob("*_2*")) and all(path.is_file() for path in edited)


def test_a_filter_leaves_the_folders_reports_alone(out):
    reports = contents(out / "tables") | contents(out / "excel_log")
    score("--data_dir", out, "--method", "h2o")
    score("--data_dir", out, "--dataset", "lcc")
    assert reports.items() <= contents(out).items()
    assert list(table(out / "filtered/method-h2o")) == ["tiny_dense", "tiny_h2o_r4"]
    assert "hotpotqa" not in table(out / "filtered/dataset-lcc")["tiny_dense"]


def test_runs_and_scoring_keep_each_others_rows(sweep, out, tmp_path):
    ours = table(out)
    write_rows(tmp_path / "elsewhere/pred/theirs/qasper.jsonl", THEIRS)
    score("--data_dir", tmp_path / "elsewhere", "--output_dir", out)
    shutil.rmtree(tmp_path / "elsewhere")
    write_rows(out / "pred/beside/qasper.jsonl", THEIRS[:1])
    score("--data_dir", out)
    kv_eval(*sweep, "--methods", "tova", "--output_dir", out)
    rows = table(out)
    assert len(rows) == 6 and ours.items() <= rows.items()
    assert (rows["theirs"]["qasper"]["score"], rows["beside"]["qasper"]["score"]) == (50, 100)

    write_rows(out / "pred/beside/qasper.jsonl", THEIRS[1:])
    score("--data_dir", out)
    studies = json.loads((out / "tables/longbench.json").read_text())["studies"]
    assert len(studies) == 3 and table(out)["beside"]["qasper"]["score"] == 0


def test_namesakes_from_two_folders_both_keep_their_row(tmp_path):
    for place, rows in [("a", THEIRS), ("b", THEIRS[:1]), ("copy of a", THEIRS)]:
        write_rows(tmp_path / place / "pred/llama/qasper.jsonl", rows)
        score("--data_dir", tmp_path / place, "--output_dir", tmp_path / "out")
    assert [row["qasper"]["score"] for row in table(tmp_path / "out").values()] == [50, 100]


def test_another_scorers_result_stays_and_our_own_is_kept_up_to_date(tmp_path, capsys):
    write_rows(tmp_path / "pred/llama/qasper.jsonl", THEIRS)
    (tmp_path / "pred/llama/result.json").write_text('{"qasper": 1.5}')
    score("--data_dir", tmp_path, "--model", "llama")
    assert '"qasper": 50.0' in capsys.readouterr().out
    write_rows(tmp_path / "pred/llama/hotpotqa.jsonl", THEIRS[:1])
    score("--data_dir", tmp_path, "--model", "llama")
    results = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("pred/llama/*.json")}
    assert results == {"result.json": {"qasper": 1.5}, "result_2.json": {"qasper": 50, "hotpotqa": 100}}


def test_needle_files_of_another_store_stay(folder, tmp_path):
    needles = ["niah", "--model", folder, "--haystack", Path(__file__).parents[1] / "examples/haystack.txt"]
    needles += [
        "--context_lengths",
        400,
        "--depth_percents",
        50,
        "--limit",
        1,
        "--methods",
        "dense",
        "--output_dir",
        tmp_path,
    ]
    kv_eval(*needles)
    [path] = tmp_path.glob("pred_niah/*")
    ours = path.read_bytes()
    write_rows(path, [{"model_response": "from another machine"}])
    kv_eval("report", tmp_path)
    assert read_rows(path) == [{"model_response": "from another machine"}]
    assert path.with_stem(f"{path.stem}_2").read_bytes() == ours


@pytest.mark.parametrize("name", ["store-1", "store-2"])
def test_an_earlier_releases_folder_is_taken_over_but_for_others_rows(name, tmp_path):
    released = Path(__file__).with_name("formats") / name
    kv_eval("report", out := shutil.copytree(released, tmp_path / "out"))
    expected = table(out)
    shutil.rmtree(out / "kv-eval-store")  # now it has no note of any file, as those releases left it
    shutil.copytree(released / "kv-eval-store", out / "kv-eval-store")
    behind, foreign = sorted(out.glob("*pred/**/hotpotqa.jsonl"))
    write_rows(behind, read_rows(behind)[:1])  # the run was killed before it wrote the file again
    write_rows(foreign, THEIRS)
    (out / "tables/longbench.json").write_text("{}")
    kv_eval("report", out)
    assert len(read_rows(behind)) == 2 and read_rows(foreign) == THEIRS
    assert list(table(out).values()) == list(expected.values())
    assert sum(name.endswith("_2") for name in table(out)) == 1


def test_outdated_files_go_but_not_those_that_another_process_has_just_written(tmp_path):
    def publish(folder, **files):
        with folder.edition("exports") as edition, drafting() as draft:
            for name, text in files.items():
                write_rows(draft / "pred" / name / "lcc.jsonl", [text])
            edition.add(draft)

    publish(OutputFolder(Store(tmp_path)), old="a", shared="b")
    slow = OutputFolder(Store(tmp_path))
    publish(OutputFolder(Store(tmp_path)), old="a", shared="c", new="d")
    publish(slow, shared="e")
    assert {path.parent.name: read_rows(path) for path in tmp_path.glob("pred/*/*")} == {"shared": ["e"], "new": ["d"]}
    assert not (tmp_path / "pred/old").exists()


def test_scoring_leaves_no_old_score_beside_predictions_that_it_brings_up_to_date(sweep, finished, tmp_path):
    kv_eval(*sweep, "--tasks", "lcc", "--limit", 1, "--output_dir", tmp_path)
    shutil.copytree(finished / "kv-eval-store", tmp_path / "kv-eval-store", dirs_exist_ok=True)
    score("--data_dir", tmp_path)
    for name in ("lcc.jsonl", "hotpotqa.jsonl", "result.json"):
        assert (tmp_path / "pred/tiny_dense" / name).read_text() == (finished / "pred/tiny_dense" / name).read_text()


@pytest.mark.parametrize(
    "name", ["exp_pics/dif_ratio/chunk/dif_ratio_detailed.pdf", "inspect/lcc_0.html", "inspect.html", "delta_k.csv"]
)
def test_figures_and_pages_replace_only_their_own_earlier_files(name, sweep, folder, out, capsys):
    write_rows(out / "xsum.jsonl", [{"document": "The tide came in. " * 9, "summary": ""}])
    (out / "prompt.txt").write_text("The tide came in. " * 9)

    def draw():
        if name.startswith("exp_pics"):
            score("--data_dir", out, "--view", "different_ratio")
        elif name.startswith("inspect/"):
            kv_eval(*sweep, "--tasks", "lcc", "--inspect", 0, "--output_dir", out)
        elif name == "inspect.html":
            kv_eval("inspect", "--model", folder, "--prompt_file", out / "prompt.txt", "--output_dir", out)
        else:
            kv_eval("delta-k", "--model", folder, "--data_dir", out, "--steps", 2, "--output_dir", out)

    theirs = out / name
    ours = theirs.with_stem(f"{theirs.stem}_2")
    write_rows(theirs, ["theirs"])
    draw()
    assert read_rows(theirs) == ["theirs"] and ours.is_file() and f"{ours}\n" in capsys.readouterr().out
    theirs.unlink()
    draw()
    assert theirs.is_file() and not ours.exists()


def test_scores_from_another_folder_never_lie_beside_this_ones_predictions(out, tmp_path):
    ours = contents(out / "pred")
    write_rows(tmp_path / "elsewhere/pred/tiny_dense/qasper.jsonl", THEIRS)
    score("--data_dir", tmp_path / "elsewhere", "--output_dir", out)
    assert contents(out / "pred") == ours
    assert json.loads((out / "scores/pred/tiny_dense/result.json").read_text()) == {"qasper": 50}


def test_scoring_joined_stores_gives_each_model_its_rows_once(sweep, out, tmp_path):
    other = tmp_path / "other/tiny"
    tiny_model("qwen2").save_pretrained(other)
    byte_tokenizer().save_pretrained(other)
    kv_eval(*sweep, "--model", other, "--tasks", "lcc", "--output_dir", joined := tmp_path / "joined")
    shutil.copytree(out / "kv-eval-store", joined / "kv-eval-store", dirs_exist_ok=True)
    reported = shutil.copytree(joined, tmp_path / "reported")
    kv_eval("report", reported)
    score("--data_dir", joined)
    assert list(table(joined)) == list(table(reported)) and len(table(joined)) == 6
    assert sorted(contents(joined / "pred").values()) == sorted(contents(reported / "pred").values())


def test_a_slow_report_does_not_replace_a_later_one(sweep, out, tmp_path, monkeypatch):
    kv_eval(*sweep, "--methods", "tova", "--output_dir", tmp_path / "later")
    write_reports = publish.write_reports
    later = Thread(target=kv_eval, args=("report", out))

    def overtaken(*arguments):
        """The store has been read. Now another run adds its results, and reports."""
        monkeypatch.setattr(publish, "write_reports", write_reports)
        shutil.copytree(tmp_path / "later/kv-eval-store", out / "kv-eval-store", dirs_exist_ok=True)
        later.start()
        later.join(timeout=2)
        write_reports(*arguments)

    monkeypatch.setattr(publish, "write_reports", overtaken)
    kv_eval("report", out)
    later.join()
    assert "tiny_tova_r4" in table(out)
