"""compress.py, pred.py and eval.py, from data to workbooks and figures."""

import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import requests
from openpyxl import load_workbook
from running import engine_calls, free_port, longbench_rows, read_rows, stored, table, write_rows
from tiny import stock_generation, tiny_model

from kv_lm_eval.cli import run_command
from kv_lm_eval.prompt import CompressorFactory, PromptCompressor
from kv_lm_eval.suites import readers
from kv_lm_eval.suites.contract import byte_tokenizer
from longbench import commands, templates
from longbench.v1 import LONGBENCH

KEY = "sk-never-to-be-seen"


def run(command, *arguments, status=0):
    assert run_command(getattr(commands, command), list(map(str, arguments))) == status


@pytest.fixture
def here(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    for task in ("qasper", "hotpotqa"):
        rows = [row | {"_id": f"{task}-{at}"} for at, row in enumerate(longbench_rows(4, length=300))]
        write_rows(tmp_path / "data" / f"{task}.jsonl", rows)
    shutil.copytree(folder, tmp_path / "tiny")
    for task in ("qasper", "hotpotqa"):
        monkeypatch.setitem(LONGBENCH.tasks, task, replace(LONGBENCH.tasks[task], new_tokens=6))
    return tmp_path


def compress(method, *more, status=0, model="tiny"):
    run("compress", "--method", method, "--model", model, "--data_dir", "data", *more, status=status)


def predict(*more, status=0):
    run("predict", "--model", "tiny", *more, status=status)


@contextmanager
def scored_rows():
    with mock.patch.object(PromptCompressor, "score", autospec=True, side_effect=PromptCompressor.score) as score:
        texts = []
        yield texts
    texts += [context.text for call in score.call_args_list for context in call.args[1]]


def test_files_have_the_known_names_and_fields(here):
    methods = "kvzip,p-contrast-qa,rollout-contrast-qa,llmlingua,original,zero-shot,ehpc:window=1"
    compress(methods, "--dataset", "qasper", "--target_token", 100, "--chunk_size", 128)
    names = {path.name.removeprefix("qasper_") for path in here.glob("tiny_compressed/longbench/*.jsonl")}
    assert names == {
        *("kvzip_cs128.jsonl", "p-contrast-qa_cs128_ca1.0.jsonl", "rollout-contrast-qa_m1_cs128_ca1.0.jsonl"),
        *("llmlingua_cs128_t100_chunk.jsonl", "original.jsonl", "zero-shot.jsonl", "ehpc_cs128_window-1.jsonl"),
    }
    sources = read_rows(here / "data/qasper.jsonl")
    direct = CompressorFactory.create("p-contrast-qa", "tiny", chunk_size=128)
    rows = read_rows(here / "tiny_compressed/longbench/qasper_p-contrast-qa_cs128_ca1.0.jsonl")
    for source, row in zip(sources, rows, strict=True):
        question = templates.V1["qasper"].format(context="", input=source["input"])
        assert source.items() <= row.items() and row["method"] == "p-contrast-qa" and row["processing_time"] > 0
        assert row["compressed_prompt"] == direct.compress(source["context"], question, target_token=100).text
        assert sum(map(len, row["scores"])) == len(row["original_tokens"]) == len(source["context"])
        assert row["actual_ratio"] == len(row["compressed_prompt"]) / len(source["context"])
    for name, texts in {"original": [row["context"] for row in sources], "zero-shot": [""] * 4}.items():
        assert [
            x["compressed_prompt"] for x in read_rows(here / f"tiny_compressed/longbench/qasper_{name}.jsonl")
        ] == texts


def test_saved_scores_serve_other_budgets_without_the_weights(here):
    compress("dac", "--compress_rate", 0.3, "--budget_policy", "global", "--save_dir", "direct")
    compress("dac", "--target_token", 200)
    (here / "tiny/model.safetensors").unlink()
    compress("dac", "--compress_rate", "0.3,0.6", "--budget_policy", "global")
    later, direct = (read_rows(here / x / "tiny_compressed/longbench/qasper_dac_cs1024.jsonl") for x in (".", "direct"))
    for ours, theirs in zip(later, direct, strict=True):
        assert ours["compressed_prompt"] == theirs["compressed_prompt"]
        assert len(ours["more_budgets"]["r0.6_global"]["compressed_prompt"]) == int(0.6 * len(ours["context"]))


def test_a_rerun_redoes_only_damaged_and_edited_rows(here, capsys):
    options = "--dataset", "qasper", "--target_token", 50
    compress("ppl", *options)
    path = here / "tiny_compressed/longbench/qasper_ppl_cs1024.jsonl"
    before, lines = read_rows(path), path.read_bytes().splitlines()
    lines[1] = lines[1].replace(b'"scores": [[', b'"scores": [[1, ')
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines)[:-90])
    predict("--method", "ppl", *options, status=2)
    assert "row 2 is missing or damaged (2 in all)" in capsys.readouterr().err
    with scored_rows() as texts:
        compress("ppl", *options)
        compress("ppl", *options, "--limit", 1)
    assert texts == [before[1]["context"], before[3]["context"]]
    assert [row["compressed_prompt"] for row in read_rows(path)] == [row["compressed_prompt"] for row in before]
    rows = read_rows(here / "data/qasper.jsonl")
    rows[2]["context"] += " More."
    write_rows(here / "data/qasper.jsonl", rows[::-1])
    with scored_rows() as texts:
        compress("ppl", *options)
    assert texts == [rows[2]["context"]]
    assert [row["context"] for row in read_rows(path)] == [row["context"] for row in rows[::-1]]


def test_other_weights_precision_or_data_never_join_a_file(here, capsys):
    compress("ppl", "--limit", 2)
    before = {path: path.read_bytes() for path in here.glob("tiny_compressed/*/*.json*")}
    shutil.copytree(here / "tiny", here / "other/tiny")
    tiny_model("llama", initializer_range=0.1).save_pretrained(here / "other/tiny")
    compress("ppl", model="other/tiny", status=2)
    assert "was made with checkpoint" in capsys.readouterr().err
    compress("ppl", "--dtype", "bfloat16", status=2)
    assert "was made with dtype float32" in capsys.readouterr().err
    write_rows(here / "data/qasper.jsonl", longbench_rows(3))
    compress("ppl", status=2)
    assert "from other data" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in here.glob("tiny_compressed/*/*.json*")}


def test_bad_options_stop_before_any_work(here, capsys):
    for budget in (["--target_token", 5, "--compress_rate", 0.5], ["--compress_rate", 1.5], ["--compress_rate", 0]):
        with pytest.raises(SystemExit):
            compress("ppl", *budget)
    assert "not allowed with" in (said := capsys.readouterr().err) and "the share that is kept" in said
    compress("ppl,llmlingua-2", status=2)
    assert "needs a token classifier" in capsys.readouterr().err
    write_rows(here / "data/qasper.jsonl", longbench_rows(1, length=3000))
    compress("ppl,kvzip", status=2)
    assert "qasper.jsonl, line 1: kvzip needs" in capsys.readouterr().err
    assert not list(here.glob("*_compressed/*/*"))


def sheet(path):
    [only] = load_workbook(path).worksheets
    header, *rows = only.values
    return {(row[1], row[2]): dict(zip(header, row, strict=True)) for row in rows}


def test_prompt_and_kv_methods_end_in_one_report(here, llama, capsys):
    compress("ppl,kvzip", "--target_token", 100)
    predict("--method", "snapkv", "--ratio", 2, "--data_dir", "data")
    with engine_calls() as calls:
        predict("--method", "ppl,kvzip,zero-shot", "--target_len", "100,200")
    assert sum(len(prompts) for prompts, _, _ in calls) == 5 * 8  # `original` is the dense run above
    predict("--method", "ppl", "--target_token", 100, "--kv_methods", "h2o", "--ratios", 2)

    folder = here / "tiny_pred/longbench_tiny_ppl_cs1024_t100_chunk"
    tokenizer, whole, cut = byte_tokenizer(), 0, 0
    for source, row in zip(
        read_rows(here / "data/qasper.jsonl"), read_rows(folder / "result/qasper.jsonl"), strict=True
    ):
        assert len(row["compressed_prompt"]) == 100 and row["_id"] == source["_id"]
        prompt = templates.V1["qasper"].format(context=row["compressed_prompt"], input=source["input"])
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        ids = tokenizer.encode(prompt, add_special_tokens=not prompt.startswith(tokenizer.bos_token))
        assert row["pred"] == tokenizer.decode(stock_generation(llama, ids, max_new_tokens=6), skip_special_tokens=True)
        cut, whole = cut + len(ids) - 1, whole + len(ids) - 101 + len(source["context"])
    rows = table(here)
    assert rows["tiny_longbench_tiny_ppl_cs1024_t100_chunk"]["qasper"]["kept_fraction"] == pytest.approx(cut / whole)
    stacked = rows["tiny_longbench_tiny_ppl_cs1024_t100_chunk_h2o_r2"]["qasper"]
    assert stacked["kept_fraction"] == pytest.approx(cut / whole / 2, abs=0.002) and stacked["interval"]

    run("evaluate")
    assert table(here) == rows
    detailed = sheet(here / "excel_log/tiny_longbench_results_detailed.xlsx")
    assert set(detailed) == {
        *[("original", None), ("zero-shot", None), ("snapkv", "ratio=2"), ("h2o", "ratio=2")],
        *((name, f"cs1024_t{target}_chunk") for name in ("ppl", "kvzip") for target in (100, 200)),
        ("ppl+h2o", "cs1024_t100_chunk ratio=2"),
    }
    official = json.loads((folder / "result.json").read_text())
    assert official.items() <= detailed["ppl", "cs1024_t100_chunk"].items() and len(official) == 2
    run("evaluate", "--method", "kvzip", "--paras", "t200", "--dataset", "qasper", "--model", "tin")
    assert table(here) == rows and sheet(here / "excel_log/tiny_longbench_results_detailed.xlsx") == detailed
    filtered = here / "filtered/model-tin-method-kvzip-paras-t200-dataset-qasper"
    summary = sheet(filtered / "excel_log/tiny_longbench_results_summary.xlsx")
    assert set(summary) == {("original", None), ("kvzip", "cs1024_t200_chunk")}
    assert list(summary["original", None])[:5] == ["model", "method", "paras", "Single-Document QA", "All"]
    run("evaluate", "--dataset", "qasper")
    assert json.loads((folder / "result.json").read_text()) == official

    for view, path in {
        "different_ratio": "dif_ratio/chunk/dif_ratio_detailed",
        "different_compressor": "compressor_comparison",
    }.items():
        run("evaluate", "--view", view)
        assert (here / f"exp_pics/{path}.pdf").read_bytes().startswith(b"%PDF")
    capsys.readouterr()
    run("evaluate", "--view", "pred", "--method", "zero-shot", "--dataset", "hotpotqa")
    listing = capsys.readouterr().out
    assert listing.count("score") == 4 and "'hotpotqa-3'" in listing and "Which is number 3?" in listing


def test_methods_on_other_tasks_keep_their_baseline_and_filters_leave_tasks_out(here, capsys):
    predict("--method", "snapkv", "--ratio", 2, "--data_dir", "data", "--dataset", "hotpotqa")
    compress("ppl", "--dataset", "qasper", "--target_token", 100)
    predict("--method", "ppl", "--target_token", 100, "--data_dir", "data", "--max_length", 400)
    assert "cut to fit the reader: 4" in capsys.readouterr().out
    predict("--method", "ppl", "--target_token", 100)
    run("evaluate")
    rows = table(here)
    assert rows["tiny_snapkv_r2"]["hotpotqa"]["interval"]
    assert rows["tiny_longbench_tiny_ppl_cs1024_t100_chunk"]["qasper"]["interval"]
    run("evaluate", "--dataset", "qasper", "--compressor", "models/tiny")
    [filtered] = here.glob("filtered/compressor-*")
    row = sheet(filtered / "excel_log/tiny_longbench_results_detailed.xlsx")["ppl", "cs1024_t100_chunk"]
    assert "hotpotqa" not in row and "missing" not in row["flags"] and 0.3 < row["actual_ratio"] < 0.4

    compress("attn", "--target_token", 100)
    predict("--method", "ppl,attn", "--target_token", 100, status=2)
    assert "hotpotqa_ppl_cs1024.jsonl" in capsys.readouterr().err
    write_rows(here / "data/qasper.jsonl", longbench_rows(4))
    predict("--method", "ppl", "--target_token", 100, "--data_dir", "data", status=2)
    assert "were not made from" in capsys.readouterr().err


@pytest.mark.parametrize("bench", ["longbench-e", "infinitebench"])
def test_the_other_benchmarks_go_through_the_chain(here, bench):
    task = {"longbench-e": "qasper", "infinitebench": "longbook_qa_eng"}[bench]
    name = task + "_e" * (bench == "longbench-e")
    write_rows(here / f"data/{name}.jsonl", longbench_rows(2, answer=["e"]))
    compress("attn-qa", "--bench", bench, "--compress_rate", 0.5)
    assert (here / f"tiny_compressed/{bench}/{name}_attn-qa_cs1024.jsonl").is_file()
    predict("--method", "attn-qa", "--bench", bench, "--compress_rate", 0.25)
    assert "pred" in read_rows(here / f"tiny_pred/{bench}_tiny_attn-qa_cs1024_r0.25_chunk/result/{task}.jsonl")[1]
    run("evaluate", "--bench", bench)
    assert sheet(here / f"excel_log/tiny_{bench}_results_summary.xlsx")["attn-qa", "cs1024_r0.25_chunk"]["kept"] < 1


@contextmanager
def fake_server(reply):
    """`reply(prompt, authorization)` gives the status and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, answer = reply(body["messages"][0]["content"], self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_failed_requests_are_retried_then_missing_and_the_key_stays_secret(here, monkeypatch, capfd, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("tenacity.wait_exponential", lambda: lambda _: 0)
    asked, broken = [], {1: (500, f"no use: {KEY}"), 2: (200, {"choices": [{"message": {"content": None}}]})}

    def reply(prompt, authorization):
        assert authorization == f"Bearer {KEY}"
        asked.append(number := int(prompt.partition("number ")[2][0]))
        good = 200, {"choices": [{"message": {"content": "e"}}]}
        return (429, {}) if asked.count(0) == 1 and number == 0 else broken.get(number, good)

    with fake_server(lambda *_: (404, {})) as wrong, fake_server(reply) as url:
        options = "--base_url", url, "--data_dir", "data", "--tasks", "qasper"
        predict(*options, "--base_url", wrong, status=1)
        predict(*options, status=1)
        assert sorted(asked) == [0, 0, 1, 1, 1, 2, 2, 2, 3]
        [row] = table(here).values()
        assert (row["qasper"]["score"], row["flags"]) == (100, "partial: qasper 2/4")
        broken = {1: (200, {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]})}
        predict(*options)
        assert table(here)["tiny_dense"]["flags"] == "unfinished thinking: 1"
        assert sorted(asked[9:]) == [1, 2]
        predict(*options[2:], "--base_url", url.replace("//", f"//me:{KEY}@"), status=2)
    said = "".join(capfd.readouterr()) + caplog.text
    assert "2 results are missing" in said and "no use: <key>" in said and KEY not in said
    assert not [path for path in here.rglob("*.*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_lm_evals_vllm_model_gets_the_engines_prompts(here, llama, monkeypatch):
    """vLLM itself is replaced by the stock model."""
    tokenizer = byte_tokenizer()

    def generate(prompts, sampling_params, **_):
        for prompt, own in zip(prompts, sampling_params, strict=True):
            assert own.temperature == 0
            tokens = stock_generation(llama, prompt["prompt_token_ids"], max_new_tokens=own.max_tokens)
            yield SimpleNamespace(outputs=[SimpleNamespace(text=tokenizer.decode(tokens, skip_special_tokens=True))])

    fake = mock.MagicMock(SamplingParams=SimpleNamespace, TokensPrompt=dict)
    fake.LLM.return_value.generate = generate
    fake.LLM.return_value.llm_engine.model_config.max_model_len = 2048
    fake.get_tokenizer.return_value = tokenizer
    parts = "lora lora.request tokenizers utils utils.network_utils entrypoints entrypoints.chat_utils"
    for module in ["vllm", *(f"vllm.{part}" for part in parts.split())]:
        monkeypatch.setitem(sys.modules, module, fake)
    (here / "vllm-0.18.0.dist-info").mkdir()
    (here / "vllm-0.18.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.18.0\n")
    monkeypatch.syspath_prepend(here)
    from lm_eval.models import vllm_causallms

    for module in (readers, vllm_causallms):
        monkeypatch.setattr(module, "find_spec", bool)
    for backend in ("vllm", "engine"):
        predict("--backend", backend, "--data_dir", "data", "--tasks", "qasper", "--output_dir", backend)
    ours, engines = (read_rows(next(here.glob(f"{backend}/pred/*/qasper.jsonl"))) for backend in ("vllm", "engine"))
    assert ours == engines


@contextmanager
def transformers_server(model, port):
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            deadline = time.monotonic() + 180
            while not answers(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield server
        finally:
            server.kill()


def answers(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
    except requests.ConnectionError:
        return False


def test_a_real_server_that_stops_half_way_loses_nothing(here, monkeypatch):
    monkeypatch.setattr("tenacity.wait_exponential", lambda: lambda _: 0)
    port = free_port()
    compress("ppl", "--target_token", 100)
    method, ask = ("--method", "ppl", "--target_token", 100), readers.Server._ask
    options = *method, "--base_url", f"http://127.0.0.1:{port}", "--concurrency", 1
    answered = []

    def counting(*arguments):
        answered.append(ask(*arguments))
        if len(answered) == 7:
            server.kill()
            server.wait()
        return answered[-1]

    monkeypatch.setattr(readers.Server, "_ask", counting)
    with transformers_server("tiny", port) as server:
        predict(*options, status=1)
    assert len(stored(here, "result")) == 7
    with transformers_server("tiny", port) as server:
        predict(*options)
        assert len(answered) == len(stored(here, "result")) == 16
        predict(*options, "--backend", "completions")
    predict(*method)
    chat, completions, engine = (
        [row["pred"].strip() for row in read_rows(path)] for path in here.glob("tiny_pred/*ppl*/result/qasper.jsonl")
    )
    assert chat == completions == engine
    run("evaluate")
    assert all(
        "partial" not in row["flags"] for row in sheet(here / "excel_log/tiny_longbench_results_summary.xlsx").values()
    )
    run("evaluate", "--view", "different_ratio")
    assert len(list(here.glob("exp_pics/dif_ratio/chunk/*.pdf"))) == 3
