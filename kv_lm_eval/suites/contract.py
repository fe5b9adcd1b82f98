"""What every method must do. `kv-eval check` runs it on a user's method, and the tests on every registered one."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from kv_lm_eval.engine import Engine, Request
from kv_lm_eval.methods import DENSE, Compressor, Setting
from kv_lm_eval.methods.setting import build_method, split_setting
from kv_lm_eval.suites.reference import Kept, masked_logprobs, stock_logprobs

VOCABULARY = 260


def tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(f"{count}-{seed}").choices(range(4, VOCABULARY), k=count)


def close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


def byte_tokenizer() -> Any:
    """One token per byte. It adds BOS, and so does its chat template."""
    names = ["<pad>", "<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return wrapped


@cache
def _tiny_engine() -> Engine:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 8}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_key_value_heads=2, initializer_range=0.15, max_position_embeddings=4096, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Engine(AutoModelForCausalLM.from_config(config).eval(), byte_tokenizer())


@dataclass(frozen=True)
class Subject:
    """A method with its parameters, but no size."""

    text: str

    @property
    def engine(self) -> Engine:
        return _tiny_engine()

    def at(self, budget: int, **changes: Any) -> Setting:
        name, parameters = split_setting(self.text)
        if not isinstance(method := build_method(name, parameters), Compressor):
            return Setting(method)
        return Setting.create(name, **(parameters | changes), budget=budget, skip_layers=())

    def kept(self, request: Request, setting: Setting) -> Kept:
        return self.engine.kept_positions([request], [setting])[0][0]

    def logprobs(self, request: Request, setting: Setting) -> list[float]:
        return self.engine.score([request], [setting])[0][0].token_logprobs


def a_budget_that_fits_reproduces_the_stock_model(subject: Subject) -> None:
    expected = stock_logprobs(subject.engine.model, tokens(41), tokens(6))
    setting = subject.at(40)
    close(
        subject.logprobs(Request(tokens(41), tokens(6)), replace(setting, ratio=1) if setting.recoder else setting),
        expected,
    )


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
    kept = subject.kept(Request(tokens(101)), subject.at(32, num_sink=4, num_recent=8))
    assert all({0, 1, 2, 3, *range(92, 100)} <= set(run) for layer in kept for run in layer)


def eviction_equals_a_masked_dense_run(subject: Subject) -> None:
    request = Request(context := tokens(65), tail := tokens(5))
    for setting in map(subject.at, (1, 2, 16)):
        if not setting.method.changes_entries:
            expected = masked_logprobs(subject.engine.model, subject.kept(request, setting), context, tail)
            close(subject.logprobs(request, setting), expected)


def a_batch_equals_its_rows_alone(subject: Subject) -> None:
    requests = [Request(tokens(n, seed), tokens(m)) for seed, (n, m) in enumerate([(20, 3), (90, 7), (90, 1), (1, 2)])]
    engine, settings = subject.engine, [subject.at(15)]
    scores, answers = engine.score(requests, settings), engine.generate(requests, settings, max_new_tokens=8)
    for request, (score,), answer in zip(requests, scores, answers, strict=True):
        close(score.token_logprobs, subject.logprobs(request, settings[0]))
        assert answer == engine.generate([request], settings, max_new_tokens=8)[0]


def a_fork_equals_its_setting_alone(subject: Subject) -> None:
    engine, request = subject.engine, Request(tokens(120), tokens(4))
    settings = [*map(subject.at, (60, 40, 15)), DENSE, *(Subject(name).at(40) for name in ("h2o", "snapkv", "mean"))]
    [scores], [answers] = engine.score([request], settings), engine.generate([request], settings, max_new_tokens=8)
    for setting, score, answer in zip(settings, scores, answers, strict=True):
        close(score.token_logprobs, subject.logprobs(request, setting))
        assert answer == engine.generate([request], [setting], max_new_tokens=8)[0][0]


def the_method_never_sees_the_tail(subject: Subject) -> None:
    first, second = (Request(tokens(80) + tokens(1, seed), tokens(9, seed)) for seed in (1, 2))
    assert subject.kept(first, subject.at(20)) == subject.kept(second, subject.at(20))


CHECKS: list[Callable[[Subject], None]] = [
    a_budget_that_fits_reproduces_the_stock_model,
    any_budget_is_met_exactly,
    sinks_and_window_are_kept,
    eviction_equals_a_masked_dense_run,
    a_batch_equals_its_rows_alone,
    a_fork_equals_its_setting_alone,
    the_method_never_sees_the_tail,
]


def check_method(text: str) -> int:
    """Prints each check's verdict, and returns how many failed. Any other error in the method is left to show."""
    subject, failures = Subject(text), 0
    for check in CHECKS:
        title = check.__name__.replace("_", " ")
        try:
            check(subject)
            print(f"passed  {title}")
        except AssertionError as error:
            failures += 1
            print(f"FAILED  {title}: {' '.join(str(error).split())[:160]}")
    return failures
