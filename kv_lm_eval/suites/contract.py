"""What every method must do. `kv-eval check` runs it on a user's method, and the tests on every registered one."""

import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kv_lm_eval.engine import Request
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import DENSE, Compressor, Quantiser
from kv_lm_eval.suites import contract_online, contract_quantisers
from kv_lm_eval.suites.reference import masked_logprobs, stock_logprobs
from kv_lm_eval.suites.subject import VOCABULARY, Subject, byte_tokenizer, close, tokens

__all__ = [
    "CHECKS",
    "VOCABULARY",
    "Subject",
    "byte_tokenizer",
    "check_method",
    "checks_for",
    "close",
    "masked_logprobs",
    "stock_logprobs",
    "tokens",
]

Check = Callable[[Subject], None]


def a_budget_that_fits_reproduces_the_stock_model(subject: Subject) -> None:
    """A longer context goes with it, so that the method runs."""
    context, tail = tokens(41), tokens(6)
    setting = subject.at(46 if subject.at(40).online else 40)  # online, the tail counts too
    settings = [replace(setting, ratio=1), setting] if setting.recoder else [setting]
    fitting, _ = subject.engine.score([Request(context, tail), Request(tokens(60), tail)], settings)
    close(fitting[0].token_logprobs, stock_logprobs(subject.engine.model, context, tail))


def any_budget_is_met_exactly(subject: Subject) -> None:
    for length, budget in [(1000, 250), (0, 1), (2, 1), (3, 2), (12, 6), (60, 1), (60, 13), (60, 59)]:
        setting, request = subject.at(budget), Request(tokens(length + 1), tokens(1))
        runs = [run for layer in subject.kept(request, setting) for run in layer]
        mean, expected = sum(map(len, runs)) / len(runs), length if setting.budget is None else min(length, budget)
        assert mean == expected if setting.method.meets_budget else mean <= expected, f"{mean} kept at budget {budget}"
        assert all(list(run) == sorted(set(run) & set(range(length))) for run in runs), (
            "positions repeat or are out of order"
        )
        size = subject.engine.score([request], [setting])[0][0].cache
        assert (
            setting.online
            or size.computed
            or (math.isclose(size.kept, mean) and math.isclose(size.bytes * length, size.dense_bytes * mean))
        )


def sinks_and_window_are_kept(subject: Subject) -> None:
    try:
        setting, protected = subject.at(32, num_sink=4, num_recent=8), {0, 1, 2, 3, *range(92, 100)}
    except UsageError:  # another parameter sets the window
        setting, protected = subject.at(32, num_sink=4), {0, 1, 2, 3}
    for layer in subject.kept(Request(tokens(101)), setting):
        for run in layer:
            assert protected <= set(run), f"it dropped positions {sorted(protected - set(run))}"


def eviction_equals_a_masked_dense_run(subject: Subject) -> None:
    """After a single cut that leaves positions alone."""
    request = Request(context := tokens(65), tail := tokens(5))
    for budget in (1, 2, 16):
        setting = subject.at(budget, prefill_chunk=None, rerotate=False)
        if setting.online:
            setting = subject.at(budget, prefill_chunk=None, rerotate=False, decode_interval=1000)
        expected = masked_logprobs(subject.engine.model, subject.kept(request, setting), context, tail)
        close(subject.logprobs(request, setting), expected)


def a_batch_equals_its_rows_alone(subject: Subject) -> None:
    requests = [Request(tokens(n, seed), tokens(m)) for seed, (n, m) in enumerate([(20, 3), (90, 7), (90, 1), (1, 2)])]
    engine, settings = subject.engine, [subject.at(15)]
    scores, answers = engine.score(requests, settings), engine.generate(requests, settings, max_new_tokens=8)
    for request, (score,), answer in zip(requests, scores, answers, strict=True):
        close(score.token_logprobs, subject.logprobs(request, settings[0]))
        assert answer == engine.generate([request], settings, max_new_tokens=8)[0], "the replies differ"


def a_fork_equals_its_setting_alone(subject: Subject) -> None:
    engine, request = subject.engine, Request(tokens(120), tokens(4))
    settings = [*map(subject.at, (60, 40, 15)), DENSE, *(Subject(name).at(40) for name in ("h2o", "snapkv", "mean"))]
    [scores], [answers] = engine.score([request], settings), engine.generate([request], settings, max_new_tokens=8)
    for setting, score, answer in zip(settings, scores, answers, strict=True):
        close(score.token_logprobs, subject.logprobs(request, setting))
        assert answer == engine.generate([request], [setting], max_new_tokens=8)[0][0], "the replies differ"


def the_method_never_sees_the_tail(subject: Subject) -> None:
    first, second = (Request(tokens(80) + tokens(1, seed), tokens(9, seed)) for seed in (1, 2))
    assert subject.kept(first, subject.at(20)) == subject.kept(second, subject.at(20)), (
        "one context was cut in two ways; random numbers must come from layer.random()"
    )


CHECKS: list[Check] = [
    a_budget_that_fits_reproduces_the_stock_model,
    any_budget_is_met_exactly,
    sinks_and_window_are_kept,
    eviction_equals_a_masked_dense_run,
    a_batch_equals_its_rows_alone,
    a_fork_equals_its_setting_alone,
    the_method_never_sees_the_tail,
]


def checks_for(subject: Subject) -> list[Check]:
    """Those that apply to this kind of method."""
    method = subject.method
    checks = list(CHECKS)
    if not isinstance(method, Compressor):
        checks.remove(sinks_and_window_are_kept)
    if method.changes_entries:
        checks.remove(eviction_equals_a_masked_dense_run)
    if isinstance(method, Quantiser):
        checks += contract_quantisers.CHECKS
        if method.stacks:
            checks.append(contract_quantisers.it_can_follow_an_eviction)
    if contract_online.forms(subject):
        checks += contract_online.CHECKS
        if getattr(method, "scores_per_entry", False):
            checks.append(contract_online.a_per_entry_score_needs_no_other_entry)
    return checks


def _cause(error: Exception) -> str:
    message = " ".join(str(error).split())[:240]
    if isinstance(error, AssertionError | UsageError) and message:
        return message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"


def check_method(text: str) -> int:
    """Prints each check's verdict, and returns how many failed."""
    subject, failures = Subject(text), 0
    subject.engine.resolve_settings([subject.at(40)])  # a missing checkpoint is no fault of the method
    for check in checks_for(subject):
        title = check.__name__.replace("_", " ")
        try:
            check(subject)
            print(f"passed  {title}")
        except Exception as error:  # whatever the method raises is this check's verdict
            failures += 1
            print(f"FAILED  {title}: {_cause(error)}")
    return failures
