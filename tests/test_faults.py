"""Failures around a run: each gives a clear message and a non-zero exit, and loses nothing that was finished."""

import errno
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import PROSE, kv_eval, longbench_rows, stored, table, write_rows
from test_scheduling import passes
from tiny import tiny_model

from kv_lm_eval import Engine, Request
from kv_lm_eval.cli import main
from kv_lm_eval.engine import api
from kv_lm_eval.errors import NonFiniteLogitsError, UsageError
from kv_lm_eval.runs.essays import load_essays
from kv_lm_eval.runs.files import read_json, read_text, replacing, write_text
from kv_lm_eval.runs.rows import read_rows
from kv_lm_eval.runs.store import Store
from kv_lm_eval.sizes import LIMITS
from kv_lm_eval.suites.contract import byte_tokenizer, tokens
from kv_lm_eval.suites.texts import from_file


@pytest.fixture
def command(folder, tmp_path):
    rows = longbench_rows(4)
    rows[2]["context"] *= 5
    write_rows(tmp_path / "data" / "hotpotqa.jsonl", rows)
    options = {"model": folder, "data_dir": tmp_path / "data", "tasks": "hotpotqa", "methods": "tova"}
    return ["longbench", f"--output_dir={tmp_path}", *(f"--{name}={value}" for name, value in options.items())]


def test_a_full_disk_keeps_what_was_stored(command, tmp_path, capsys, monkeypatch):
    real = Path.open

    def filling(path, mode="r", *more, **options):
        if mode == "a+b" and len(stored(tmp_path, "result")) == 3:
            with real(path, mode) as file:
                file.write(b'{"format": 2, "kind": "res')
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *more, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", filling)
        assert main(command) == 1
    assert "kv-eval-store" in (said := capsys.readouterr().err) and "No space left on device" in said
    kv_eval(*command)
    assert len(stored(tmp_path, "result")) == 8 and "partial" not in str(table(tmp_path))


def test_a_workbook_that_is_open_elsewhere_stays_whole(command, tmp_path, capsys, monkeypatch):
    kv_eval(*command, "--limit=1")
    workbook, real = tmp_path / "excel_log" / "kv_longbench_results_detailed.xlsx", Path.replace
    before = workbook.read_bytes()

    def locked(path, target):
        if target == workbook:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", locked)
        assert main(command) == 1
    assert f"Could not write {workbook}: Permission denied. Close it" in capsys.readouterr().err
    assert (
        workbook.read_bytes() == before and not list(tmp_path.rglob("*.tmp")) and len(stored(tmp_path, "result")) == 8
    )
    kv_eval("report", tmp_path)
    assert workbook.read_bytes() != before


def test_a_killed_writers_file_is_tidied_and_no_other(tmp_path):
    program = """
import pathlib, sys
from kv_lm_eval.runs.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    print(temporary, flush=True)
    input()
"""
    users = {"notes.tmp", ".kv-eval-notes.tmp", ".kv-eval-notes.lock", f".{'a' * 32}.tmp"}
    for name in users:
        (tmp_path / name).touch()
    arguments = [sys.executable, "-c", program, tmp_path / "table.csv"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        half = Path(writer.stdout.readline().strip())
        write_text(tmp_path / "table.csv", "whole")
        assert half.read_text() == "half"
        writer.kill()
    with replacing(tmp_path / "outer.csv") as temporary:
        temporary.write_text("outer")
        write_text(tmp_path / "inner.csv", "inner")
    assert {path.name for path in tmp_path.iterdir()} == users | {"table.csv", "outer.csv", "inner.csv"}
    assert (tmp_path / "table.csv").read_text() == "whole"


def test_a_sample_that_does_not_fit_is_named_and_the_rest_are_reported(command, llama, tmp_path, capsys, monkeypatch):
    engine = Engine(llama, byte_tokenizer())
    monkeypatch.setattr("kv_lm_eval.engine.Engine", lambda *_, **__: engine)
    with passes(llama, lambda positions: len(positions) > 800):
        assert main(command) == 1
    assert "hotpotqa, sample 2 (" in (said := capsys.readouterr().err) and "2 results are missing" in said
    assert {row["flags"] for row in table(tmp_path).values()} == {"partial: hotpotqa 3/4"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_are_never_a_score(value):
    model = tiny_model("llama")
    engine = Engine(model)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([9]), value))
    for setting in ("dense", "h2o:budget=8:online=true"):
        with pytest.raises(NonFiniteLogitsError):
            engine.generate([Request(tokens(20))], [setting], max_new_tokens=2)
        for compare in (False, True):
            with pytest.raises(NonFiniteLogitsError):
                engine.score([Request(tokens(20), [5])], [setting], compare=compare)


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_gated_model_and_an_unreachable_hub_are_named(tmp_path):
    program = [sys.executable, "-m", "kv_lm_eval", "perplexity", "--model=some/model", f"--dataset={PROSE}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment["HF_HOME"] = str(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        for offline, cause in {"0": "gated", "1": "connect"}.items():
            own = environment | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": offline}
            result = subprocess.run(program, env=own, cwd=tmp_path, capture_output=True, text=True, timeout=120)
            assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr, result.stderr
        hub.shutdown()


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "lm_head" not in k})
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"lacks 1 weights, such as lm_head\.weight"):
        Engine(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["niah", "--num_trials=99999"], "generated samples"),
        (["niah", "--context_lengths=99999999"], "tokens in a generated sample"),
        (["ruler", "--num_samples=9000", "--context_lengths=1000000"], "generated tokens"),
        (["longbench", f"--budgets={','.join(map(str, range(1, 300)))}"], "settings"),
    ],
)
def test_a_job_past_the_limits_is_refused_before_a_model_loads(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(api, "model_and_tokenizer", None)
    assert main(arguments) == 2
    assert f"past the limit of {LIMITS[cause]:,} {cause}" in capsys.readouterr().err


def test_files_past_the_limits_or_nested_without_end_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "bytes in a row", 50)
    write_rows(path := tmp_path / "rows.jsonl", [{}, {"text": "x" * 99}])
    with pytest.raises(UsageError, match="line 2 is past the limit"):
        list(read_rows(path, {}))
    path.write_text("[" * 10**5)
    with pytest.raises(UsageError, match="nested too deeply"):
        read_json(path)
    os.truncate(path, 2**31 + 1)
    with pytest.raises(UsageError, match="read whole"):
        read_text(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("ratios: 2\nratios: 4\n", "line 2 gives ratios a second time"), ("methods:\n- h2o: a\n", "a list of values")],
)
def test_an_ambiguous_sweep_file_is_refused(text, cause, tmp_path, capsys):
    (tmp_path / "sweep.yaml").write_text(text + "suites: [{suite: niah}]")
    assert main(["run", str(tmp_path / "sweep.yaml")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("saved", ["{}", "\ufeff\r\n{}\r\n", "\n \n{}\n\n  \n"])
def test_prose_is_the_same_however_it_was_saved(saved, tmp_path):
    (path := tmp_path / "干草 堆.txt").write_bytes(saved.format("  One.\r\n\r\nTwo\u2028three.").encode())
    assert [load_essays(path).text] == list(from_file(path)) == ["  One.\n\nTwo\u2028three.\n"]


def test_a_number_that_is_not_finite_is_named(tmp_path):
    write_rows(path := tmp_path / "rows.jsonl", [{"length": 1}, {"length": float("nan")}])
    with pytest.raises(UsageError, match="line 2: field 'length'"):
        list(read_rows(path, {"length": int | float}))


VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(st.lists(st.tuples(st.integers(0, 1), st.text(max_size=2), VALUES), min_size=1, max_size=12), st.floats(0, 1))
def test_a_store_cut_anywhere_keeps_every_whole_record(tmp_path_factory, records, share):
    folder = tmp_path_factory.mktemp("store")
    writers, expected = [Store(folder), Store(folder)], [{}, {}]
    for writer, key, value in records:
        writers[writer].put("result", key, value)
        expected[writer].setdefault(key, value)
    assert Store(folder)["result"] == expected[1] | expected[0]
    *_, last = sorted(folder.glob("*/*.jsonl"))
    content = last.read_bytes()
    last.write_bytes(content[: int(share * len(content))])
    whole = content[: int(share * len(content)) + 1].count(b"\n")
    earlier, later = expected if all(expected) else ({}, max(expected, key=len))
    assert Store(folder)["result"] == dict(list(later.items())[:whole]) | earlier


def test_help_and_option_errors_load_no_torch():
    program = """
import sys
from kv_lm_eval.cli import main, run_command
from longbench import commands
for run in (main, *(lambda arguments, x=x: run_command(x, arguments) for x in (commands.compress, commands.predict))):
    for arguments in (["--help"], ["niah", "--limit=0"], ["niah", "--methods=snapvk"], ["longbench", "--tasks=nope"]):
        try:
            run(arguments)
        except SystemExit:
            pass
assert not {"torch", "transformers", "lm_eval", "matplotlib", "pyarrow", "datasets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
