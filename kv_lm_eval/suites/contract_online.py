"""What a method with an online form must also do."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from kv_lm_eval.engine import Request
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Eviction, Setting
from kv_lm_eval.suites.subject import Subject, close, distinct_tokens

_BUDGET = 12
_FORMS = (
    {"online": True, "decode_interval": 1, "prefill_chunk": None},
    {"online": True, "decode_interval": 3, "prefill_chunk": 7},
    {"online": False, "decode_interval": None, "prefill_chunk": 7},
)


def forms(subject: Subject) -> list[Setting]:
    """The ways to cut while feeding that the method and its parameters allow."""
    settings = []
    if getattr(subject.method, "has_online_form", False):
        for form in _FORMS:
            with suppress(UsageError):
                settings.append(subject.at(_BUDGET, **form))
    return settings


def _request(seed: int, context: int = 22, tail: int = 9) -> Request:
    text = distinct_tokens(context + tail, seed)
    return Request(text[:context], text[context:])


def _logprobs(subject: Subject, requests: list[Request], settings: list[Setting]) -> list[list[list[float]]]:
    return [[score.token_logprobs for score in row] for row in subject.engine.score(requests, settings)]


def online_budgets_are_met(subject: Subject) -> None:
    settings = forms(subject)
    for setting, score in zip(settings, subject.engine.score([_request(0)], settings)[0], strict=True):
        kept = score.cache.kept  # the tail ends at a cut
        assert kept == _BUDGET if setting.method.meets_budget else kept <= _BUDGET, f"{kept} kept under {setting}"


def no_online_cut_depends_on_a_later_token(subject: Subject) -> None:
    """Texts that start alike and end differently score their common start alike."""
    text, settings = distinct_tokens(120), [setting for setting in forms(subject) if setting.online]
    first, second = (Request(text[:15], text[15:30] + ending) for ending in (text[30:31], text[40:55]))
    for setting in settings:
        close(subject.logprobs(first, setting)[:15], subject.logprobs(second, setting)[:15])


def an_online_batch_equals_its_rows_alone(subject: Subject) -> None:
    requests, settings = [_request(0), _request(1)], forms(subject)
    alone = [_logprobs(subject, [request], settings)[0] for request in requests]
    close(_logprobs(subject, requests, settings), alone)


def online_decoding_equals_scoring(subject: Subject) -> None:
    """Decoding feeds one token at a time, and scoring a block."""
    context, settings = distinct_tokens(14), forms(subject)
    [replies] = subject.engine.generate([Request(context)], settings, max_new_tokens=12, eos_token_id=[])
    for setting, reply in zip(settings, replies, strict=True):
        tail: list[int] = []
        for token in reply.tokens:
            repeated = token in context + tail
            tail.append(token)
            if repeated:  # once it is fed, it may tie with its twin
                break
        [[score]] = subject.engine.score([Request(context, tail)], [setting])
        assert score.is_greedy, f"under {setting}, a reply is not the likeliest when it is scored"


def without_shortcut(setting: Setting) -> Setting:
    """The same method, but its `score` is not marked `per_entry`."""
    kind: Any = type(setting.method)

    def score(self: Eviction, layer: Any, recent: int) -> Any:
        return kind.score(self, layer, recent)

    plain = type(kind.__name__, (kind,), {"score": score, "__module__": kind.__module__})
    parameters = {each.name: getattr(setting.method, each.name) for each in fields(kind) if each.init}
    return replace(setting, method=plain(**parameters))


def a_per_entry_score_needs_no_other_entry(subject: Subject) -> None:
    requests, settings = [_request(0, tail=24)], forms(subject)
    close(_logprobs(subject, requests, settings), _logprobs(subject, requests, list(map(without_shortcut, settings))))


CHECKS = [
    online_budgets_are_met,
    no_online_cut_depends_on_a_later_token,
    an_online_batch_equals_its_rows_alone,
    online_decoding_equals_scoring,
]
