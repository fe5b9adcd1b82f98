"""LongBench from data to files."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from openpyxl import load_workbook
from running import engine_calls, kv_eval, longbench_rows, read_rows, table, write_rows
from tiny import stock_generation, tiny_model

from kv_lm_eval import Engine
from kv_lm_eval.cli import main, run_command
from kv_lm_eval.runs.prompts import Text
from kv_lm_eval.runs.study import outcome_of
from kv_lm_eval.suites.contract import byte_tokenizer
from longbench import templates
from longbench.commands import evaluate
from longbench.infinite import INFINITEBENCH
from longbench.prompting import official_max_length
from longbench.v1 import LONGBENCH, LONGBENCH_E

ROOT = Path(__file__).parents[1]
RAW = ("trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p")


def official_prediction(model, tokenizer, task, row, max_length, new_tokens):
    """The protocol written out plainly, over the stock model."""
    prompt = templates.V1[task].format(**row)
    ids = tokenizer.encode(prompt)
    if len(ids) > max_length:
        halves = ids[: max_length // 2], ids[-(max_length // 2) :]
        prompt = "".join(tokenizer.decode(half, skip_special_tokens=True) for half in halves)
    if task in RAW:
        ids = tokenizer.encode(prompt)
    else:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
    options = {"max_new_tokens": new_tokens}
    if task == "samsum":
        newline = tokenizer.encode("\n", add_special_tokens=False)[-1]
        options |= {"min_length": len(ids) + 1, "eos_token_id": [tokenizer.eos_token_id, newline]}
    return tokenizer.decode(stock_generation(model, ids, **options), skip_special_tokens=True)


@pytest.mark.parametrize(
    ("source", "suite", "count"),
    [("longbench", LONGBENCH, 5), ("longbench-rebuilt", LONGBENCH, 15), ("longbench", LONGBENCH_E, 13)],
)
def test_every_task_runs_and_dense_equals_stock_generation(data, folder, llama, tmp_path, source, suite, count):
    sizes = ["--limit", 1, "--max_length", 901, "--max_new_tokens", 10, "--methods", "snapkv"]
    kv_eval(
        "longbench",
        "--bench",
        suite.name,
        "--model",
        folder,
        "--data_dir",
        data / source,
        "--output_dir",
        tmp_path,
        *sizes,
    )
    files = list(tmp_path.glob(f"{suite.prediction_folder}/tiny_dense*/*.jsonl"))
    assert len(files) == count
    for path in files:
        row = read_rows(data / source / suite.data_files(path.stem)[0])[0]
        expected = official_prediction(llama, byte_tokenizer(), path.stem, row, 901, 10)
        assert read_rows(path) == [
            {"pred": expected, **{name: row[name] for name in ("answers", "all_classes", "length")}}
        ]
    sheet = load_workbook(tmp_path / "excel_log" / f"kv_{suite.name}_results_detailed.xlsx").active
    assert {cell.value.removesuffix("_avg") for cell in sheet[1]} >= {path.stem for path in files}


@pytest.mark.real_model
def test_a_real_model_under_the_official_protocol(data, smol, tmp_path):
    sizes = ["--limit", 1, "--max_length", 400, "--methods", "dense", "--tasks", "hotpotqa,samsum"]
    kv_eval("longbench", "--data_dir", data / "longbench-rebuilt", "--output_dir", tmp_path, *sizes)
    for task, new_tokens in [("hotpotqa", 32), ("samsum", 128)]:
        row = read_rows(data / "longbench-rebuilt" / f"{task}.jsonl")[0]
        [ours] = read_rows(next(tmp_path.glob(f"pred/*/{task}.jsonl")))
        assert ours["pred"] == official_prediction(smol.model, smol.tokenizer, task, row, 400, new_tokens)


def test_the_scripts_go_from_pred_to_excel_and_scoring_imports_no_torch(folder, tmp_path):
    def script(*arguments):
        result = subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    write_rows(tmp_path / "rows" / "lcc.jsonl", longbench_rows(4))
    printed = script(
        ROOT / "longbench/pred.py", "--model", folder, "--method", "snapkv", "--ratio", 4, "--data_dir", "rows"
    )
    assert "pred/tiny_snapkv_r4\n" in printed.stdout
    from_store = table(tmp_path)
    for path in [
        *tmp_path.glob("excel_log/*"),
        *tmp_path.glob("pred/*/result.json"),
        *tmp_path.glob("kv-eval-store/*"),
    ]:
        path.unlink()
    script(ROOT / "longbench/eval.py", "--model", "tiny_snapkv_r4")
    score = from_store["tiny_snapkv_r4"]["lcc"]["score"]
    assert json.loads((tmp_path / "pred/tiny_snapkv_r4/result.json").read_text()) == {"lcc": round(score, 2)}
    imported = {
        line.split("|")[-1].strip()
        for line in script("-X", "importtime", ROOT / "longbench/eval.py").stderr.splitlines()
    }
    assert "openpyxl" in imported
    assert not imported & {"torch", "transformers"}
    assert table(tmp_path) == from_store
    assert len(list(tmp_path.glob("excel_log/*.xlsx"))) == 2
    assert "--kv_cache_sizes" in script(ROOT / "scripts/benchmark/eval_longbench.py", "--help").stdout


def test_longbench_v2(data, folder, tmp_path):
    places = ["--model", folder, "--data_dir", data / "longbench-v2", "--output_dir", tmp_path]
    with engine_calls() as calls:
        kv_eval(
            "longbench", "--bench", "longbench-v2", *places, "--limit", 2, "--methods", "tova", "--max_new_tokens", 4
        )
    [(requests, _, options)] = calls
    assert (options["do_sample"], options["temperature"]) == (True, 0.1)
    assert byte_tokenizer().decode(requests[0].context.tolist()).endswith('(insert answer here)".[assistant]')
    assert [row["judge"] for row in read_rows(next(tmp_path.glob("pred_v2/*dense*/*.jsonl")))] == [False, False]
    assert next(iter(table(tmp_path, "longbench-v2").values()))["Overall"]["samples"] == 2


def test_infinitebench(folder, tmp_path):
    special = {
        "longbook_choice_eng": {"options": ["w", "x", "y", "z"], "answer": ["y"]},
        "code_debug": {"options": ["f", "g", "h", "i"], "answer": ["f"]},
        "code_run": {"input": "What is func_7(-2)?"},
        "math_find": {"input": "The largest number of the list is:"},
        "math_calc": {"answer": [[1, 4]]},
    }
    for task in INFINITEBENCH.tasks:
        row = {"id": 0, "context": "TEXT", "input": "Q?", "answer": ["5"], "options": []} | special.get(task, {})
        write_rows(tmp_path / f"{task}.jsonl", [row])
    arguments = ["longbench", "--bench", "infinitebench", "--model", folder, "--data_dir", str(tmp_path)]
    arguments += ["--output_dir", str(tmp_path), "--methods", "h2o"]
    assert main(arguments) == 2  # math_calc's 30,000 new tokens do not fit
    with engine_calls() as calls:
        kv_eval(*arguments, "--max_new_tokens", 3)
    prompts = [byte_tokenizer().decode(request.context.tolist()[1:]) for call in calls for request in call[0]]
    assert "What is the largest number in the following list?\n\nTEXT\n\nThe largest number of the list is:" in prompts
    assert any(
        prompt.startswith("There is a function called func_7 in") and "func_7(-2) is" in prompt for prompt in prompts
    )
    assert any("Options:\nA. f\nB. g\nC. h\nD. i\n\n" in prompt for prompt in prompts)
    [row] = read_rows(next(tmp_path.glob("pred_infinitebench/*h2o*/preds_longbook_choice_eng.jsonl")))
    assert row["ground_truth"] == ["y", "C"]
    before = table(tmp_path, "infinitebench")
    assert run_command(evaluate, ["--data_dir", str(tmp_path)]) == 0
    assert table(tmp_path, "infinitebench") == before


@pytest.mark.parametrize("task", ["hotpotqa", "trec"])
def test_an_unseen_question_cannot_change_what_is_kept(folder, engine, tmp_path, task):
    write_rows(
        tmp_path / f"{task}.jsonl", [longbench_rows(1, input=question)[0] for question in ("Who?", "And why so?")]
    )
    kept = {}
    for mode in ("seen", "unseen"):
        with engine_calls() as calls:
            kv_eval(
                "longbench", "--model", folder, "--data_dir", tmp_path, "--output_dir", tmp_path, "--question", mode
            )
        kept[mode] = engine.kept_positions(calls[0][0], ["snapkv:budget=60"])
        texts = [byte_tokenizer().decode(part.tolist()) for part in (calls[0][0][0].context, calls[0][0][0].tail)]
        assert "".join(texts).startswith("<s>[user]Answer" if task == "hotpotqa" else "<s>Please")
        assert texts[0].endswith(" 0.") == ("Who?" in texts[1]) == (mode == "unseen")
    assert kept["unseen"][0] == kept["unseen"][1]
    assert kept["seen"][0] != kept["seen"][1]
    paras = [row[2] for row in load_workbook(tmp_path / "excel_log/kv_longbench_results_summary.xlsx").active.values]
    assert {text.split("question=")[1].split()[0] for text in paras[1:]} == {"seen", "unseen"}


@pytest.mark.parametrize(("question", "rest"), [(95, "vwxyz"), (50, "qrstuvwxyz"), (4, "45678qrstuvwxyz")])
def test_the_question_is_found_after_truncation(question, rest):
    cut = Text("0123456789" + "-" * 80 + "qrstuvwxyz", question).without_middle(byte_tokenizer(), 20)
    assert cut.text == "012345678qrstuvwxyz"  # BOS took one place
    assert cut.text[cut.question :] == rest


def test_generation_stops_on_every_eos_of_the_model(tmp_path):
    model = tiny_model("llama")
    write_rows(tmp_path / "lcc.jsonl", longbench_rows(1))
    prompt = byte_tokenizer().encode(templates.V1["lcc"].format(**longbench_rows(1)[0]))
    free = stock_generation(model, prompt, max_new_tokens=64)
    model.generation_config.eos_token_id = [2, free[5]]
    model.save_pretrained(tmp_path / "two")
    byte_tokenizer().save_pretrained(tmp_path / "two")
    kv_eval(
        "longbench", "--model", tmp_path / "two", "--data_dir", tmp_path, "--output_dir", tmp_path, "--methods", "dense"
    )
    expected = byte_tokenizer().decode(free[: free.index(free[5]) + 1], skip_special_tokens=True)
    assert read_rows(tmp_path / "pred/two_dense/lcc.jsonl")[0]["pred"] == expected


def test_only_what_follows_thinking_is_scored():
    def answer(text, opened=False):
        outcome = outcome_of(text, thinking=opened)
        return outcome.output, outcome.unfinished

    assert answer("<think>Paris</think>\nRome") == answer("Paris</think>Rome", opened=True) == ("Rome", False)
    assert answer("<think>Paris") == answer("Paris", opened=True) == ("", True)
    assert answer("Paris") == ("Paris", False)


def test_thinking_is_off_unless_asked_for_and_unfinished_replies_are_counted(llama, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template += "{% if enable_thinking is not false %}<think>\n{% endif %}"
    llama.save_pretrained(tmp_path / "thinker")
    tokenizer.save_pretrained(tmp_path / "thinker")
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(2))
    arguments = ["longbench", "--model", tmp_path / "thinker", "--data_dir", tmp_path, "--output_dir", tmp_path]
    with engine_calls() as calls:
        kv_eval(*arguments, "--methods", "dense")
        kv_eval(*arguments, "--methods", "dense", "--thinking_tokens", 5)
    assert [call[2]["max_new_tokens"] for call in calls] == [32, 37]
    assert [row["flags"] for row in table(tmp_path).values()] == ["", "unfinished thinking: 2"]


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y') }}" + tokenizer.chat_template
    assert Text("Hi", 0).as_user_turn(tokenizer).text.startswith("2024")


def test_length_limits(folder, tmp_path):
    assert [official_max_length(LONGBENCH, 2**power) for power in range(12, 16)] == [3500, 7500, 15500, 31500]
    write_rows(tmp_path / "gov_report.jsonl", longbench_rows(1, length=6000))
    with engine_calls() as calls:
        places = ["--model", folder, "--data_dir", tmp_path, "--output_dir", tmp_path]
        kv_eval("longbench", *places, "--methods", "dense", "--max_length", 2000, "--max_new_tokens", 100)
    assert 1940 < len(calls[0][0][0].context) <= 2048 - 100


def test_data_comes_from_the_hubs_archive(folder, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/qasper.jsonl", "\n".join(map(json.dumps, longbench_rows(3))))
    asked = []
    download = lambda *names, repo_type, revision: asked.append((*names, repo_type)) or str(tmp_path / "data.zip")  # noqa: E731
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    kv_eval("longbench", "--model", folder, "--tasks", " Qasper", "--output_dir", tmp_path, "--max_new_tokens", 2)
    assert asked == [("THUDM/LongBench", "data.zip", "dataset")]
    assert next(iter(table(tmp_path).values()))["qasper"]["samples"] == 3


GOOD = json.dumps(longbench_rows(1)[0]).encode()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (GOOD + b"\n\n{broken\n", [], "qasper.jsonl, line 3 is not valid JSON"),
        (GOOD + b'\n{"input": "", "answers": ["a"]}', [], "qasper.jsonl, line 2: field 'context' is missing"),
        (GOOD.replace(b'["north", "e", "x"]', b'"north"'), [], "line 1: field 'answers' should be list"),
        (GOOD.decode().encode("utf-16"), [], "line 1 is not UTF-8"),
        (b"\n", [], "qasper.jsonl has no rows"),
        (GOOD, ["--tasks", "qasper,lcc"], "has no lcc.jsonl"),
        (GOOD, ["--tasks", "qaspr"], "Did you mean 'qasper'"),
        (GOOD, ["--ratios", "0.5"], "4 means 4:1"),
        (GOOD, ["--methods", "snap"], "Unknown method 'snap'"),
    ],
    ids=range(9),
)
def test_bad_input_is_named_before_the_model_loads(tmp_path, capsys, monkeypatch, content, flags, message):
    monkeypatch.setattr(Engine, "__init__", lambda *_, **__: pytest.fail("the model was loaded"))
    (tmp_path / "qasper.jsonl").write_bytes(content)
    assert main(["longbench", "--data_dir", str(tmp_path), "--output_dir", str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_others_predictions_as_people_save_them(tmp_path):
    rows = [{"pred": "red\u2028hat", "answers": ["red hat"], "extra": 1}, {"pred": "no", "answers": ["yes"]}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    write_rows(tmp_path / "pred/clean/qasper.jsonl", rows)
    write_rows(tmp_path / "pred/clean/hotpotqa.jsonl", rows[:1])
    (tmp_path / "pred/=1+1 模型").mkdir()
    (tmp_path / "pred/=1+1 模型/qasper.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert run_command(evaluate, ["--data_dir", str(tmp_path)]) == 0
    detailed, summary = (
        list(load_workbook(tmp_path / f"excel_log/kv_longbench_results_{kind}.xlsx").active.values)
        for kind in ("detailed", "summary")
    )
    assert detailed == [
        ("model", "method", "paras", "qasper", "hotpotqa", "flags"),
        ("=1+1 模型", None, None, 50, None, "missing: hotpotqa; unofficial sample counts"),
        ("clean", None, None, 50, 100, "unofficial sample counts"),
    ]
    assert [row[summary[0].index("All")] for row in summary[1:]] == [50, 75]
