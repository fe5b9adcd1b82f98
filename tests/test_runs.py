"""The store, and resuming."""

import json
import shutil
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import engine_calls, kv_eval, longbench_rows, read_rows, stored, table, write_rows
from tiny import tiny_model

from kv_lm_eval.cli import main
from kv_lm_eval.engine.fingerprint import model_identity
from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.sweep import Sweep
from kv_lm_eval.suites.contract import byte_tokenizer
from longbench.v1 import LONGBENCH


@pytest.fixture
def sweep(folder, tmp_path):
    """Arguments of a small sweep into tmp_path/out. Later flags override earlier ones."""
    write_rows(tmp_path / "lcc.jsonl", longbench_rows(6))
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(6))
    return [
        "longbench",
        "--model",
        folder,
        "--data_dir",
        str(tmp_path),
        "--output_dir",
        str(tmp_path / "out"),
        "--methods",
        "h2o",
    ]


def work(*arguments):
    with engine_calls() as calls:
        kv_eval(*arguments)
    return [(len(requests), settings) for requests, settings, _ in calls]


def test_a_rerun_does_only_what_is_missing(sweep):
    sweep += ["--tasks", "lcc"]
    assert work(*sweep, "--limit", 4) == [(4, ["dense", "h2o:ratio=4"])]
    assert work(*sweep, "--limit", 4) == work(*sweep, "--limit", 2) == []
    assert work(*sweep, "--ratios", "2,4") == [(4, ["h2o:ratio=2"]), (2, ["dense", "h2o:ratio=2", "h2o:ratio=4"])]


def test_a_killed_run_resumes_to_the_same_table(sweep, tmp_path):
    write_rows(tmp_path / "lcc.jsonl", longbench_rows(100))
    kv_eval(*sweep, "--output_dir", tmp_path / "whole")
    program = "import sys; from kv_lm_eval.cli import main; main(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", program, *sweep], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not stored(tmp_path / "out", "result"):
            time.sleep(0.01)
        process.kill()
    finished = stored(tmp_path / "out", "result")
    assert 0 < len(finished) < 212
    kv_eval("report", tmp_path / "out")
    assert all(row["flags"] for row in table(tmp_path / "out").values())
    assert sum(count * len(settings) for count, settings in work(*sweep)) == 212 - len(finished)
    results = stored(tmp_path / "out", "result")
    assert results[: len(finished)] == finished
    assert len({result["key"] for result in results}) == len(results) == 212
    assert table(tmp_path / "out") == table(tmp_path / "whole")


def test_a_store_cut_anywhere_resumes_to_the_same_table(sweep, tmp_path):
    kv_eval(*sweep, "--limit", 2)
    expected, [path] = table(tmp_path / "out"), (tmp_path / "out").glob("kv-eval-store/*.jsonl")
    content = path.read_bytes()
    for share in (0.02, 0.25, 0.6, 0.97):
        shutil.rmtree(tmp_path / "out")
        path.parent.mkdir(parents=True)
        path.write_bytes(content[: int(len(content) * share)])
        kv_eval(*sweep, "--limit", 2)
        assert table(tmp_path / "out") == expected


def test_a_partial_run_says_so_everywhere(sweep, tmp_path, capsys):
    kv_eval(*sweep, "--tasks", "lcc", "--limit", 2)
    kv_eval(*sweep, "--methods", "tova")
    capsys.readouterr()
    kv_eval("report", tmp_path / "out")
    row = table(tmp_path / "out")["tiny_h2o_r4"]
    assert row["flags"] == "missing: hotpotqa; partial: lcc 2/6"
    assert (row["hotpotqa"]["score"], row["All"]["score"]) == (None, row["lcc"]["score"])
    assert row["flags"] in capsys.readouterr().out
    assert row["flags"] in (tmp_path / "out/tables/longbench_summary.csv").read_text()


def test_nothing_that_changes_results_reuses_or_overwrites_others(sweep, tmp_path):
    sweep += ["--tasks", "lcc", "--limit", "2"]
    kv_eval(*sweep)
    edited = tiny_model("llama")
    edited.model.layers[1].mlp.up_proj.weight.data[5, 7] += 1
    edited.save_pretrained(tmp_path / "tiny")
    byte_tokenizer().save_pretrained(tmp_path / "tiny")
    write_rows(tmp_path / "other" / "lcc.jsonl", longbench_rows(2, length=90))
    changes = [
        ["--methods", "h2o:num_sink=2"],
        ["--question", "unseen"],
        ["--dtype", "bfloat16"],
        ["--max_new_tokens", 5],
        ["--max_length", 64],
        ["--seed", 1],
        ["--model", tmp_path / "tiny"],
        ["--data_dir", tmp_path / "other"],
    ]
    for change in changes:
        before = {path: path.read_bytes() for path in tmp_path.glob("out/pred/*/*.jsonl")}
        rows = table(tmp_path / "out")
        assert work(*sweep, *change), change
        assert all(path.read_bytes() == content for path, content in before.items())
        assert table(tmp_path / "out").items() > rows.items()


def test_one_changed_weight_is_another_model(llama):
    edited = tiny_model("llama")
    assert model_identity(edited, byte_tokenizer())["weights"] == model_identity(llama, byte_tokenizer())["weights"]
    edited.lm_head.weight.data[100, 33] *= 1.0001
    assert model_identity(edited, byte_tokenizer())["weights"] != model_identity(llama, byte_tokenizer())["weights"]


def test_tables_give_measured_sizes_and_dense_against_itself_is_zero(sweep, tmp_path):
    write_rows(tmp_path / "lcc.jsonl", [longbench_rows(1, context=letter * 942)[0] for letter in "ab"])
    methods = "streaming,h2o,snapkv,pyramidkv,tova"
    kv_eval(*sweep, "--tasks", "lcc", "--methods", methods, "--max_new_tokens", 2, "--output_file", tmp_path / "t.json")
    dense, *others = (row["All"] for row in table(tmp_path / "out").values())
    assert (dense["difference"], dense["interval"], dense["identical"]) == (0, [0, 0], 1)
    assert dense["bytes"] == 1000 * 384
    assert {(cell["kept_fraction"], cell["bytes"]) for cell in others} == {(0.25, 250 * 384)}
    provenance = json.loads((tmp_path / "t.json").read_text())["studies"][0]["provenance"]
    assert provenance["scoring"]["code_backend"] == "difflib"
    assert {"checksum", "options"} <= set(provenance["tasks"]["lcc"])
    assert "transformers" in provenance["versions"][0]


def test_equal_predictions_are_scored_once_and_scores_are_kept(sweep, tmp_path, monkeypatch):
    kv_eval(*sweep, "--tasks", "lcc", "--budgets", "8,5000,6000")
    predictions = {
        (at, row["pred"]) for path in tmp_path.glob("out/pred/*/*.jsonl") for at, row in enumerate(read_rows(path))
    }
    assert len(stored(tmp_path / "out", "score")) == len(predictions) <= 12
    monkeypatch.setattr("kv_lm_eval.runs.scoring.ProcessPoolExecutor", lambda *_, **__: pytest.fail("scored again"))
    kv_eval("report", tmp_path / "out")


def test_scoring_does_not_wait(tmp_path):
    with Scorer(Store(tmp_path)) as scorer:
        keys = scorer.submit(
            LONGBENCH, "qasper", map(str, range(40)), {"answers": ["7"], "all_classes": None}, {"code_backend": ""}
        )
        assert not scorer.store["score"]
        scorer.score([])
    assert [Store(tmp_path)["score"][key] for key in keys] == [float(number == 7) for number in range(40)]


def test_reporting_on_a_folder_without_a_run_is_an_error(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no run" in capsys.readouterr().err


@given(st.lists(st.tuples(st.booleans(), st.text(max_size=2), st.text(st.characters()) | st.lists(st.integers()))))
def test_the_first_value_of_a_key_wins(tmp_path_factory, puts):
    folder = tmp_path_factory.mktemp("store")
    writers, expected = [Store(folder), Store(folder)], {}
    for second, key, value in sorted(puts, key=lambda put: put[0]):
        writers[second].put("result", key, value)
        expected.setdefault(key, value)
    assert Store(folder)["result"] == expected


def test_a_damaged_line_is_skipped_and_a_newer_format_refused(tmp_path, caplog):
    store = Store(tmp_path)
    for key in "abc":
        store.put("result", key, 1)
    [path] = store.folder.iterdir()
    path.write_text(path.read_text().replace('"key": "b"', "\0"))
    assert list(Store(tmp_path)["result"]) == ["a", "c"]
    assert "line 2 is damaged" in caplog.text
    path.write_text('{"format": 99}\n')
    with pytest.raises(UsageError, match="Upgrade"):
        Store(tmp_path)


def test_runs_side_by_side_never_share_a_name(sweep, tmp_path, monkeypatch):
    """A second run starts and ends after the first has opened the store, and before it has stored anything."""
    sweep += ["--tasks", "lcc", "--limit", "1"]
    run, seen = Sweep.run, {}

    def overtaken(*arguments):
        monkeypatch.setattr(Sweep, "run", run)
        kv_eval(*sweep, "--dtype", "bfloat16")
        seen.update(table(tmp_path / "out"))
        run(*arguments)

    monkeypatch.setattr(Sweep, "run", overtaken)
    kv_eval(*sweep)
    assert table(tmp_path / "out").items() > seen.items()
    kv_eval("report", tmp_path / "out")
    assert table(tmp_path / "out").items() > seen.items()
