"""Intervals, verdicts, and the figures that a table puts side by side."""

import importlib.util
import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import ROOT, kv_eval, longbench_rows, read_rows, stored, table, write_rows
from scipy import stats

from kv_lm_eval.methods import Setting, registered_methods
from kv_lm_eval.prompt import CompressorFactory
from kv_lm_eval.report import tables
from kv_lm_eval.runs.benchmark import Columns, task_column
from kv_lm_eval.runs.statistics import summarise
from kv_lm_eval.runs.study import Experiment, Outcome, Study
from kv_lm_eval.runs.versions import NEW_NAMES, VERSIONS
from kv_lm_eval.suites.perplexity import PERPLEXITY
from longbench.v1 import LONGBENCH, LongBench

_spec = importlib.util.spec_from_file_location("simulation", ROOT / "benchmarks" / "intervals.py")
simulation = sys.modules["simulation"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(simulation)


def experiment_of(label, tasks, kept=None, **facts):
    """`label` is "method parameters", and `tasks` is {task: the samples' scores}."""
    method, _, parameters = label.partition(" ")
    kept = kept or 100 / float(parameters.partition("=")[2] or 1)
    cache = {"kept": kept, "seen": 100, "bytes": 8 * kept, "dense_bytes": 800, "shrunk": False}
    outcomes = {(task, at): Outcome(str(x), cache, score=x) for task in tasks for at, x in enumerate(tasks[task])}
    return Experiment(label, method, parameters, outcomes=outcomes, **facts)


def summary_with(*experiments, benchmark=LONGBENCH):
    references = {}
    for task, at in sorted({sample for each in experiments for sample in each.outcomes}, key=lambda each: each[1]):
        references[task] = [{}] * (at + 1)
    return summarise(Study(benchmark, "m", "m", references=references, experiments=list(experiments)))


def summary_of(scores, benchmark=LONGBENCH):
    return summary_with(*(experiment_of(label, tasks) for label, tasks in scores.items()), benchmark=benchmark)


def verdicts(summary, tolerance=1):
    return {row["method"]: row["highest within"] for row in tables.within_tolerance([summary], tolerance).rows}


def interval_of(dense, ours):
    return summary_of({"dense": {"lcc": dense}, "h2o ratio=2": {"lcc": ours}}).cells["h2o ratio=2"]["All"].interval


@pytest.mark.parametrize("tasks", [1, 4])
@pytest.mark.parametrize("kind", simulation.SCORES)
def test_simulated_intervals_hold_and_are_not_wide(kind, tasks):
    """A small part of benchmarks/intervals.py. Cases are pooled, since each has few runs."""
    cases = [
        simulation.Case(kind, samples, changed, falling, tasks)
        for samples, changed in [(8, 0), (8, 0.3), (30, 0.05), (125, 0.3), (500, 0.1)]
        for falling in (1, 0.5)
    ]
    assert np.mean([simulation.simulate(case, 40).covered for case in cases]) >= 0.93
    losing = [case for samples in (16, 400) for case in simulation.just_beyond_tolerance(kind, samples, tasks)]
    assert np.mean([simulation.simulate(case, 50).within for case in losing]) <= 0.05
    assert simulation.width_over_bootstrap(cases[-1], 25) <= 1.3


@pytest.mark.parametrize("samples", [8, 125])
def test_perplexity_keeps_a_verdict_that_holds(samples):
    harmless, losing = (simulation.simulate(simulation.PerplexityCase(samples, 1, loss), 300) for loss in (0, 1.05))
    assert harmless.within > 0.95 and losing.within <= 0.05
    assert min(harmless.covered, losing.covered) >= 0.93


@pytest.mark.parametrize(("samples", "lost"), [(8, 0), (8, 2), (40, 0), (40, 3), (500, 0), (500, 20)])
def test_the_worst_loss_of_binary_scores_is_close_to_clopper_and_pearsons(samples, lost):
    low, _ = interval_of([1] * samples, [0] * lost + [1] * (samples - lost))
    exact = 100 * stats.binomtest(lost, samples).proportion_ci(method="exact").high
    assert 0.99 * exact <= -low <= 1.1 * exact


def test_samples_that_all_agree_leave_room_for_a_loss():
    few, many = (summary_of({"dense": {"lcc": [1] * count}, "h2o ratio=2": {"lcc": [1] * count}}) for count in (8, 400))
    assert few.cells["h2o ratio=2"]["All"].interval == pytest.approx((-40, 40), abs=1)
    assert (verdicts(few), verdicts(many)) == ({"h2o": "none"}, {"h2o": "ratio=2"})


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=2, max_size=8), st.sampled_from([1, 20, 200]))
def test_an_interval_has_width_and_holds_the_observed_difference(pairs, copies):
    dense, ours = np.array(pairs * copies).T
    low, high = interval_of(dense, ours)
    assert -100 <= low < high <= 100
    assert low - 1e-9 <= 100 * (ours - dense).mean() <= high + 1e-9


@pytest.mark.parametrize(
    ("facts", "scores", "exact"),
    [
        ({"setting": {"budget": 100}}, [1, 0], True),
        ({"setting": {"ratio": 1}}, [1, 0], True),
        ({"setting": {"budget": 100}}, [0, 1], False),  # rounding changed the answers
        ({"setting": {"budget": 50}}, [1, 0], False),  # a method that rewrites every entry
        ({"setting": {"ratio": 1}, "compression": {"method": "ppl"}}, [1, 0], False),
    ],
)
def test_only_what_was_computed_as_dense_has_no_width(facts, scores, exact):
    whole = experiment_of("own size=1", {"lcc": scores}, kept=100, **facts)
    cells = summary_with(experiment_of("dense", {"lcc": [1, 0]}), whole).cells
    assert cells["dense"]["All"].interval == (0, 0)
    assert (cells[whole.name]["All"].interval == (0, 0)) == exact


def test_the_interval_is_paired_and_tasks_weigh_the_same():
    random = np.random.default_rng(0)
    dense = {"qasper": random.uniform(0.3, 0.7, 4000), "lcc": random.uniform(0.3, 0.7, 1000)}
    change = {task: random.normal(-0.02, 0.05, len(scores)) for task, scores in dense.items()}
    summary = summary_of({"dense": dense, "h2o ratio=2": {task: dense[task] + change[task] for task in dense}})
    cell = summary.cells["h2o ratio=2"]["All"]
    mean = 50 * sum(values.mean() for values in change.values())
    error = 50 * np.sqrt(sum(values.var() / len(values) for values in change.values()))
    assert cell.difference == pytest.approx(mean)
    assert cell.interval == pytest.approx((mean - 1.96 * error, mean + 1.96 * error), abs=0.15 * error)


def test_means_that_papers_publish_are_blank_for_a_row_that_lacks_a_task():
    cells = summary_of({"dense": {task: [1] for task in LONGBENCH.tasks}, "h2o ratio=2": {"lcc": [1]}}).cells
    assert [row["English, mean of 16 tasks"].score for row in cells.values()] == [100, None]


def test_one_sample_has_no_interval_and_neither_has_a_perplexity_that_never_changed():
    assert interval_of([1], [1]) is None
    windows = {"text": [[3 + at, 1, 0, 0, 1, 4] for at in range(8)]}
    summary = summary_of({"dense": windows, "h2o ratio=2": windows}, PERPLEXITY)
    assert summary.cells["h2o ratio=2"]["perplexity"].score == pytest.approx(math.exp(6.5))
    assert verdicts(summary) == {"h2o": "unknown (no interval)"}


def test_the_tolerance_needs_the_whole_interval_and_every_sample():
    summary = summary_of(
        {
            "dense": {"lcc": [0.5] * 400},
            "h2o ratio=2": {"lcc": [0.495] * 400},
            "h2o ratio=4": {"lcc": [0.2, 0.8] * 200},  # no loss on average, but uncertain
            "h2o ratio=8": {"lcc": [0.5] * 399},  # unfinished
        }
    )
    assert [verdicts(summary, points)["h2o"] for points in (0.1, 1, 20)] == ["none", "ratio=2", "ratio=4"]


def test_a_baseline_with_few_samples_gives_no_verdict():
    summary = summary_of({"dense": {"lcc": [1] * 2}, "h2o ratio=2": {"lcc": [1] * 40}})
    assert verdicts(summary, 100) == {"h2o": "unknown (2 of 40 pairs)"}
    row = tables.overview([summary]).rows[1]
    assert (row["samples"], row["pairs"], row["flags"]) == (40, 2, "pairs with dense: 2/40")


class Shares(LongBench):
    def columns(self, references):
        return Columns([], [], replace(task_column("lcc", references["lcc"]), statistic=lambda means: means[..., 0]))


@pytest.mark.parametrize(("benchmark", "top"), [(Shares(), 1), (LONGBENCH, 1.5)])
def test_a_statistic_of_ones_own_or_a_score_out_of_range_gets_no_verdict(benchmark, top):
    summary = summary_of({"dense": {"lcc": [top, 0.9] * 250}, "h2o ratio=2": {"lcc": [0] * 500}}, benchmark)
    assert verdicts(summary, 1000) == {"h2o": "unknown (the metric has no known scale)"}


def test_beside_an_online_setting_all_caches_are_counted_at_the_end(folder, tmp_path):
    write_rows(tmp_path / "lcc.jsonl", longbench_rows(1, context="a" * 42))
    run = ["longbench", "--model", folder, "--data_dir", tmp_path, "--output_dir", tmp_path, "--max_new_tokens", 60]
    kv_eval(*run, "--methods", "snapkv", "--budgets", "50,500")
    dense, whole, cut = (row["All"] for row in table(tmp_path).values())
    assert [cell["bytes"] / 384 for cell in (dense, whole, cut)] == [100, 100, 50]
    assert whole["interval"] == [0, 0] != cut["interval"]
    kv_eval(*run, "--methods", "h2o:online=true", "--budgets", 80)
    dense, online, whole, cut = (row["All"] for row in table(tmp_path).values())
    fed = stored(tmp_path, "result")[-1]["value"]["new_tokens"]
    assert [cell["bytes"] / 384 for cell in (dense, online, whole, cut)] == [100 + fed, 80, 100 + fed, 50 + fed]
    assert online["bytes"] / dense["bytes"] == pytest.approx(online["kept_fraction"])
    assert (dense["kept_fraction"], cut["kept_fraction"]) == (1, (50 + fed) / (100 + fed))


def test_the_table_of_versions_is_that_of_the_methods():
    for kind, methods in {"kv": registered_methods(), "prompt": CompressorFactory.methods()}.items():
        own = {name: method for name, method in methods.items() if method.__module__.startswith("kv_lm_eval.")}
        assert VERSIONS[kind] == {name: method.version for name, method in own.items() if method.version > 1}
        assert all(old not in own and new in own for old, new in NEW_NAMES[kind].items())


def described(name, version=1, **more):
    return {"method": name, "method_version": version, **more}


@pytest.mark.parametrize(
    ("facts", "flag"),
    [
        ({"setting": described("keepkv")}, "keepkv version 1, now version 2"),
        ({"setting": described("pyramidinfer")}, "pyramidinfer version 1, now simcalkv_pyramidinfer"),
        ({"setting": described("Own", source="a", parts=[described("cam")])}, "cam version 1, now version 2"),
        ({"setting": described("adakv", source="a", parts=[described("Own", source="a")])}, "adakv version 1, now"),
        ({"compression": {"made_with": {"method": described("llmlingua", source=None)}}}, "llmlingua version 1, now"),
        ({"setting": Setting.parse("adakv:ratio=2").describe()}, None),
        ({"setting": described("pyramidinfer", source="a")}, None),  # a user's own
    ],
)
def test_a_superseded_row_shows_its_version_and_gets_no_verdict(facts, flag):
    scores = {"lcc": [1] * 400}
    summary = summary_with(experiment_of("dense", scores), experiment_of("some ratio=2", scores, **facts))
    row = tables.overview([summarise(summary.study)]).rows[1]
    assert row["All"] == 100
    if flag:
        assert row["paras"] == "ratio=2 version=1" and row["flags"].startswith(f"superseded: {flag}")
        assert verdicts(summary) == {"some version=1": "unknown (superseded)"}
    else:
        assert (row["paras"], row["flags"], verdicts(summary)) == ("ratio=2", "", {"some": "ratio=2"})


def test_a_users_method_is_superseded_by_its_own_newer_row():
    scores = {"lcc": [1] * 400}
    old = experiment_of("own ratio=4", scores, setting=described("own", 1, source="a"))
    new = experiment_of("own ratio=2", scores, setting=described("own", 2, source="b"))
    summary = summary_with(experiment_of("dense", scores), old, new)
    assert verdicts(summary) == {"own version=1": "unknown (superseded)", "own": "ratio=2"}


def test_a_report_finds_superseded_rows_without_torch(tmp_path):
    [source] = (ROOT / "tests/formats/store-2/kv-eval-store").iterdir()
    records = json.dumps(read_rows(source)).replace('"method": "ppl"', '"method": "llmlingua"')
    write_rows(tmp_path / "kv-eval-store" / source.name, json.loads(records))
    program = "import sys; from kv_lm_eval.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, "report", tmp_path], check=True, capture_output=True)
    assert [row["flags"] for row in table(tmp_path).values()] == ["", "superseded: llmlingua version 1, now version 2"]
