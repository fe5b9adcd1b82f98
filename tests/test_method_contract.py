"""The contract, on every registered method."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kv_lm_eval import Request, Setting
from kv_lm_eval.methods import registered_methods
from kv_lm_eval.methods.checkpoints import checkpoint_bytes
from kv_lm_eval.runs.files import write_bytes
from kv_lm_eval.suites.calibration import calibrate
from kv_lm_eval.suites.contract import Subject, checks_for, masked_logprobs, tokens

SUBJECTS = [name + ":untrained=true" * (name == "lst") for name in registered_methods()]
SUBJECTS += ["simcalkv:bias=logit", "adakv:scorer=compactor:rule=floor", "adakv:scorer=pyramidkv+beta=2"]


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request, tmp_path_factory):
    subject, path = Subject(request.param), tmp_path_factory.mktemp("calibration") / "checkpoint"
    if request.param in ("kvquant", "palu"):
        windows = torch.tensor([tokens(200), tokens(200, 1)])
        write_bytes(
            path,
            checkpoint_bytes(
                request.param, subject.engine.facts, calibrate(request.param, subject.engine, windows), {}
            ),
        )
    return (
        Subject(f"{request.param}:checkpoint={path}" + ":uniform=true" * (request.param == "palu"))
        if path.exists()
        else subject
    )


def test_contract(subject):
    for check in checks_for(subject):
        check(subject)


@given(length=st.integers(0, 60), budget=st.integers(1, 70))
def test_any_budget_is_met(subject, length, budget):
    setting = subject.at(budget)
    runs = [run for layer in subject.kept(Request(tokens(length + 1)), setting) for run in layer]
    expected = len(runs) * (length if setting.budget is None else min(length, budget))
    assert sum(map(len, runs)) == expected or (sum(map(len, runs)) < expected and not setting.method.meets_budget)


def test_a_method_that_says_it_changes_entries_does(subject):
    setting, request = subject.at(16), Request(tokens(165), tokens(5))
    masked = masked_logprobs(subject.engine.model, subject.kept(request, setting), request.context, request.tail)
    assert (subject.logprobs(request, setting) != pytest.approx(masked, abs=1e-3)) == setting.method.changes_entries


def test_a_setting_survives_its_own_spelling(subject):
    setting = subject.at(25, num_sink=3)
    assert Setting.parse(str(setting)).describe() == setting.describe()
