"""The zero-shot, summarisation and efficiency suites, and sweep files."""

import csv
import json

import lm_eval
import pytest
import torch
from lm_eval.tasks import TaskManager
from openpyxl import load_workbook
from running import PROSE, engine_calls, kv_eval, longbench_rows, table, write_rows
from tiny import stock_generation

from kv_lm_eval import Engine
from kv_lm_eval.cli import main
from kv_lm_eval.engine import decoding, dispatch
from kv_lm_eval.engine.loading import models
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.suites import evaluator
from kv_lm_eval.suites.contract import byte_tokenizer

SENTENCES = [text for text in PROSE.read_text().split(". ") if text]


@pytest.fixture
def own_tasks(tmp_path, monkeypatch):
    """Tasks of each output type, and a group. Leaving out lm-eval's own saves indexing them."""
    rows = [{"text": text, "label": at % 2, "reply": "a"} for at, text in enumerate(SENTENCES[:14])]
    write_rows(tmp_path / "rows.jsonl", rows)
    write_rows(tmp_path / "few.jsonl", rows[:4])
    data = {"dataset_path": "json", "test_split": "train", "fewshot_split": "train", "doc_to_text": "text"}
    data["dataset_kwargs"] = {"data_files": str(tmp_path / "rows.jsonl")}
    choice = data | {"output_type": "multiple_choice", "doc_to_choice": ["e", "no"], "doc_to_target": "label"}
    tasks = {
        "choice": choice | {"metric_list": [{"metric": name} for name in ("acc", "acc_norm", "f1")]},
        "small": choice | {"dataset_kwargs": {"data_files": str(tmp_path / "few.jsonl")}},
        "large": choice | {"doc_to_choice": ["o", "t"]},
        "rolling": data
        | {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0},
        "reply": data
        | {"output_type": "generate_until", "doc_to_target": "reply", "generation_kwargs": {"max_gen_toks": 3}},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | task))
    group = {"group": "both", "task": ["small", "large"], "aggregate_metric_list": [{"metric": "acc_norm"}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    monkeypatch.setattr(evaluator, "TaskManager", lambda **options: TaskManager(include_defaults=False, **options))
    return tmp_path


@pytest.mark.parametrize("chat", [False, True])
def test_a_sweep_equals_separate_lm_eval_runs(folder, own_tasks, chat):
    names = ["choice", "both", "rolling", "reply"]
    arguments = [
        "zeroshot",
        "--model",
        folder,
        "--tasks",
        ",".join(names),
        "--include_path",
        own_tasks,
        "--num_fewshot",
        2,
    ]
    arguments += ["--methods", "h2o,random", "--output_dir", own_tasks / "out", *["--apply_chat_template"] * chat]
    with engine_calls("score") as calls:
        kv_eval(*arguments)
        assert [len(settings) for _, settings, _ in calls] == [3, 3]  # choices, and rolling windows
        kv_eval(*arguments)
        assert len(calls) == 2
    for method, row in zip(
        ["dense", "h2o:ratio=4", "random:ratio=4"], table(own_tasks / "out", "zeroshot").values(), strict=True
    ):
        manager = TaskManager(include_path=str(own_tasks), include_defaults=False)
        model = KVCompressedLM(folder, method=method)
        model.get_model_info = dict  # it asks the hub
        alone = lm_eval.simple_evaluate(
            model, tasks=names, task_manager=manager, num_fewshot=2, apply_chat_template=chat, bootstrap_iters=0
        )["results"]
        expected = {
            "choice acc": 100 * alone["choice"]["acc,none"],
            "choice": 100 * alone["choice"]["acc_norm,none"],
            "choice f1": alone["choice"]["f1,none"],
            "both": 100 * alone["both"]["acc_norm,none"],
            "rolling word_perplexity": alone["rolling"]["word_perplexity,none"],
            "rolling bits_per_byte": alone["rolling"]["bits_per_byte,none"],
            "reply": 100 * alone["reply"]["exact_match,none"],
        }
        assert {name: row[name]["score"] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert row["Mean"]["score"] == pytest.approx((expected["choice"] + expected["both"] + expected["reply"]) / 3)
        assert row["choice f1"]["interval"] == ([0, 0] if method == "dense" else None)
        assert row["choice acc"]["interval"] is not None


def test_a_changed_tokenizer_or_generation_config_is_not_served_old_results(llama, own_tasks):
    tokenizer, path = byte_tokenizer(), own_tasks / "model"
    llama.save_pretrained(path)
    arguments = [
        "zeroshot",
        "--model",
        path,
        "--tasks",
        "reply",
        "--include_path",
        own_tasks,
        "--output_dir",
        own_tasks,
    ]
    with engine_calls() as calls:
        for change in (None, "bos", "penalty", None):
            if change == "bos":
                tokenizer.add_bos_token = False
            if change == "penalty":
                (path / "generation_config.json").write_text('{"repetition_penalty": 2.0}')
            tokenizer.save_pretrained(path)
            kv_eval(*arguments, "--methods", "dense", "--limit", 1)
    assert len(calls) == 3


def test_more_documents_reuse_the_stored_answers(folder, own_tasks):
    arguments = [
        "zeroshot",
        "--model",
        folder,
        "--tasks",
        "large",
        "--include_path",
        own_tasks,
        "--output_dir",
        own_tasks,
    ]
    with engine_calls("score") as calls:
        kv_eval(*arguments, "--methods", "tova", "--limit", 4)
        kv_eval(*arguments, "--methods", "tova,mean", "--limit", 10)
    assert [(len(requests), len(settings)) for requests, settings, _ in calls] == [(8, 2), (8, 1), (12, 3)]
    assert [row["flags"] for row in table(own_tasks, "zeroshot").values()] == [""] * 3


@pytest.mark.parametrize("dataset", ["xsum", "cnn_dailymail", "gov_report"])
def test_summaries(folder, llama, tmp_path, dataset):
    text, summary = PROSE.read_text(), "e o t a"
    fields = {
        "document": text,
        "summary": summary,
        "article": text,
        "highlights": summary,
        "context": text,
        "answers": [summary],
    }
    write_rows(tmp_path / f"{dataset}.jsonl", [fields, {name: value[:90] for name, value in fields.items()}])
    arguments = ["--model", folder, "--dataset", dataset, "--data_dir", tmp_path, "--output_dir", tmp_path]
    with engine_calls() as calls:
        kv_eval(
            "summarize",
            *arguments,
            "--methods",
            "h2o",
            "--ratios",
            "1.25,2,5",
            "--max_new_tokens",
            8,
            "--timed_samples",
            1,
        )
    prompt = calls[0][0][0].context.tolist()
    assert len(prompt) == {"xsum": 512, "cnn_dailymail": 1024, "gov_report": 2040}[dataset]
    assert byte_tokenizer().decode(prompt).endswith("\n\nSummary:")
    assert {len(settings) for _, settings, _ in calls[1:]} == {1}  # timed alone
    dense = table(tmp_path, "summarize")[next(iter(table(tmp_path, "summarize")))]
    assert dense["tokens/s"]["score"] == pytest.approx(
        len(stock_generation(llama, prompt, max_new_tokens=8)) / dense["seconds"]["score"]
    )
    assert dense["seconds"]["size"] == 1  # its place in the plot
    with next(tmp_path.glob("tables/*_samples.csv")).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 8
    assert {"ROUGE-Lsum", "cache MiB", "seconds"} <= set(rows[0])
    assert list(tmp_path.glob("plots/summarize_*.png"))


def test_rouge_is_unstemmed():
    from kv_lm_eval.suites.summarize import SUMMARIZE

    assert SUMMARIZE.score("summaries", "the cats sat", {"summary": "the cat sat"}, {}) == pytest.approx(
        [2 / 3, 0, 2 / 3, 2 / 3]
    )


def test_efficiency_times_each_cell_alone_and_goes_on_after_running_out_of_memory(folder, tmp_path, monkeypatch):
    batches, prefill = [], decoding.prefill

    def limited(runtime, batch):
        batches.append((len(batch), {len(job.variants) for job in batch}))
        if (len(batch), len(batch[0].context.tokens)) == (3, 199) and batch[0].variants[0].dense:
            raise torch.OutOfMemoryError
        return prefill(runtime, batch)

    for module in (decoding, dispatch):
        monkeypatch.setattr(module, "prefill", limited)
    sizes = [
        "--context_lengths",
        "101,200",
        "--batch_sizes",
        "1,3",
        "--num_warmup",
        1,
        "--num_trials",
        2,
        "--max_new_tokens",
        3,
    ]
    kv_eval(
        "efficiency",
        "--model_name",
        folder,
        "--methods",
        "snapkv",
        *sizes,
        "--output_dir",
        tmp_path,
        "--output_file",
        tmp_path / "F.json",
    )
    [study] = json.loads((tmp_path / "F.json").read_text())["studies"]
    rows = {(row["setting"], row["length"], row["batch"]): row for row in study["table"]}
    assert len(rows) == 12
    assert [key for key, row in rows.items() if row["flags"]] == [("dense", 200, 3)]
    assert [rows[name, 101, 3]["cache GB"] for name in ("stock", "dense", "snapkv ratio=4")] == [
        3 * n * 384 / 1e9 for n in (100, 100, 25)
    ]
    assert batches.count((3, {1})) == 3 * 3 + 1
    for row in (row for row in rows.values() if not row["flags"]):
        assert 0 < row["prefill, ms"] <= row["first token, ms"]
        assert min(row["decode tokens/s"], row["peak GB"]) > 0
    assert study["provenance"]["tasks"]["101x1"]["options"]["hardware"]["precision"] == "float32"
    monkeypatch.undo()
    with engine_calls() as calls:
        kv_eval("efficiency", "--model", folder, "--methods", "snapkv", *sizes, "--output_dir", tmp_path)
    assert len(calls) == 3
    assert "out of memory" not in (tmp_path / "tables/efficiency_summary.csv").read_text()


@pytest.fixture
def sweep(folder, own_tasks):
    write_rows(own_tasks / "rows" / "qasper.jsonl", longbench_rows(3))
    (own_tasks / "sweep.yaml.txt").write_text(f"""
model: {folder}
methods: [h2o, "snapkv:kernel=3"]
ratios: [2, 4]
output_dir: out
suites:
  - {{suite: perplexity, dataset: {PROSE}, seq_length: 64}}
  - {{suite: zeroshot, tasks: [large], include_path: ., apply_chat_template: true}}
  - {{suite: longbench, data_dir: rows, budgets: 16, max_new_tokens: 2}}
""")
    return own_tasks / "sweep.yaml.txt"


def test_a_sweep_file_loads_the_model_once_and_writes_one_workbook(sweep, monkeypatch, capsys):
    loads, load = [], models.load_model
    monkeypatch.setattr(models, "load_model", lambda *names: loads.append(names) or load(*names))
    kv_eval("run", sweep, "--limit", 2, "--dry_run")
    assert [line.split()[::5] for line in capsys.readouterr().out.splitlines() if "qasper" in line] == [
        ["longbench", "0"]
    ]
    assert not (sweep.parent / "out").exists()
    kv_eval("run", sweep, "--limit", 2)
    assert len(loads) == 2
    workbook = load_workbook(sweep.parent / "out/excel_log/kv_all_results.xlsx")
    assert {name: workbook[name].max_row - 1 for name in ("perplexity", "zeroshot", "longbench")} == {
        "perplexity": 5,
        "zeroshot": 5,
        "longbench": 3,
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("data_dir: rows", "data_dir: nowhere", "nowhere is not a folder"),
        ("budgets: 16", "budgets: 16, max_length: 9000", "exceeds the model's 2048"),
        ("budgets: 16", "budgets: none", "suite 3 (longbench)"),
        ("seq_length", "seq_lenght", "Did you mean 'seq_length'"),
        ("suite: zeroshot", "suite: zero-shot", "Did you mean 'zeroshot'"),
        ("tasks: [large]", "tasks: [larg]", "Did you mean 'large'"),
        ("ratios:", "ratos:", "none of its suites takes ratos"),
        ("seq_length: 64", "model: other", "at the top of the file"),
        ("ratios:", "dry_run: true\nratios:", "none of its suites takes dry_run"),
        ("suites:", "suites: [", "not valid YAML"),
    ],
)
def test_a_bad_sweep_file_fails_before_any_work(sweep, capsys, monkeypatch, old, new, message):
    sweep.write_text(sweep.read_text().replace(old, new))
    monkeypatch.setattr(Engine, "score", lambda *_, **__: pytest.fail("work was done"))
    assert main(["run", str(sweep)]) == 2
    assert message in capsys.readouterr().err
