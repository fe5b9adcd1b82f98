import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from kv_lm_eval.cli import run_command
from longbench import metrics, templates
from longbench.commands import evaluate
from longbench.infinite import INFINITEBENCH
from longbench.v1 import LONGBENCH
from longbench.v2 import chosen_letter


def test_the_prompts_are_the_official_ones():
    assert hashlib.sha256(json.dumps(templates.V1, sort_keys=True).encode()).hexdigest().startswith("bb89f011861ff65f")


@pytest.mark.parametrize(
    ("metric", "prediction", "answer", "score"),
    [
        (metrics.f1, "The Eiffel-Tower, in Paris.", "Paris", 0.5),
        (metrics.f1, "", "the", 0),
        (metrics.f1_zh, "北京是首都。", "北京", 0.5),
        (metrics.rouge_l, "a a a b", "a b", 1),
        (metrics.rouge_l, "a b. ", "a b.", 0.8),
        (metrics.rouge_l, "the cat sat. The dog ran.", "the cat ran. the dog sat.", 0.9091),
        (metrics.rouge_l, "...", "a", 0),
        (metrics.rouge_l, "", "a", 0),
        (metrics.rouge_l, "a " + "x " * 5000, "a b", 0.5),
        (metrics.count, "7 of 30", "7", 0.5),
        (metrics.count, "07", "7", 0),
        (metrics.retrieval, "段落12", "段落12", 1),
        (metrics.code_similarity, "tide", "diet", 0.25),
        (metrics.code_similarity, "\n```py\n# note\n  x = 1\ny", "  x = 1", 1),
        (metrics.code_similarity, "# only a note", "x", 0),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_metric(metric, prediction, answer, score):
    assert metric(prediction, answer) == pytest.approx(score, abs=1e-4)


def test_classification_skips_the_class_after_a_dropped_one():
    assert metrics.classification("abc", "abc", ["a", "ab", "abc"]) == 0.5


def test_code_similarity_ignores_an_installed_levenshtein_unless_asked(tmp_path):
    (tmp_path / "Levenshtein.py").write_text("ratio = distance = opcodes = editops = lambda *_: 0.99")
    program = (
        "from longbench.metrics import code_similarity as s; print(s('tide', 'diet'), s('tide', 'diet', 'levenshtein'))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "0.25 0.5\n"


def test_few_shot_tasks_are_scored_on_their_first_line():
    reference, options = {"answers": ["Rome"], "all_classes": None}, {"code_backend": "difflib"}
    assert LONGBENCH.score("triviaqa", "\n\nRome\nParis", reference, options) == 1
    assert LONGBENCH.score("hotpotqa", "\n\nRome\nParis", reference, options) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("response", "letter"),
    [("**The correct answer is (B)**", "B"), ("The correct answer is C. The correct answer is (A)", "A"), ("B", None)],
)
def test_longbench_v2_letters(response, letter):
    assert chosen_letter(response) == letter


@pytest.mark.parametrize(
    ("task", "gold", "scores"),
    [
        ("passkey", ["712"], {" 712. 5": 1, "5 712": 0, "": 0}),
        ("number_string", 99, {"is 99": 1}),
        ("kv_retrieval", ["a-1"], {'{"k": "a-1"}': 1, "a-12": 0}),
        ("longdialogue_qa_eng", ["ACE", "ROTHSTEIN"], {" Ace.": 1, "Rothstein": 0}),
        ("longbook_sum_eng", ["a b\nc d"], {"c d\na b": 1, "a b": 2 / 3}),
        ("longbook_qa_eng", ["x", "the red hat"], {"Red hat": 1}),
        ("longbook_qa_chn", ["北京"], {"北京市。": 0.8}),
        (
            "longbook_choice_eng",
            ["red", "B"],
            {" B.": 1, "A": 0, "red": 1, 'the answer is "red"': 1, "the answer: C or B": 0, "it's B": 1, "": 0},
        ),
        ("code_debug", ["f_x", "C"], {" C. f": 1, "C": 0, "It is: `f_x`": 1, "answer: Option C": 1, "is: A": 0}),
        ("code_run", ["-4"], {"is `-4`.": 1, "-4 maybe": 0, "": 0}),
        ("math_find", [12], {" 12, 3": 1, "12.5": 0, "none": 0}),
        ("math_calc", [[1, 4, 8, 3]], {"[1, 4, 9, 3]": 0.5, "[1, 4, 8, 3, 7]": 1}),
    ],
)
def test_infinitebench_rules(task, gold, scores):
    found = {text: INFINITEBENCH.score(task, text, {"ground_truth": gold}, {}) for text in scores}
    assert found == pytest.approx(scores)


@pytest.mark.parametrize(
    ("experiment", "flags"),
    [("pred/llama3-8b-instruct", []), ("pred_e/rwkv_5_7b_v2", ["--e", "--code_backend", "levenshtein"])],
)
def test_published_scores_to_the_last_digit(data, tmp_path, experiment, flags):
    published = data / "longbench-scores"
    places = ["--data_dir", str(published), "--output_dir", str(tmp_path), "--model", Path(experiment).name]
    assert run_command(evaluate, [*places, *flags]) == 0
    ours, theirs = (json.loads((root / experiment / "result.json").read_text()) for root in (tmp_path, published))
    assert ours == theirs
