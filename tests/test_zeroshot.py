"""What `kv-eval zeroshot` makes of lm-eval's metrics, prompts and code."""

import json
import sys

import numpy as np
import pytest
from lm_eval.tasks import TaskManager
from running import PROSE, engine_calls, kv_eval, stored, write_rows

from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.suites import evaluator

SENTENCES = [text for text in PROSE.read_text().split(". ") if text]
GENERATION = "output_type: generate_until\ndoc_to_target: text\ngeneration_kwargs: {max_gen_toks: 4, until: []}\n"
CHOICE = "output_type: multiple_choice\ndoc_to_choice: [e, t, o]\ndoc_to_target: label\n"


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    """Runs one task, from its rows and the rest of its YAML. Gives the study that the run reported."""
    monkeypatch.setattr(evaluator, "TaskManager", lambda **options: TaskManager(include_defaults=False, **options))

    def run(rows, config, *flags):
        write_rows(tmp_path / "rows.jsonl", rows)
        data = f"dataset_path: json\ndataset_kwargs: {{data_files: {tmp_path / 'rows.jsonl'}}}\ntest_split: train\n"
        (tmp_path / "own.yaml").write_text(f"task: own\ndoc_to_text: text\n{data}{config}")
        places = "--include_path", tmp_path, "--output_dir", tmp_path, "--output_file", tmp_path / "run.json"
        kv_eval("zeroshot", "--model", folder, "--tasks", "own", "--methods", "h2o:budget=4", *places, *flags)
        return json.loads((tmp_path / "run.json").read_text())["studies"][0]

    monkeypatch.setattr("kv_lm_eval.suites.session.report_store", lambda *_: None)  # workbooks and plots are slow
    return run


def headlines(study):
    return [each["columns"][study["headline"]] for each in study["experiments"]]


# The first reply to a document is dense's. It scores 1, and any other 0.
AS_DENSE = """
first = {}
def matches(doc, results):
    return float(first.setdefault(doc["text"], results[0]) == results[0])
def longbench(doc, results):
    return dict.fromkeys(["score", "qa_f1_score"], matches(doc, results))
def ruler(doc, results):
    return {"4096": matches(doc, results), "8192": -1.0}
def unknown(doc, results):
    return {"score": matches(doc, results)}
"""


@pytest.mark.parametrize(
    ("function", "metrics", "scores", "verdict"),
    [
        ("longbench", ["score", "qa_f1_score"], [100, 0], "none"),
        ("ruler", ["4096", "8192"], [100, 0], "none"),
        ("unknown", ["score"], [1, 0], "unknown (the metric has no known scale)"),
    ],
)
def test_a_metric_that_falls_from_1_to_0_is_not_within_1(run, tmp_path, function, metrics, scores, verdict):
    (tmp_path / "scoring.py").write_text(AS_DENSE)
    aggregation = "!function lm_eval.tasks.ruler.common_utils.aggregate_metrics" if function == "ruler" else "mean"
    config = f"{GENERATION}process_results: !function scoring.{function}\nmetric_list:\n"
    config += "".join(
        f"- {{metric: '{name}', aggregation: {aggregation}, higher_is_better: true}}\n" for name in metrics
    )
    study = run([{"text": text} for text in SENTENCES[:4]], config)
    assert [cell["score"] for cell in headlines(study)] == scores
    assert study["tolerance"][0]["highest within"] == verdict


def test_identical_is_the_share_of_equal_likeliest_choices(run, folder):
    rows = [{"text": text, "label": 0} for text in SENTENCES[:12]]
    metrics = "metric_list: [{metric: acc}, {metric: acc_mutual_info}, {metric: brier_score}]"
    study = run(rows, CHOICE + metrics, "--methods", "h2o:ratio=1.2")
    likeliest = []
    for method in ("dense", "h2o:ratio=1.2"):
        model = KVCompressedLM(folder, method=method)
        pairs = [(None, *model._encode_pair(row["text"], f" {choice}")) for row in rows for choice in "eto"]
        likeliest.append(np.array(model._loglikelihood_tokens(pairs))[:, 0].reshape(-1, 3).argmax(1))
    agreed = np.mean(likeliest[0] == likeliest[1])
    assert 0 < agreed < 1
    assert [cell["identical"] for cell in headlines(study)] == [1, agreed]


@pytest.mark.parametrize(("kind", "identical"), [("loglikelihood", 1), ("loglikelihood_rolling", None)])
def test_a_likelihood_is_no_answer_and_perplexity_has_a_verdict(run, kind, identical):
    rows = [{"text": text, "end": " x"} for text in SENTENCES[:6]]
    target = "end" if kind == "loglikelihood" else "text"
    study = run(rows, f"output_type: {kind}\ndoc_to_target: {target}\n", "--tolerance", "1e300")
    assert headlines(study)[1]["identical"] == identical
    assert study["tolerance"][0]["highest within"] == "budget=4"


@pytest.mark.parametrize(("config", "fits"), [(CHOICE, 2046), (GENERATION, 2043)])
def test_truncated_documents_are_counted_and_flagged(run, config, fits):
    rows = [{"text": "x" * length, "label": 0} for length in (20, fits, fits + 1, 4096)]
    with engine_calls("score" if config == CHOICE else "generate") as calls:
        study = run(rows, config)
    without_bos = {request.context[0] != 1 for request in calls[0][0] if len(request.context) == fits + 1}
    assert without_bos == {False, True}  # `fits` is the very limit
    assert study["provenance"]["tasks"]["own"]["truncated"] == 2
    assert [each["flags"] for each in study["experiments"]] == ["truncated: 2"] * 2


def test_results_are_keyed_by_the_tasks_code_as_it_was_loaded(run, tmp_path, monkeypatch):
    def write(helper, own):
        (tmp_path / "task_helper.py").write_text(f"def value():\n    return {helper}\n")
        code = f"import task_helper\nOWN = {own}\ndef score(doc, results):\n"
        (tmp_path / "scoring.py").write_text(code + "    return {'acc': OWN + task_helper.value()}\n")

    def score():
        sys.modules.pop("task_helper", None)  # as in a new process
        config = CHOICE + "process_results: !function scoring.score\nmetric_list: [{metric: acc}]"
        return headlines(run([{"text": "Some text", "label": 0}], config, "--methods", "dense"))[0]["score"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with engine_calls("score") as calls:
        for helper, own in [(0, 0), (0.5, 0), (0.5, 0.25)]:
            write(helper, own)
            assert score() == 100 * (helper + own)
        assert score() == 75 and len(stored(tmp_path, "result")) == 3

        write(0.125, 0)
        tasks = evaluator.Evaluator.tasks
        with monkeypatch.context() as saved_after_loading:
            saved_after_loading.setattr(evaluator.Evaluator, "tasks", lambda self: write(1, 0) or tasks(self))
            assert score() == 12.5
        assert score() == 100
    assert len(calls) == 1  # the model's answers stay good
