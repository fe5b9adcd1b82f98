import functools
import http.server
import json
import re
import subprocess
import sys
import threading
from collections import Counter

import lm_eval
import pytest
from openpyxl import load_workbook
from running import PROSE, engine_calls, kv_eval, read_rows, table, write_rows
from tiny import stock_generation, trained_tokenizer
from transformers import AutoTokenizer

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.cli import main, run_command
from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.statistics import summarise
from kv_lm_eval.runs.study import Experiment, Outcome, Study
from kv_lm_eval.suites.contract import byte_tokenizer
from ruler_tasks import commands, corpora
from ruler_tasks.corpora import Corpora
from ruler_tasks.counting import TokenCounter
from ruler_tasks.fitting import Samples
from ruler_tasks.generators import GENERATORS, NOISE
from ruler_tasks.scoring import LENGTHS, RULER, effective_length

SENTENCES = re.findall(r"\S.*?\.", PROSE.read_text())


def squad():
    paragraphs = [
        {"context": text, "qas": [{"question": f"Q{at}?", "is_impossible": at == 1, "answers": [{"text": text[:9]}]}]}
        for at, text in enumerate(SENTENCES)
    ]
    return {"data": [{"paragraphs": paragraphs[:20]}, {"paragraphs": paragraphs[20:]}]}


@pytest.fixture(scope="module")
def corpus_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    (folder / "prose.txt").write_text(PROSE.read_text())
    (folder / "squad.json").write_text(json.dumps(squad()))
    hotpot = [
        {
            "question": f"Q{row}?",
            "answer": "yes",
            "context": [[f"T{row}-{at}", SENTENCES[at : at + 2]] for at in range(10)],
        }
        for row in range(30)
    ]
    (folder / "hotpotqa.json").write_text(json.dumps(hotpot))
    return folder


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def rows(task, length, tokenizer, corpus_dir=None, seed=42, count=6):
    return list(Samples(task, length, seed, TokenCounter(tokenizer), Corpora(corpus_dir, "untrained")).rows(count))


def solve(task, text):
    """The answers, from the input alone."""
    if task.startswith("niah"):
        keys = re.split(", and |, ", re.search(r"\nWhat .* for (.*) mentioned", text)[1])
        return [value for key in keys for value in re.findall(rf"for {re.escape(key)} is: (\S+)\.", text)]
    body = text[text.rindex({"vt": "Memorize and", "cwe": "most often.\n", "fwe": "coded words. "}[task]) :]
    if task == "vt":
        found = [re.search(r"assigned the value (\d+)", body)[1]]
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", body):
            found += [name] * (source in found)
        return found[1:]
    if task == "cwe":
        return [word for word, _ in Counter(re.split(r" ?\d+\. ", body.split("\n")[1])[1:]).most_common(10)]
    return [word for word, _ in Counter(re.findall(r"\b[a-z]{6}\b", body.split("\n")[0])).most_common(3)]


@pytest.mark.real_model
@pytest.mark.parametrize("length", [2048, 4096, 16384])
@pytest.mark.parametrize("task", GENERATORS)
def test_samples_fit_fill_and_can_be_solved(task, length, tokenizer, corpus_dir):
    found = rows(task, length, tokenizer, corpus_dir)
    assert (
        found[:3]
        == rows(task, length, tokenizer, corpus_dir, count=3)
        != rows(task, length, tokenizer, corpus_dir, 7, 3)
    )
    assert len({row["input"] for row in found}) == len(found)
    # One step, in tokens: 25 lines, 500 words or 10 documents.
    step = {"niah_multikey_3": 25 * 85, "qa_2": 10 * 50}.get(task, 700 if task.startswith("niah") else 0)
    for row in found:
        used = len(tokenizer.encode(row["input"] + row["answer_prefix"])) + GENERATORS[task].new_tokens
        assert used == row["length"] <= length
        assert length < 4096 or used >= min(0.9 * length, length - step)
        assert row["input"].endswith("<|im_start|>assistant\n")
        if not task.startswith("qa"):
            assert sorted(solve(task, row["input"])) == sorted(row["outputs"])
        if task.startswith("niah"):
            before = row["input"][: row["input"].index(row["outputs"][0])]
            assert row["token_position_answer"] == len(tokenizer.encode(before))


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece", "across words"])
def test_lengths_are_exact_for_any_tokenizer(kind, corpus_dir):
    tokenizer = trained_tokenizer(kind, PROSE.read_text() + NOISE)
    for task in ("niah_single_2", "vt", "qa_2"):
        for row in rows(task, 3000, tokenizer, corpus_dir, count=2):
            assert (
                row["length"]
                == len(tokenizer.encode(row["input"] + row["answer_prefix"])) + GENERATORS[task].new_tokens
            )


def test_the_official_wording():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    [row] = rows("niah_single_1", 1000, tokenizer, count=1)
    key = re.search("for (.*) is:", row["input"])[1]
    assert row["input"].startswith(
        "A special magic number is hidden within the following text. Make sure to memorize it. I will quiz you about "
        "the number afterwards.\n"
    )
    assert f"One of the special magic numbers for {key} is: {row['outputs'][0]}.\n" in row["input"]
    assert row["input"].endswith(f"\nWhat is the special magic number for {key} mentioned in the provided text?")
    assert row["answer_prefix"] == f" The special magic number for {key} mentioned in the provided text is"


def test_qa_takes_answerable_questions_in_order_with_their_own_documents(corpus_dir):
    found = rows("qa_1", 1200, byte_tokenizer(), corpus_dir, count=3)
    for row, at in zip(found, (0, 2, 3), strict=True):
        assert f"Question: Q{at}?" in row["input"]
        assert SENTENCES[at] in row["input"]
        assert not any(text in row["input"] for text in SENTENCES[20:])  # the same article comes first


def test_a_length_too_short_fails_and_names_the_task(corpus_dir):
    with pytest.raises(UsageError, match="qa_2 does not fit length 256"):
        rows("qa_2", 256, byte_tokenizer(), corpus_dir)


def test_a_missing_corpus_says_how_to_supply_it(tmp_path, corpus_dir, capsys, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr("nltk.download", lambda *_, **__: False)
    for task, folder, remedy in [
        ("qa_1", tmp_path, "Add it as squad.json"),
        ("niah_single_2", tmp_path, "PaulGrahamEssays.json"),
        ("niah_single_2", corpus_dir, "--sentence_splitter untrained"),
    ]:
        assert run_command(commands.generate, ["--tasks", task, "--data_dir", str(folder)]) == 2
        assert remedy in capsys.readouterr().err


def test_a_corpus_is_downloaded_once(tmp_path, corpus_dir, monkeypatch):
    served = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            served.append(self.command)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=corpus_dir)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(corpora, "SQUAD_URL", f"http://127.0.0.1:{server.server_port}/squad.json")
        monkeypatch.setattr("datasets.config.DOWNLOADED_DATASETS_PATH", tmp_path)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
        first = Corpora().squad
        server.shutdown()
    assert "GET" in served
    assert first == Corpora().squad == Corpora(corpus_dir).squad


def test_the_three_steps_equal_the_one_command(folder, llama, corpus_dir, tmp_path, capsys):
    def step(*arguments):
        subprocess.run([sys.executable, "-m", "ruler_tasks", *map(str, arguments)], cwd=tmp_path, check=True)

    chosen = [
        "--model",
        folder,
        "--tasks",
        "niah_single_2,vt,fwe",
        "--context_lengths",
        "1500,2048",
        "--num_samples",
        2,
    ]
    chosen += ["--data_dir", corpus_dir, "--sentence_splitter", "untrained"]
    step("generate", *chosen, "--output_dir", "D")
    assert run_command(commands.generate, [*map(str, chosen), "--output_dir", str(tmp_path / "again")]) == 0
    path = "2048/vt/validation.jsonl"
    assert (tmp_path / "D" / path).read_bytes() == (tmp_path / "again" / path).read_bytes()
    step("predict", "--model", folder, "--method", "snapkv", "--ratio", 4, "--data_dir", "D", "--output_dir", "P")
    for summary in tmp_path.glob("P/**/summary.csv"):
        summary.unlink()
    step("score", "--data_dir", "P")
    kv_eval("ruler", *chosen, "--methods", "snapkv", "--output_dir", tmp_path / "one")
    assert "Not official: haystack of prose.txt; untrained sentence splitter." in capsys.readouterr().out
    assert table(tmp_path / "one", "ruler") == table(tmp_path / "P", "ruler")

    lines = (tmp_path / "P/pred_ruler/tiny_snapkv_r4/2048/summary.csv").read_text().splitlines()
    assert lines[:2] == ["0,1,2,3", "Tasks,niah_single_2,vt,fwe"]
    sample, predicted = (
        read_rows(tmp_path / name)[1] for name in (f"D/{path}", "P/pred_ruler/tiny_dense/2048/vt.jsonl")
    )
    ids = byte_tokenizer().encode(sample["input"] + sample["answer_prefix"], add_special_tokens=False)
    assert predicted["pred"] == byte_tokenizer().decode(
        stock_generation(llama, ids, max_new_tokens=30), skip_special_tokens=True
    )
    assert set(predicted) == {"index", "pred", "input", "outputs", "others", "truncation", "length"}
    assert (tmp_path / "one/plots/ruler_tiny_by_length.png").is_file()
    assert "wAvg (inc)" in next(load_workbook(tmp_path / "one/excel_log/kv_ruler_results_summary.xlsx").active.values)


def test_an_unseen_question_is_fed_after_compression(folder, tmp_path):
    with engine_calls() as calls:
        sizes = ["--context_lengths", 2048, "--num_samples", 1, "--methods", "dense", "--question", "unseen"]
        kv_eval("ruler", "--model", folder, "--tasks", "niah_single_1,fwe", *sizes, "--output_dir", tmp_path)
    tails = [byte_tokenizer().decode(call[0][0].tail.tolist()) for call in calls]
    assert [tail.split()[0] for tail in tails] == ["What", "Question:"]


def test_a_length_beyond_the_model_is_never_scored(folder, tmp_path, capsys):
    assert (
        main(
            [
                "ruler",
                "--model",
                folder,
                "--tasks",
                "vt",
                "--context_lengths",
                "2048,4096",
                "--output_dir",
                str(tmp_path),
            ]
        )
        == 2
    )
    assert "has 2048 positions, so it cannot run at [4096]" in capsys.readouterr().err
    write_rows(tmp_path / "1024/vt/validation.jsonl", [{"input": "x" * 3000, "outputs": ["x"], "length": 900}])
    assert (
        run_command(commands.predict, ["--model", folder, "--data_dir", str(tmp_path), "--output_dir", str(tmp_path)])
        == 2
    )
    assert not list(tmp_path.glob("kv-eval-store/*"))


def test_samples_made_for_another_model_are_refused(folder, tmp_path, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "other")
    sizes = ["--tasks", "fwe", "--context_lengths", "1024", "--num_samples", "1", "--output_dir", str(tmp_path)]
    assert run_command(commands.generate, ["--model", str(tmp_path / "other"), *sizes]) == 0
    assert (
        run_command(commands.predict, ["--model", folder, "--data_dir", str(tmp_path), "--output_dir", str(tmp_path)])
        == 2
    )
    assert "another tokenizer or chat template" in capsys.readouterr().err


def test_metrics():
    reference = {"outputs": ["Alpha", "beta", "x y"]}
    assert RULER.score("vt@4096", " ALPHA\tx\ty", reference, {}) == pytest.approx(1 / 3)
    assert RULER.score("qa_1@4096", " ALPHA", reference, {}) == 1


def test_nvidias_published_scores(data, tmp_path):
    assert run_command(commands.score, ["--data_dir", str(data / "ruler-scores"), "--output_dir", str(tmp_path)]) == 0
    for length, score in [(4096, "58.4"), (8192, "55.0")]:
        written = (tmp_path / f"mistral-7b-instruct-v0.2/{length}/summary-qa_2.csv").read_text()
        assert written == f"0,1\nTasks,qa_2\nScore,{score}\nNulls,0/500\n"


def test_the_leaderboards_averages_and_effective_length():
    scores = dict(zip(LENGTHS, [95.5, 93.8, 91.6, 87.4, 84.7, 77.0], strict=True))
    outcomes = {(f"{task}@{at}", 0): Outcome("", score=scores[at] / 100) for task in GENERATORS for at in LENGTHS}
    experiment = Experiment("llama", outcomes=outcomes)
    summary = summarise(
        Study(RULER, "m", "m", references={task: [{}] for task, _ in outcomes}, experiments=[experiment])
    )
    assert [round(summary.cells["llama"][name].score, 1) for name in ("Avg", "wAvg (inc)", "wAvg (dec)")] == [
        88.3,
        85.4,
        91.3,
    ]
    assert summary.remarks(experiment) == {"effective length": "32K"}
    del outcomes["vt@4096", 0]
    assert summarise(summary.study).remarks(experiment) == {"effective length": None}
    assert [effective_length({4096: first, 8192: 90}) for first in (80, 90)] == ["<4K", ">=8K"]


def test_lm_evals_own_task_runs_on_our_model(folder, monkeypatch):
    monkeypatch.setattr("nltk.download", lambda *_, **__: False)  # it asks at import, and this task does not need it
    results = lm_eval.simple_evaluate(
        "hf-kvcompressed",
        {"pretrained": folder, "method": "snapkv", "ratio": 4},
        tasks=["niah_single_1"],
        limit=2,
        metadata={"max_seq_lengths": [1024]},
    )
    measured = results["config"]["kv_compression"]["measured"]
    assert (measured["requests"], round(measured["kept_fraction"], 2)) == (2, 0.25)
